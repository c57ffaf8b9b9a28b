"""One forward run under a pairing of the weights, and how far its values agree with the golden's."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial

from torch import Tensor

from goldens.decoding.keys import is_scores
from goldens.decoding.runner import DecodingRunner
from goldens.diagnosis.rejoined import first_causes, wrong_ancestors
from goldens.judge.blame import Layer
from goldens.judge.compare import finding
from goldens.judge.golden import Golden, Tolerances
from goldens.numerics.summary import Summary, gap
from goldens.run.executors.eager import KeepingOutputs
from goldens.run.hooks.flow import Flow, FlowNode
from goldens.run.runner import Observation
from goldens.run.summaries import summarise_like
from goldens.run.user_code import CannotRun
from goldens.spec.case import Case
from goldens.spec.events import Event, parse_trace
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Lane
from goldens.spec.renames import new_name
from goldens.tolerance.constants import RENAMED_OUTPUT
from goldens.upgrades.translation import Translation


@dataclass
class PairedRun:
    """What a run under `translation` showed. Tensors are recognised by their values, whatever their names."""

    translation: Translation
    tolerances: Tolerances
    flow: Flow
    found: Observation
    outputs: dict[Key, Tensor]

    @classmethod
    def of(cls, case: Case, translation: Translation, lane: Lane) -> "PairedRun | CannotRun":
        golden, flow, executor = translation.golden, Flow(), KeepingOutputs()
        run = DecodingRunner.of(translation.applied_to(case), golden, executor)
        found = run.attempt_exactly(lane, flow)
        if isinstance(found, CannotRun):
            return found
        outputs = {key: tensor for key, tensor in executor.kept.items() if tensor is not None and tensor.numel()}
        return cls(translation, golden.tolerances_for(lane), flow, found, outputs)

    @property
    def golden(self) -> Golden:
        return self.translation.golden

    @cached_property
    def known_events(self) -> dict[Event, Key]:
        """For each event whose floating values the golden has anywhere, the trace that has them."""
        by_size: dict[int, list[Key]] = defaultdict(list)
        for key, summary in self.golden.of_kind(Kind.TRACE).items():
            if summary.inexact and summary.norm > self.tolerances[key].distance:
                by_size[summary.size].append(key)
        known = {}
        for event, summary in self.flow.events.items():
            truths, tolerances = self.golden.tensors, self.tolerances
            close = (
                k for k in by_size[summary.size] if abs(truths[k].norm - summary.norm) <= 2 * tolerances[k].distance
            )
            if same := next((k for k in close if gap(truths[k], summary).distance <= tolerances[k].distance), None):
                known[event] = same
        return known

    @cached_property
    def traces(self) -> dict[Event, Key]:
        """The trace that each event is held to: the same call's if that kept its form, or else one with its values."""
        was, now = defaultdict(list), defaultdict(list)
        for key, summary in self.golden.of_kind(Kind.TRACE).items():
            if event := parse_trace(key):
                module = new_name(self.translation.renames, event.call.module)
                was[module, event.call.index, event.phase].append((key, summary.shape))
        for event in self.flow.events:
            now[event.call.module, event.call.index, event.phase].append(event)
        traces = dict(self.known_events)
        for call, events in now.items():
            keys_of_call = [key for key, _ in was[call]]
            if [shape for _, shape in was[call]] == [self.flow.events[event].shape for event in events]:
                paths = [event.path for event in map(parse_trace, keys_of_call) if event]
                if len(events) == 1 or paths == [event.path for event in events]:
                    traces.update(zip(events, keys_of_call, strict=True))
        return traces

    @cached_property
    def recorded_outputs(self) -> dict[Key, Summary]:
        """The outputs that the model itself returned at recording, if they hold anything."""
        return {key: s for key, s in self.golden.of_kind(Kind.OUTPUT).items() if s.size and not is_scores(key)}

    @cached_property
    def output_pairs(self) -> dict[Key, Key]:
        """The present key of each recorded output that has one: by its name, its values, or its position."""
        recorded = self.recorded_outputs
        pairs = {key: key for key in recorded if key in self.outputs and self._fits(key, key)}
        for old in recorded:
            spare = [new for new in self.outputs if new not in pairs.values()]
            if old not in pairs and (new := next((new for new in spare if self._equals(old, new)), None)):
                pairs[old] = new
        olds, news = [key for key in recorded if key not in pairs], [k for k in self.outputs if k not in pairs.values()]
        # A tuple that has become a named one keeps its order. Any other guess needs the values to back it.
        is_tuple = len(olds) == len(news) and any(
            all(key.name[:1] in "0123456789" for key in side) for side in (olds, news)
        )
        for old in olds:
            fitting = [new for new in news if self._fits(old, new) and new not in pairs.values()]
            if near := [new for new in fitting if not is_tuple and self._is_near(old, new)]:
                pairs[old] = min(near, key=partial(self._distance, old))
            elif new := next((new for new in fitting if is_tuple or self._follows_wrong_trace(new)), None):
                pairs[old] = new
        return {old: pairs[old] for old in recorded if old in pairs}

    @property
    def replaced_output(self) -> tuple[Key, Key] | None:
        """An output that is gone, and a new one of its form that may be the same output, renamed and wrong."""
        olds = [old for old in self.recorded_outputs if old not in self.output_pairs]
        news = [new for new in self.outputs if new not in self.output_pairs.values()]
        fitting = ((old, new) for old in olds for new in news if self._fits(old, new))
        return next(((old, new) for old, new in fitting if not self._is_known(new)), None)

    @cached_property
    def wrong_outputs(self) -> list[Key]:
        """By their present keys."""
        return [new for old, new in self.output_pairs.items() if not self._equals(old, new)]

    @property
    def has_all_right(self) -> bool:
        main = self.golden.main_output
        return not self.wrong_outputs and (
            main in self.output_pairs or (main is not None and is_scores(main) and self._scores_match)
        )

    @property
    def score(self) -> tuple[bool, int]:
        """Larger for a better pairing."""
        right_outputs = len(self.output_pairs) - len(self.wrong_outputs)
        return self.has_all_right, len(set(self.known_events.values())) + right_outputs

    @cached_property
    def layers(self) -> list[Layer]:
        truths, found = self.golden.tensors, self.flow.events
        return [
            Layer(event, finding(event.key, truths[key], found[event], self.tolerances[key]))
            for event in found
            if (key := self.traces.get(event))
        ]

    def first_wrong(self) -> frozenset[FlowNode]:
        """What the first wrong tensor that matters was computed from. With no such trace, it is an output."""
        ends = self.flow.sources_of(*(self.outputs[key] for key in self.wrong_outputs or self.outputs))
        _, causes = first_causes(self.layers, self.flow, ends)
        return self.flow.parents[causes[0]] if causes else ends

    def weights_behind(self, nodes: Collection[FlowNode], unconfirmed_only: bool) -> set[str]:
        """The weights that went into some tensors. One that led to a value which the golden knows is confirmed."""
        stops = self.known_events if unconfirmed_only else {}
        return {
            node.name for node in wrong_ancestors(nodes, self.flow.parents, stops.__contains__) if isinstance(node, Key)
        }

    @property
    def _scores_match(self) -> bool:
        scores = {key: summary for key, summary in self.golden.tensors.items() if is_scores(key)}
        found = self.found.tensors
        return all(key in found and finding(key, s, found[key], self.tolerances[key]).ok for key, s in scores.items())

    def _fits(self, old: Key, new: Key) -> bool:
        was, now = self.recorded_outputs[old], self.found.tensors[new]
        return (was.shape, was.inexact) == (now.shape, now.inexact)

    def _equals(self, old: Key, new: Key) -> bool:
        truth, tensor = self.golden.tensors[old], self.outputs[new]
        if truth.size != tensor.numel():
            return False
        return finding(old, truth, summarise_like(old, tensor, self.golden.tensors), self.tolerances[old]).ok

    def _distance(self, old: Key, new: Key) -> float:
        return gap(self.golden.tensors[old], summarise_like(old, self.outputs[new], self.golden.tensors)).distance

    def _is_near(self, old: Key, new: Key) -> bool:
        return self._distance(old, new) < RENAMED_OUTPUT * self.golden.tensors[old].norm and not self._is_known(new)

    def _is_known(self, new: Key) -> bool:
        """Whether the golden knows a new output's values, as it does those of an inner tensor that is now returned."""
        return any(self._equals(key, new) for key in set(self.known_events.values()))

    def _follows_wrong_trace(self, output: Key) -> bool:
        behind = wrong_ancestors(
            self.flow.sources_of(self.outputs[output]), self.flow.parents, self.known_events.__contains__
        )
        return any(layer.event in behind and not layer.finding.ok for layer in self.layers)
