"""Finds the operation at which a run's values first left those that a golden knows.

The search walks back from the wrong results through unknown values, and stops at known ones. A harmless rewrite soon
gives a known value again, so the search does not reach it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from goldens.base.graphs import reached
from goldens.numerics.fingerprint import are_known, distinct
from goldens.spec.keys import Kind
from goldens.spec.operations import Operation, Value


@dataclass(frozen=True)
class Suspect:
    """The operation at which a run went wrong."""

    operation: Operation
    what: str
    """What the operation does wrong, as the start of a sentence."""
    doubt: str = ""
    """Why the fault may lie on another line, if it may."""
    given: str = ""
    """The buffer that was already wrong when the operation read it. The operation's own line is then innocent."""
    last_right: Operation | None = None
    """The operation that made its latest activation. A step that is missing would belong between the two."""
    rewritten: frozenset[str] = frozenset()
    """The modules that compute new values to no ill effect. Their traces may differ, and they are not to blame."""
    is_cut: bool = False
    """Whether the operation cuts off a gradient."""
    cast_to: str = ""
    """The dtype that the operation casts to, if that is all it does."""


_REWRITTEN = "the code differs from the recorded code in harmless ways too, so the fault may be on a nearby line"


def fingerprints_of(values: Sequence[Value]) -> np.ndarray:
    """What a golden stores of a run. A value whose gradient was cut off also appears negated."""
    cuts = [-value.fingerprint for value in values if value.cut_by]
    return distinct(np.array([*(value.fingerprint for value in values), *cuts], dtype=np.float64))


def ancestors(starts: Iterable[Value], passes: Callable[[Value], bool]) -> set[Value]:
    """The values that `starts` were computed from, and themselves, as far back as `passes` holds."""
    return set(reached(starts, attrgetter("sources"), passes))


def _place(value: Value) -> object:
    return value.operation and (value.operation.lines[:1], value.operation.name, value.operation.backward)


def _sums_gradients(value: Value) -> bool:
    """Autograd adds up a tensor's gradients in any order, so a partial sum that is new shows no fault."""
    return value.operation is not None and value.operation.derived and value.operation.name in ("add", "add_")


def _last_maker(value: Value, operation: Operation) -> Operation | None:
    """The operation that made the latest activation that went into a value, before its own line reshaped that."""

    def is_reshaped_here(old: Value) -> bool:
        return old.is_view and old.operation is not None and old.operation.lines == operation.lines

    views = ancestors(value.sources, is_reshaped_here)
    arguments = {old for each in (value, *views) for old in each.sources} - views
    makers = [old.operation for old in arguments if old.operation and old.active]
    return max(makers, key=lambda maker: maker.index, default=None)


