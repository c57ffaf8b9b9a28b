"""Keeps a summary of each optimiser step of a loop, whichever optimiser or trainer takes it."""

import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from goldens.base.errors import Refused
from goldens.loops.watch import sketches
from goldens.loops.watch.averages import Averages, rounding_of_a_copy
from goldens.loops.watch.calls import CallWatch, ModelCall
from goldens.loops.watch.clues import Clues
from goldens.loops.watch.layouts import Layouts
from goldens.loops.watch.nudges import Nudge
from goldens.loops.watch.reachable import Variables
from goldens.loops.watch.scalers import watching_scalers
from goldens.numerics.summary import Summary
from goldens.numerics.tensors import is_inexact
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.run.trees import flatten, leaves
from goldens.spec.keys import Key
from goldens.spec.loop_keys import Part, StepKey, call_name
from goldens.store import limits

_NOT_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"})
"""Entries of a parameter group that choose an implementation, or that only a scheduler reads."""


@dataclass
class LoopLog:
    """What was seen of one run of a loop."""

    tensors: dict[Key, Summary] = field(default_factory=dict)
    groups: dict[Key, str] = field(default_factory=dict)
    """For each update, its weight's parameter group, in words."""
    weight_norms: dict[str, float] = field(default_factory=dict)
    autocast: dict[tuple[int, str], bool] = field(default_factory=dict)
    """By step and called module, whether every call that needed gradients ran under autocast."""
    skipped_at: dict[int, float] = field(default_factory=dict)
    """The loss scale of each step that a scaler skipped."""
    scale_held_at: int | None = None
    """The first skipped step after which the loss scale did not fall."""
    strays: set[str] = field(default_factory=set)
    """The names given to optimised weights that the model does not hold."""
    opaque: dict[str, str] = field(default_factory=dict)
    """The type of each yielded value that could not be opened."""
    first_calls: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=dict)
    loop_has_autocast: bool = False
    model_drew: bool = False
    """Whether a call of the model drew random numbers, as dropout does."""


@dataclass(frozen=True)
class Plan:
    """How one run of a loop is watched, and what is changed in it."""

    known: Mapping[Key, Summary]
    """The golden's tensors."""
    clues: bool
    """Whether to gather the clues too."""
    scale_limit: float = math.inf
    nudge: Nudge | None = None


