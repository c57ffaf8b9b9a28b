"""Says where a failing tensor's wrong elements lie, in the terms of a kernel's grid."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from goldens.judge.elements import confined_slices
from goldens.kernels.expectation import Expectation
from goldens.kernels.integers import IntegerExpectation
from goldens.report.places import slices_of

_NARROWEST_BLOCK = 4
_NEARLY_ALL = 1000
_NAMES = {
    1: ("element",),
    2: ("row", "column"),
    3: ("batch", "row", "column"),
    4: ("batch", "head", "row", "column"),
}
"""What the dimensions usually are, by their number."""


def wrong_regions(expectation: Expectation | IntegerExpectation, found: Tensor) -> Iterator[str]:
    """The worst element, and the slices that hold all the errors, if only some do."""
    sizes, allowed = expectation.errors(found)
    errors = sizes.to("cpu").double().numpy()
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    value, truth = (tensor[index].item() for tensor in (expectation.comparable_form(found), expectation.truth))
    place = f", at {list(index)}," if index else ""
    yield f"the worst element of {expectation.key}{place} is {_number(value)}, not {_number(truth)}"
    with np.errstate(over="ignore"):
        squares = np.square(errors)
        confined = dict(sorted((dict(_runs(squares, allowed**2)) | confined_slices(squares, allowed**2)).items()))
    if confined:
        patterns = [_pattern(dim, indices, errors.shape) for dim, indices in confined.items()]
        words = "; ".join(filter(None, patterns))
        yield f"errors lie only in {slices_of(confined, errors.ndim)} of {list(errors.shape)}" + (
            words and f": {words}"
        )


def _runs(squares: np.ndarray, allowed: float) -> Iterator[tuple[int, list[int]]]:
    """The dimensions in which slices in a row hold nearly all the error, though some of them would pass alone."""
    for dim, size in enumerate(squares.shape):
        sums = np.moveaxis(squares, dim, 0).reshape(size, -1).sum(1)
        over = np.flatnonzero(sums > allowed / size)
        if len(over) > 1:
            run = range(over[0], over[-1] + 1)
            rest = np.delete(sums, run)
            if len(rest) and 2 * len(over) > len(run) and _NEARLY_ALL * rest.sum() < sums[run].sum():
                yield dim, list(run)


def _number(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _pattern(dim: int, indices: Sequence[int], shape: Sequence[int]) -> str | None:
    """Name the set of indices, if it is one that a mistake in a kernel's indexing gives."""
    size, first, count = shape[dim], indices[0], len(indices)
    name = _name(dim, shape)
    steps = set(np.diff(indices).tolist())
    to_the_end = first + count == size
    block = 1 << (size - first).bit_length()
    if to_the_end and first == 1 and size > 2:
        return f"every {name} after the first"
    if to_the_end and name != "head" and first % max(block, _NARROWEST_BLOCK) == 0:
        return f"the last partial block of {name}s, after {first} in whole blocks"
    if count == 1:
        return f"one {name}" if name == "head" or 0 < first < size - 1 else f"the {'last' if first else 'first'} {name}"
    if to_the_end and first >= _NARROWEST_BLOCK and first & (first - 1) == 0:
        return f"every {name} after the first block of {first}"
    if len(steps) == 1 and (step := steps.pop()) > 1 and first < step and indices[-1] + step >= size:
        return f"one {name} in every {step}"
    return None


def _name(dim: int, shape: Sequence[int]) -> str:
    if len(shape) not in _NAMES:
        return {len(shape) - 1: "column", len(shape) - 2: "row"}.get(dim, "slice")
    names = list(_NAMES[len(shape)])
    if len(shape) == 4 and shape[2] < shape[1]:  # Heads come before or after the positions, and are the fewer.
        names[1:3] = "row", "head"
    return names[dim]
