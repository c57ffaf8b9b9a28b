"""Reads many tensors back from a device at once, since each read makes the host wait for the device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_GROUP_BYTES = 2**27
"""Tensors are joined on the device before they are read, so this bounds the extra memory."""


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The values of dense tensors of any shapes and dtypes, on the CPU, with one read for each device.

    More than 128 MiB take further reads. A tensor that is on the CPU already is returned as it is.
    """
    found = list(tensors)
    for group in _groups(tensors):
        parts = [_bytes_of(tensors[index]) for index in group]
        joined = (torch.cat(parts) if len(parts) > 1 else parts[0]).cpu()
        for index, part in zip(group, joined.split([len(part) for part in parts]), strict=True):
            found[index] = torch.empty(tensors[index].shape, dtype=tensors[index].dtype, device="cpu")
            _bytes_of(found[index]).copy_(part)
    return found


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _groups(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        group: list[int] = []
        size = 0
        for index, tensor in enumerate(tensors):
            if tensor.device == device:
                if group and size + tensor.nbytes > _GROUP_BYTES:
                    yield group
                    group, size = [], 0
                group.append(index)
                size += tensor.nbytes
        yield group