class StepWatch:
    """Fills `log` while a loop runs.

    A step ends when the model is next called, or when a weight is about to be updated again. So optimisers that step
    one straight after another share a step. `caller` is the code that calls the loop.
    """

    def __init__(self, subject: Subject, plan: Plan, caller: CodeType) -> None:
        self.log, self._plan = LoopLog(), plan
        self._case = subject.case
        casts = subject.lane.half and not subject.case.own_autocast
        self._calls = CallWatch(subject.module, subject.lane, casts, self._begin_step, self._called, self._copy_called)
        self._stack = ExitStack()
        self._clues = Clues(self._stack) if plan.clues else None
        self._step = self._depth = self._taken = 0
        self._stepped = False
        """Whether an optimiser has stepped, or a scaler has skipped, in the current step."""
        self._settings: dict[str, dict[str, float]] = {}
        self._state: dict[str, dict[str, Summary]] = defaultdict(dict)
        self._copy_calls: Counter[int] = Counter()
        self._optimisers: list[Optimizer] = []
        self._received: dict[str, Tensor] | None = None
        self._strays: dict[str, Tensor] = {}
        self._last: dict[str, Summary] = {}
        """Each weight as it was last seen."""
        self._loose = subject.case.rules.finds_loose_copies
        weight_dtype = torch.float32 if subject.lane.half else subject.lane.dtype
        of_a_copy = partial(rounding_of_a_copy, weight_dtype=weight_dtype, is_truth=not plan.known)
        self._rounding: Callable[[Summary, torch.dtype], float] = of_a_copy if self._loose else sketches.rounding_of
        self._variables, self._optimised = Variables(caller, self._loose), list[Tensor]()
        self._averages: Averages | None = None
        self._layouts: Layouts | None = None
        self._overflows: dict[frozenset[str], tuple[int, float]] = {}
        """The step and the scale of each optimiser whose latest step was skipped, by the names of its weights."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._stack as stack:
            self._last = sketches.sketched(self._weights())
            if self._case.rules.as_written:
                self._averages = Averages(self._last | sketches.sketched(self._buffers()), self._rounding)
            stack.callback(self._variables.forget)
            eager = torch.compiler.disable  # The loop may have compiled the code that calls these.
            stack.enter_context(register_optimizer_step_pre_hook(eager(self._before_update)))
            stack.enter_context(register_optimizer_step_post_hook(eager(self._after_update)))
            stack.enter_context(
                watching_scalers(eager(lambda: self._taken), eager(self._scaled), self._plan.scale_limit)
            )
            stack.enter_context(self._calls.watching())
            yield
            self._calls.catch_up()
            self._end_step_if_taken()
            if self._step:
                self._note_moves()
        self.log.loop_has_autocast = self._calls.loop_has_autocast
        self.log.first_calls = self._clues.first_calls if self._clues else {}

    def yielded(self, value: Any) -> None:
        self._calls.catch_up()
        found, opaque = flatten(value, self._case.rules.as_written)
        self.log.opaque |= opaque
        for name, summary in sketches.kept({name: t for name, t in found.items() if t is not None}).items():
            unused, repeat = name, 1
            while StepKey(self._step, Part.YIELD, unused).key in self.log.tensors:
                repeat += 1
                unused = f"{name}#{repeat}"
            self._keep(Part.YIELD, {unused: summary})

    def _keep(self, part: Part, summaries: dict[str, Summary], step: int | None = None) -> None:
        for name, summary in summaries.items():
            self.log.tensors[StepKey(self._step if step is None else step, part, name).key] = summary
        if len(self.log.tensors) > limits.MAX_TENSORS:
            raise Refused(
                f"{self._case.name}: by optimiser step {self._step}, the loop has given more tensors than a golden "
                f"holds ({limits.MAX_TENSORS:,}). Take fewer steps, or train a model with fewer weights."
            )

    def _named(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A renamed weight keeps the name that it is seeded by, so a rename changes no key."""
        return {self._case.seed_name(name): tensor for name, tensor in tensors.items()}

    def _weights(self) -> dict[str, Tensor]:
        return self._named(weights.parameters_of(self._calls.model)) | self._strays

    def _buffers(self) -> dict[str, Tensor]:
        return self._named(weights.buffers_of(self._calls.model))

    def _begin_step(self) -> None:
        if not self._depth:
            self._end_step_if_taken()
        if self._clues:
            self._clues.watch_gradients(self._weights())

    def _called(self, call: ModelCall) -> None:
        if call.with_grad:
            place = self._step, call.module
            self.log.autocast[place] = self.log.autocast.get(place, True) and call.autocast
        self.log.model_drew |= call.drew
        if self._clues and not call.traced:
            self._clues.called(call, not self._step)

    def _copy_called(self, copy: nn.Module) -> None:
        if self._clues:
            step = self._step + self._stepped  # A teacher in eval mode may be called before the next step has begun.
            pooled = sketches.pooled(sketches.sketched(self._named(weights.parameters_of(copy))))
            self._keep(Part.COPY, {call_name(self._copy_calls[step]): pooled}, step)
            self._copy_calls[step] += 1

    def _end_step_if_taken(self) -> None:
        if not self._stepped:
            return
        for (part, name), summary in self._clues.take().items() if self._clues else ():
            self._keep(part, {name: summary})
        groups = [self._settings[name] for name in sorted(self._settings)]
        for setting in dict.fromkeys(setting for group in groups for setting in group):
            self._keep(Part.SETTING, {setting: sketches.listed([group.get(setting, 0.0) for group in groups])})
        self._keep(Part.STATE, {name: sketches.pooled(tensors) for name, tensors in self._state.items()})
        self._keep(Part.BUFFER, sketches.sketched(self._buffers()))
        self._settings, self._state, self._optimisers = {}, defaultdict(dict), []
        self._step, self._stepped = self._step + 1, False

    def _note_moves(self) -> None:
        """Keep how each weight has changed since the last update."""
        step, part = (self._step - 1, Part.MOVED) if self._step else (0, Part.PRESET)
        tensors = self._weights()
        for name, now in sketches.sketched(tensors).items():
            before = self._last.get(name, now)
            moved = sketches.change(before, now)
            is_known = StepKey(step, part, name).key in self._plan.known
            if is_known or moved.norm > sketches.rounding_of(now, tensors[name].dtype):
                self._keep(part, {name: moved}, step)
            self._last[name] = now
            self.log.weight_norms[name] = max(now.norm, self.log.weight_norms.get(name, 0.0))
        if self._averages:
            self._note_averages(self._averages, tensors)

    def _note_averages(self, averages: Averages, tensors: dict[str, Tensor]) -> None:
        """Keep the copies of the model that have changed since the last update."""
        named = {name: t for name, t in (tensors | self._buffers()).items() if is_inexact(t)}
        if not (self._layouts and self._layouts.is_for(named)):
            self._layouts = Layouts(self._calls.model, named, self._optimised, self._loose)
        keys = (StepKey(self._step - 1, Part.AVERAGE, str(index)).key for index in count())
        expected = [self._plan.known[key] for key in takewhile(self._plan.known.__contains__, keys)]
        now = {name: self._last[name] for name in tensors}
        found = averages.found(self._variables.holders(), self._layouts, now, expected)
        if self._step:  # What is there before the first update has not been kept up to date by this run.
            self._keep(Part.AVERAGE, {str(index): summary for index, summary in enumerate(found)}, self._step - 1)

    def _groups_of(self, optimizer: Optimizer) -> dict[str, tuple[Tensor, int]]:
        """Each of an optimiser's weights by name, with the index of its group."""
        held = [(weight, index) for index, group in enumerate(optimizer.param_groups) for weight in group["params"]]
        names = {id(weight): name for name, weight in self._weights().items()}
        if unknown := [weight for weight, _ in held if id(weight) not in names]:
            self._calls.follow(unknown[0])
            names = {id(weight): name for name, weight in self._weights().items()}
        for weight, _ in held:
            if id(weight) not in names and weight.requires_grad and weight.grad is not None:
                name = names[id(weight)] = f"(outside the model) {len(self._strays)}"
                self._strays[name] = weight
                self._last[name] = sketches.sketched({name: weight})[name]
                self.log.strays.add(name)
        return {names[id(weight)]: (weight, index) for weight, index in held if id(weight) in names}

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls.catch_up()
        self._depth += 1
        if self._depth > 1:  # An optimiser that wraps another, or that calls super().step().
            return None
        self._received = None
        self._look_around(optimizer)
        if _will_skip(optimizer):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if callable(closure) or self._groups_of(optimizer).keys() & self._settings.keys():
            self._end_step_if_taken()
        if not self._stepped:
            self._note_moves()
        if not callable(closure):
            self._receive(optimizer)
            return None
        watched = self._watched(optimizer, closure)
        return (args, kwargs | {"closure": watched}) if "closure" in kwargs else ((args[0], watched, *args[2:]), kwargs)

    def _watched(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure, the gradients exist only once the optimiser has called it."""

        def watched() -> Any:
            loss = closure()
            if self._received is None:
                self._receive(optimizer)
            return loss

        return watched

    def _receive(self, optimizer: Optimizer) -> None:
        held = {name: entry for name, entry in self._groups_of(optimizer).items() if entry[0].grad is not None}
        self._received = {name: weight for name, (weight, _) in held.items()}
        given = {name: weight.grad for name, weight in self._received.items() if weight.grad is not None}
        gradients = sketches.sketched(given)
        if self._plan.nudge:
            for name, gradient in given.items():
                self._plan.nudge.apply(self._step, name, gradient)
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # A fused optimiser unscales by itself.
            gradients = {n: sketches.with_values(s, sketches.values_of(s) / float(scale)) for n, s in gradients.items()}
        self._keep(Part.GRAD, gradients)
        self._optimisers.append(optimizer)
        owner = f" of {type(optimizer).__name__}" if len(self._optimisers) > 1 else ""
        settings = [_settings_of(group) for group in optimizer.param_groups]
        for name, (_, index) in held.items():
            self._settings[name] = settings[index]
            self.log.groups[StepKey(self._step, Part.UPDATE, name).key] = f"group {index}{owner}"

    def _after_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth -= 1
        if self._depth or self._received is None:
            return
        now = sketches.sketched(self._received)
        self._keep(Part.UPDATE, {name: sketches.change(self._last[name], summary) for name, summary in now.items()})
        self._last |= now
        if self._averages:
            self._averages.note(now)
        state: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in self._received.items():
            for entry, value in optimizer.state.get(weight, {}).items():
                if isinstance(value, Tensor) and value.shape == weight.shape and is_inexact(value):
                    state[str(entry)][name] = value
        for entry in sorted(state.keys() - {"step"}):
            # A fault in the rest of it shows in the next update. Adam's whole state would slow a check by a tenth.
            self._state[entry] |= sketches.sketched_starts(state[entry])
        self._taken, self._stepped = self._taken + 1, True

    def _look_around(self, optimizer: Optimizer) -> None:
        self._variables.look()
        self._optimised = [weight for group in optimizer.param_groups for weight in group["params"]]

    def _scaled(self, optimizer: Optimizer, scale: float, skipped: bool) -> None:
        self._calls.catch_up()
        self._look_around(optimizer)
        held = set(map(id, self._optimised))
        names = frozenset(name for name, weight in self._weights().items() if id(weight) in held)
        step, too_high = self._overflows.pop(names, (None, math.inf))
        if scale >= too_high and self.log.scale_held_at is None:
            self.log.scale_held_at = step
        if skipped:
            self._skipped(scale)
            self._overflows[names] = self._step, scale

    def _skipped(self, scale: float) -> None:
        if not self._stepped:
            self._note_moves()
        self._keep(Part.SKIPPED, {"": sketches.listed([1.0])})
        self.log.skipped_at[self._step] = scale
        self._stepped = True


def _will_skip(optimizer: Optimizer) -> bool:
    """A scaler calls a fused optimiser even after an overflow, and tells it to do nothing."""
    found_inf = getattr(optimizer, "found_inf", None)
    return found_inf is not None and bool(found_inf)


def _settings_of(group: dict[str, Any]) -> dict[str, float]:
    """A group's numbers by name, such as "lr" and "betas.1"."""
    entries = leaves({name: value for name, value in group.items() if name not in _NOT_SETTINGS})
    found = {
        name: float(value)
        for name, value in entries
        if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }
    return {name: value for name, value in found.items() if math.isfinite(value)}
