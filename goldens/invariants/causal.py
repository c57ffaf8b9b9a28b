"""No position sees a later one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from goldens.base.errors import CaseError
from goldens.base.wording import some_of
from goldens.invariants.axis import Axis, Named, chosen_inputs, is_label
from goldens.invariants.invariant import Invariant
from goldens.invariants.padding import real_places
from goldens.invariants.places import Places
from goldens.invariants.runs import Change, Runs


@dataclass(frozen=True)
class Causal(Invariant):
    """Changes the inputs from some position on, and requires the earlier outputs to stay.

    Args:
        dim: The dimension of the inputs that counts positions.
        input: The name or position of the input to change, or a list of them. By default it is every input but masks,
            positions and labels, or those of the decoder if some are named `decoder_...`.
        cuts: The positions from which to change it. By default it is each one, which costs a forward run apiece.
            A leak shows only if a cut lies between its two positions.

    Example:
        >>> Causal().check(goldens.Case("Sum", lambda: lambda x: x.cumsum(1), lambda: torch.randn(2, 8))).ok
        True
    """

    dim: int = 1
    input: Named = None
    cuts: Sequence[int] | None = None

    broken = "an earlier position sees a later one"

    def changes(self, runs: Runs) -> Iterator[Change]:
        has_decoder = any(name.startswith("decoder_") for name in runs.named_inputs)

        def is_ours(name: str) -> bool:
            return not has_decoder or name.startswith("decoder_") or is_label(name)

        chosen = chosen_inputs(runs, "Causal", self.dim, self.input, is_ours)
        axis = Axis.of(runs, self.dim, chosen, is_ours)
        if axis.size < 2:
            return
        real, gauge = _real_places(runs, axis, is_ours), axis.taken(range(axis.size - 1)).inputs
        for cut in self._cuts(runs, axis.size):
            earlier = torch.arange(axis.size) < cut
            places = Places(real & earlier, real & earlier, axis.size - 1, self.dim)
            what = f"{some_of(chosen, 3)} changes from position {cut} on"
            yield Change(what, axis.redrawn(~earlier), places.aligned, gauge)

    def _cuts(self, runs: Runs, size: int) -> list[int]:
        if self.cuts is None:  # Most leaks cross the middle, and it is odd so that it lies inside a block.
            return list(dict.fromkeys([(size // 2) | 1, *range(1, size)]))
        cuts = list(self.cuts) if isinstance(self.cuts, Iterable) else []
        if not cuts or not all(type(cut) is int and 0 < cut < size for cut in cuts):
            raise CaseError(
                f"{runs.case.name}: Causal has cuts={self.cuts!r}. Give a list of positions from 1 to {size - 1}."
            )
        return cuts


def _real_places(runs: Runs, axis: Axis, is_ours: Callable[[str], bool]) -> Tensor:
    """A padded position on the left may attend to nothing, and then holds a mix of everything."""
    for name, mask in runs.tensors.items():
        is_padding = name.endswith(("attention_mask", "padding_mask")) and mask.dim() == 2
        if is_padding and is_ours(name) and mask.shape[1] == axis.size:
            real = real_places(name, mask)
            if not real.all():
                return real
    return torch.ones(axis.size, dtype=torch.bool)