class Search:
    """One run, with each value sorted into known and unknown."""

    def __init__(self, values: Sequence[Value], known: np.ndarray, other_model: bool) -> None:
        """With `other_model`, the fingerprints come from other code, such as the model that this one is a port of."""
        self.values, self.other_model = values, other_model
        prints = np.array([value.fingerprint for value in values])
        flags = zip(values, are_known(prints, known), are_known(-prints, known), strict=True)
        self.unknown: set[Value] = set()
        self.new_cuts: list[Value] = []
        for value, is_known, was_cut in flags:
            # Inputs and weights were compared before, though a port may hold them in another form.
            if not is_known and not value.name.startswith((Kind.INPUT, Kind.WEIGHT)):
                self.unknown.add(value)
            if value.cut_by and not was_cut:
                self.new_cuts.append(value)
        self.rejoined = [value for value in values if value not in self.unknown and value.inexact and value.active]
        self.rejoined += [value for value in values if value not in self.unknown and value.is_gradient]

    def _harmless(self, spoilt: Collection[Value]) -> set[Value]:
        """The unknown values that went into a known one, other than by way of the `spoilt` ones."""
        starts = (old for value in self.rejoined for old in value.sources if old.is_gradient == value.is_gradient)
        return ancestors(starts, lambda value: value in self.unknown and value not in spoilt)

    def _fused(self) -> set[Value]:
        """The unknown values of which some view is known, such as a port's joint product for queries and keys."""
        viewed = [old for value in self.rejoined if value.is_view for old in value.sources]
        views = ancestors(viewed, lambda value: value.is_view and value in self.unknown)
        return {*viewed, *views, *(old for view in views for old in view.sources)}

    def in_forward(self, wrong: Collection[Value]) -> Suspect | None:
        """The fault behind wrong outputs or buffers."""
        suspects = ancestors(wrong, self.unknown.__contains__)
        first = self._first(suspects, lambda value: value.active) or self._first(suspects, bool)
        return self._with_rewrites(self._fault(suspects, first), suspects)

    def in_backward(self, wrong: Collection[Value], weights: Collection[str]) -> Suspect | None:
        """The fault behind wrong gradients. `weights` are the keys of the inputs and weights that they belong to."""
        suspects = ancestors(wrong, self.unknown.__contains__)
        first = self._first(suspects, lambda value: value.is_gradient and not _sums_gradients(value))
        return self._with_rewrites(self._stray_cut(first, weights) or self._fault(suspects, first), suspects)

    def _with_rewrites(self, fault: Suspect | None, suspects: set[Value]) -> Suspect | None:
        harmless = self._harmless({value for value in suspects if value.is_gradient})
        modules = frozenset(value.operation.module for value in harmless if value.operation and value.active)
        return fault and replace(fault, rewritten=modules)

    def _first(self, suspects: set[Value], eligible: Callable[[Value], bool]) -> Value | None:
        harmless, fused = self._harmless(suspects), self._fused() if self.other_model else set()
        rewritten: set[object] = set()  # A line that has already given a new value to no ill effect is a rewrite.
        excused = None
        for value in self.values:
            if value in harmless and value.operation and value.operation.lines:
                rewritten.add(_place(value))
            elif value in suspects and eligible(value):
                if _place(value) not in rewritten and value not in fused:
                    return value
                excused = excused or value
        return excused

    def _fault(self, suspects: set[Value], first: Value | None) -> Suspect | None:
        """A mask or a table that is new counts from the moment that it spoils an activation, which is `first`."""
        if first is None:
            return None
        spoilt = {value for value in suspects if (value.is_gradient if first.is_gradient else value.active)}
        harmless = self._harmless(spoilt)
        operands = ancestors(first.sources, (suspects - spoilt - harmless).__contains__)
        root = next((value for value in self.values if value in operands), first)
        if self.other_model and self._works_in_pieces(root):
            return None
        doubt = _REWRITTEN if self.other_model or any(value.active for value in harmless) else ""
        if root.operation:
            last_right = None if root.is_gradient else _last_maker(root, root.operation)
            return Suspect(root.operation, "the first value that changed comes from", doubt, last_right=last_right)
        # A tensor that no operation made was built with the model, or came from outside torch.
        return Suspect(first.operation, "", given=root.name) if first.operation and root.name else None

    def _works_in_pieces(self, root: Value) -> bool:
        """Whether the run cuts its input up from the start, as cached decoding does, so that no activation is known."""
        is_piece = root.is_view and root.from_input and not root.from_weight
        return is_piece and not any(value.from_weight and value.from_input for value in self.rejoined)

    def _stray_cut(self, first: Value | None, weights: Collection[str]) -> Suspect | None:
        """A new detach that explains the wrong gradients. It computes nothing wrong itself, so no value shows it."""
        gradients: dict[Operation | None, list[Value]] = defaultdict(list)
        seen: set[float] = set()  # Handing on a part of a gradient unchanged does not show that it is the whole.
        for value in self.values:
            is_new = value.fingerprint not in seen and not value.is_view and not _sums_gradients(value)
            if value.is_gradient and value.operation and is_new:
                gradients[value.operation.forward].append(value)
            seen.add(value.fingerprint)

        def is_unproven(value: Value) -> bool:
            """False once the backward pass of its operation has computed known values and no others."""
            own = gradients.get(value.operation) if value.operation else None
            return value.inexact and (not own or any(gradient in self.unknown for gradient in own))

        spoilt = first.operation.forward if first and first.operation else None
        for cut in reversed(self.new_cuts):  # The backward pass meets the last one first.
            if cut.cut_by and (spoilt is None or cut.cut_by.index > spoilt.index):
                behind = ancestors([cut], is_unproven)
                if any(
                    value.operation is spoilt if spoilt else value.name in weights for value in behind
                ) or self._starves(cut, gradients, weights):
                    return Suspect(
                        cut.cut_by, "the gradient is cut off by", _REWRITTEN if self.other_model else "", is_cut=True
                    )
        return None

    @staticmethod
    def _starves(cut: Value, gradients: Collection[Operation | None], weights: Collection[str]) -> bool:
        """Whether a wrong weight lies behind the cut, with only operations between whose backward pass never ran."""
        behind = ancestors([cut], lambda value: value.operation is None or value.operation not in gradients)
        return cut.operation not in gradients and any(value.name in weights for value in behind)
