"""Lets a model whose structure has changed stand in for the one that was recorded."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from goldens.judge.golden import Golden
from goldens.numerics.summary import Shape
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.run.subject.layer_constraints import restore_constraints
from goldens.run.subject.reference import Link
from goldens.spec.case import Case
from goldens.spec.keys import Key, Kind
from goldens.spec.renames import new_name
from goldens.upgrades.pairs import Pair, as_recorded_weights, copy_piece
from goldens.upgrades.renames import shortest_renames


@dataclass(frozen=True)
class Translation:
    """Gives a subject the recorded weights, and its results the recorded names. What the golden lacks is left out."""

    golden: Golden
    """With the recorded names."""
    pairs: Sequence[Pair]
    shapes: Mapping[str, Shape]
    """Those of the recorded weights."""
    present_shapes: Mapping[str, Shape]
    outputs: Mapping[str, str] | None = None
    """The present name of each recorded output. With None, outputs keep their names."""
    wanted: Collection[Key] = ()
    """The gradients and buffers to give."""
    main_only: bool = False
    """Whether the backward pass starts from the main output alone."""

    @cached_property
    def unchanged(self) -> set[str]:
        """The weights that have kept their names and their forms."""
        names = (pair.old.name for pair in self.pairs if pair.is_rename and pair.old == pair.new)
        return {name for name in names if self.shapes[name] == self.present_shapes[name]}

    @cached_property
    def renames(self) -> dict[str, str]:
        """From recorded names to present ones, for the modules and buffers around the weights that were renamed."""
        return shortest_renames(self._whole_pairs)

    @cached_property
    def _whole_pairs(self) -> dict[str, str]:
        return {
            pair.old.name: pair.new.name
            for pair in self.pairs
            if pair.old.is_whole and pair.new.index is None and not pair.new.span
        }

    @cached_property
    def _earlier_names(self) -> dict[str, str]:
        return shortest_renames({new: old for old, new in self._whole_pairs.items()})

    def earlier_name(self, buffer: str) -> str:
        return new_name(self._earlier_names, buffer)

    def applied_to(self, case: Case) -> Case:
        return replace(case.under(case.rules), adapt=self._adapted)

    def _adapted(self, subject: Subject) -> Subject:
        if subject.link is None:
            with torch.no_grad():
                self._seed(subject)
        unchanged = self.unchanged
        return replace(
            subject,
            link=_Link(self, subject.link),
            setup={key: t for key, t in subject.setup.items() if key.kind != Kind.WEIGHT or key.name in unchanged},
            ties=[],
            leaves={name: leaf for name, leaf in subject.leaves.items() if Key(Kind.INPUT_GRAD, name) in self.wanted},
            name_outputs=self._named,
        )

    def _seed(self, subject: Subject) -> None:
        case, module, plan = subject.case, subject.module, self.golden.blueprint
        parameters, seeded = weights.parameters_of(module), set(subject.seeded)
        padding = plan.padding if plan and case.rules.derives_state and not case.rules.fills_padding else {}
        changed = []
        for pair in self.pairs:
            name, target = pair.old.name, parameters[pair.new.name]
            # A table may have gained or lost its padding row, which only a blueprint can tell.
            if pair.new.name in seeded and (name not in self.unchanged or (plan and target.dim() == 2)):
                values = torch.empty(self.shapes[name], dtype=torch.complex64 if target.is_complex() else torch.float32)
                weights.seed_tensor(values, case.seed_name(name), case.seed)
                if name in padding:
                    values[padding[name]] = 0
                copy_piece(pair.new.of(target), pair.old.of(values))
                changed.append(target)
        for name, buffer in weights.seeded_tensors(module).items():
            if name not in parameters and name not in subject.kept and case.seeds != "keep":
                weights.seed_tensor(buffer, case.seed_name(self.earlier_name(name)), case.seed)
        if changed and not plan and case.rules.derives_state:
            restore_constraints(module, changed, case.seed, case.rules.fills_padding)

    def _named(self, outputs: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
        if self.outputs is None:
            return outputs
        named: dict[str, Tensor | None] = {}
        for old, new in self.outputs.items():
            key = Key(Kind.OUTPUT, old)
            if (tensor := outputs.get(new)) is not None:
                recorded = self.golden.tensors[key]
                is_reshaped = tensor.shape != recorded.shape and tensor.numel() == recorded.size
                tensor = tensor.reshape(recorded.shape or ()) if is_reshaped else tensor
                named[old] = tensor.detach() if self.main_only and key != self.golden.main_output else tensor
        return named


@dataclass(frozen=True)
class _Link:
    translation: Translation
    inner: Link | None
    """That of a model with a reference, whose weights have kept their names."""

    def users(self) -> dict[str, list[str]]:
        users = defaultdict(list)
        for pair in self.translation.pairs:
            users[pair.old.name].append(pair.new.name)
        buffers = (key.name for key in self.translation.wanted if key.kind == Kind.BUFFER)
        users.update({name: [new_name(self.translation.renames, name)] for name in buffers})
        return self.inner.users() if self.inner else dict(users)

    def gradients(self, of_subject: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
        translation = self.translation
        pairs = [pair for pair in translation.pairs if Key(Kind.GRAD, pair.old.name) in translation.wanted]
        gradients = self.inner.gradients(of_subject) if self.inner else of_subject
        return dict(as_recorded_weights(pairs, translation.shapes, gradients))

    def buffers(self, of_subject: Mapping[str, Tensor]) -> dict[str, Tensor]:
        buffers = self.inner.buffers(of_subject) if self.inner else of_subject
        named = {self.translation.earlier_name(name): buffer for name, buffer in buffers.items()}
        return {name: buffer for name, buffer in named.items() if Key(Kind.BUFFER, name) in self.translation.wanted}
