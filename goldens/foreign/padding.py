"""Finds the padded positions of a case's batch. Ports leave anything there, so they are not compared."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from goldens.run.subject.builder import Subject
from goldens.run.subject.functions import parameter_names

_OTHER_MASKS = ("loss", "label", "target", "causal", "head", "token", "pos")


@dataclass(frozen=True)
class Padding:
    """The input that marks the padding, and where it has real positions. The shape of `real` is [batch, time]."""

    name: str
    real: Tensor

    def real_in(self, shapes: Collection[tuple[int, ...]]) -> Tensor | None:
        """Which elements are real, of a value that has these shapes. None means that it has no axis of time."""
        batch, time = self.real.shape
        for shape in sorted(shapes, key=lambda shape: (-len(shape), shape)):
            if len(shape) == 4 and (shape[0], *shape[2:]) == (batch, time, time):  # Attention's scores.
                real = self.real[:, None, :, None] & self.real[:, None, None, :]
            elif len(shape) > 2 and shape[0] == batch and time in shape[1:]:
                axis = 2 if len(shape) == 4 and shape[2] == time else shape.index(time, 1)
                real = self.real.reshape(batch, *[1] * (axis - 1), time)
            elif len(shape) > 2 and shape[:2] == (time, batch):
                real = self.real.T
            elif len(shape) == 3 and shape[0] % batch == 0 and shape[1] == time:
                real = self.real.repeat_interleave(shape[0] // batch, 0)
            elif shape == (batch, time):
                real = self.real
            elif len(shape) == 2 and shape[0] == batch * time:
                real = self.real.flatten()
            else:
                continue
            return real.reshape(*real.shape, *[1] * (len(shape) - real.dim())).expand(shape).flatten()
        return None


def padding_of(subject: Subject) -> Padding | None:
    """The padding that an input such as `attention_mask` or `src_key_padding_mask` marks at the ends of its rows."""
    for name, mask in _named_inputs(subject).items():
        is_mask = ("mask" in name or "pad" in name) and not any(word in name for word in _OTHER_MASKS)
        if not is_mask or not isinstance(mask, Tensor) or mask.dim() != 2 or not ((mask == 0) | (mask == 1)).all():
            continue
        marked = mask.detach().cpu() == 1
        # torch's own layers mark the padding, and most others mark the rest.
        real = ~marked if "pad" in name else marked
        real = real if real.any(1).all() else ~real
        is_causal = len(real) == real.shape[1] and any(map(real.equal, _triangles(len(real))))
        at_ends = ((real[:, 1:] != real[:, :-1]).sum(1) <= 1).all()
        if at_ends and real.any(1).all() and not real.all() and not is_causal:
            return Padding(name, real)
    return None


def _triangles(size: int) -> list[Tensor]:
    full = torch.ones(size, size, dtype=torch.bool)
    return [full.tril(), full.triu()]


def _named_inputs(subject: Subject) -> Mapping[str, object]:
    if isinstance(subject.inputs, Mapping):
        return subject.inputs
    return dict(zip(parameter_names(subject.call), subject.inputs, strict=False))
