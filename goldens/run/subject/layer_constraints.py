"""Restores what torch's own layers assume about their weights, after seeding has replaced those weights.

This is part of the file format, from version 2 of the seeding rules.
"""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from goldens.base.torch_private import own_buffers, own_parameters, spectral_norm_hooks, uses_householder
from goldens.numerics import stream
from goldens.numerics.draws import draw_into

POWER_ITERATIONS = 50
"""Enough to find a random matrix's norm to about 1%. An exact solver would differ from one machine to the next."""


@torch.no_grad()
def restore_constraints(model: nn.Module, seeded: Collection[Tensor], seed: int, fills_padding: bool) -> None:
    """Zero each padding row, keep orthogonal weights orthogonal, and fit spectral norm's vectors to their weight."""
    replaced = set(map(id, seeded))
    for table, row in () if fills_padding else padding_rows(model):
        if id(table) in replaced:
            table[row] = 0
    for module in model.modules():
        if isinstance(module, ParametrizationList) and replaced.issuperset(map(id, module.parameters(recurse=False))):
            _restore_chain(module, seed)
        for hook in spectral_norm_hooks(module):
            weight, left, right = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
            if id(weight) in replaced:
                _fit_singular_vectors(weight, hook.dim, left, right, seed)


def is_constrained(module: nn.Module) -> bool:
    """Whether `restore_constraints` derives something from all of this module's own weights."""
    return isinstance(module, ParametrizationList) or bool(spectral_norm_hooks(module))


def padding_rows(model: nn.Module) -> Iterator[tuple[Tensor, int]]:
    """Each embedding table that has a padding row, with that row."""
    for module in model.modules():
        is_padded = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.padding_idx is not None
        if is_padded and (table := own_parameters(module).get("weight")) is not None:
            yield table, vars(module)["padding_idx"]


def _restore_chain(chain: ParametrizationList, seed: int) -> None:
    """Each parametrization in a chain takes what the one before it gave."""
    originals = list(chain.parameters(recurse=False))
    if originals and uses_householder(chain[0]):
        originals[0].diagonal(dim1=-2, dim2=-1).fill_(-1)  # It reads the diagonal as signs.
    for index, step in enumerate(chain):
        vectors = own_buffers(step)
        if originals and vectors.keys() >= {"_u", "_v"}:
            values = originals
            for earlier in list(chain)[:index]:
                values = [earlier(*values)]
            _fit_singular_vectors(values[0], vars(step)["dim"], vectors["_u"], vectors["_v"], seed)


def _fit_singular_vectors(weight: Tensor, dim: int, left: Tensor, right: Tensor, seed: int) -> None:
    """Every lane computes them in fp64 from one start, so that all get the same vectors."""
    dtype = torch.complex128 if weight.is_complex() else torch.float64
    matrix = weight.movedim(dim, 0).reshape(len(left), len(right)).to(dtype)
    found_right = draw_into(matrix.new_empty(len(right)), stream.key_of("singular", seed), lambda d: d.signed())
    for _ in range(POWER_ITERATIONS):
        found_left = nn.functional.normalize(matrix @ found_right, dim=0)
        found_right = nn.functional.normalize(matrix.mH @ found_left, dim=0)
    left.data, right.data = found_left.to(weight.dtype), found_right.to(weight.dtype)
