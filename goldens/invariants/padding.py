"""No real position sees a padded one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from goldens.base.errors import CaseError
from goldens.invariants.axis import Axis, Named, input_named, inputs_named, is_content, is_label
from goldens.invariants.invariant import Invariant
from goldens.invariants.places import Places
from goldens.invariants.runs import Change, Runs
from goldens.run.subject.inputs import Inputs
from goldens.run.trees import map_tensors
from goldens.run.user_code import CannotRun
from goldens.spec.keys import Key

_MORE = 3


@dataclass(frozen=True)
class IgnoresPadding(Invariant):
    """Changes what the padded places hold and how many there are, and requires the real places' outputs to stay.

    Args:
        mask: The name or position of the input that marks the padding, of the shape [batch, time]. It is true or 1 at
            real places, unless its name ends in "padding_mask", as with torch's own layers.
        input: As for `Causal`. By default it is every input that has the mask's two sizes in front.

    Example:
        >>> case = goldens.Case(
        ...     "Mean",
        ...     lambda: lambda x, mask: (x * mask).sum(1) / mask.sum(1),
        ...     lambda: (torch.randn(2, 4), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])),
        ... )
        >>> IgnoresPadding(mask="mask").check(case).ok
        True
    """

    mask: str | int = "attention_mask"
    input: Named = None

    broken = "a real position sees the padding"

    def changes(self, runs: Runs) -> Iterator[Change]:
        name = input_named(runs, "IgnoresPadding", "mask", self.mask)
        key, mask = runs.named_inputs[name], runs.tensors[name]
        if mask.dim() != 2 or len(mask.unique()) > 2 or not (real := real_places(name, mask)).any():
            raise CaseError(
                f"{runs.case.name}: {name} does not mark real places with 1 and padding with 0, in the shape "
                "[batch, time]. Give IgnoresPadding(mask=) an input that does."
            )
        axis, dim = self._axis(runs, name, key, real)
        longer, now = _with_more_padding(axis, real, key, _padding_value(name, mask))
        size, gauge, main = real.shape[1], longer.inputs, list(_main_output(runs))
        side = "left" if not now[:, 0].any() else "right"
        for what, inputs, after in (
            ("the padded places hold other values", axis.redrawn(~real), real),
            (f"there are {_MORE} more padded places on the {side}", longer.redrawn(~now), now),
        ):
            places = Places(real, after, size + _MORE, dim)
            # Positions that have moved may change what a cache holds, and so only the main output is held to that.
            yield Change(
                what, inputs, places.aligned, gauge, after is now, main if after is now and side == "left" else None
            )
            if main and _is_pooled(runs, main[0], gauge):
                yield Change(what, inputs, partial(_whole_or, places), gauge, after is now, main)

    def _axis(self, runs: Runs, name: str, key: str, real: Tensor) -> tuple[Axis, int]:
        given, (rows, size) = runs.tensors, real.shape

        def is_ours(other: str) -> bool:
            return other.startswith("decoder_") == name.startswith("decoder_") and other != name

        def time_of(tensor: Tensor) -> int | None:
            others = [dim for dim, own in enumerate(tensor.shape) if own == size and dim]
            if tensor.dim() > 1 and tensor.shape[0] == rows and others:
                return others[0]
            return 0 if tensor.shape[:2] == (size, rows) else None

        names = inputs_named(runs, "IgnoresPadding", self.input) or [
            own
            for own, t in given.items()
            if is_ours(own) and is_content(own, t) and not is_label(own) and time_of(t) is not None
        ]
        dims = {time_of(given[own]) for own in names}
        if len(dims) != 1 or (dim := dims.pop()) is None:
            raise CaseError(
                f"{runs.case.name}: IgnoresPadding cannot tell which input {name} {list(real.shape)} belongs to. "
                "Give it input=, which must have those two sizes."
            )
        has_decoder = any(own.startswith("decoder_") for own in given) and not name.startswith("decoder_")
        axis = Axis.of(runs, dim, names, lambda own: is_ours(own) and not (has_decoder and is_label(own)))
        return replace(axis, dims={**axis.dims, key: [1]}), dim


def real_places(name: str, mask: Tensor) -> Tensor:
    """A mask that is added to scores, or that torch's layers take, is zero at the real places."""
    return (mask == 0).cpu() if name.endswith("padding_mask") or (mask < 0).any() else (mask != 0).cpu()


def _padding_value(name: str, mask: Tensor) -> Tensor:
    padded = mask[~real_places(name, mask).to(mask.device)]
    if len(padded):
        return padded[0]
    is_inverted = name.endswith("padding_mask")
    return mask.new_tensor((-math.inf if mask.is_floating_point() else 1) if is_inverted else 0)


def _with_more_padding(axis: Axis, real: Tensor, mask: str, value: Tensor) -> tuple[Axis, Tensor]:
    """More padding on the side that has some already, and where the real places then are."""
    size, on_left = axis.size, not real[:, 0].all()
    longer = axis.taken([*[0] * _MORE, *range(size)] if on_left else [*range(size), *[size - 1] * _MORE])
    added = torch.arange(size + _MORE) < _MORE if on_left else torch.arange(size + _MORE) >= size
    inputs = map_tensors(lambda key, t: t.where(~added.to(t.device), value) if key == mask else t, longer.inputs)
    now = torch.nn.functional.pad(real, (_MORE, 0) if on_left else (0, _MORE))
    return replace(longer, inputs=inputs).without_labels(added), now


def _main_output(runs: Runs) -> Iterator[Key]:
    """The first floating output that is no scalar, if there is one."""
    return islice((key for key, t in runs.given_outputs.items() if t.is_floating_point() and t.dim()), 1)


def _is_pooled(runs: Runs, key: Key, longer: Inputs) -> bool:
    """Whether an output lacks the input's axis of time, as a sentence's embedding or a decoder's scores do."""
    outputs = runs.outputs(longer)
    return not isinstance(outputs, CannotRun) and key in outputs and outputs[key].shape == runs.given_outputs[key].shape


def _whole_or(places: Places, before: Tensor, after: Tensor, gauge: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    if gauge is not None and gauge.shape == before.shape:
        yield before, after
    else:
        yield from places.aligned(before, after, gauge)
