"""The call on other values that comes before the judged one, so that what a kernel keeps from it shows."""

from collections.abc import Mapping

import torch
from torch import Tensor

from goldens.base.torch_private import base_of, version_of
from goldens.kernels.executor import KernelCall
from goldens.kernels.scratch import OUTPUT, Write
from goldens.numerics.equality import differ
from goldens.numerics.tensors import holds_whole_numbers, is_dense
from goldens.run.state.layouts import overlaps, storage_of
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import DTYPES


def give_other_values(inputs: Mapping[str, Tensor]) -> None:
    """Move each input's rows on by one, and halve the floating ones, in place. Neither rounds anything."""
    for tensor in {id(each): each.data for each in inputs.values() if storage_of(each) is not None}.values():
        if not is_dense(tensor) or overlaps(tensor):
            continue
        if tensor.is_complex() or (tensor.dtype in DTYPES.values() and not holds_whole_numbers(tensor)):
            tensor.mul_(0.5)
        elif tensor.dtype not in (torch.bool, torch.int64, torch.int32, torch.int8, *DTYPES.values()):
            continue
        elif tensor.dim() and bool((tensor[..., :-1] <= tensor[..., 1:]).all()):
            continue  # Offsets such as cu_seqlens must stay in order, or a kernel would read outside its memory.
        dim = next((dim for dim, size in enumerate(tensor.shape) if size > 1), None)
        if dim is not None:
            tensor.copy_(tensor.roll(1, dim))


class EarlierCall:
    """What a finished call left behind: the memory of its inputs, and its results."""

    def __init__(self, call: KernelCall) -> None:
        self._inputs = dict(call.inputs)
        self._returned = {
            name: (tensor, tensor.clone(), tensor.data_ptr())
            for name, tensor in call.returned.items()
            if storage_of(tensor) is not None
        }

    def reuse_addresses(self, inputs: Mapping[str, Tensor]) -> None:
        """Move the next call's inputs to this call's addresses, as an update in place or an allocator would."""
        for name, tensor in {id(each): (name, each) for name, each in inputs.items()}.values():
            old = self._inputs.get(name)
            if old is None or storage_of(tensor) is None or not is_dense(tensor) or base_of(tensor) is not tensor:
                continue
            if (old.shape, old.stride(), old.dtype) == (tensor.shape, tensor.stride(), tensor.dtype):
                tensor.data = old.data.copy_(tensor.data)
                while version_of(tensor) <= version_of(old):  # A cache that looks at versions is right.
                    torch.autograd.graph.increment_version(tensor)

    def overwritten_results(self) -> list[Write]:
        return [
            Write(f"overwrites the {Key(Kind.OUTPUT, name)} of the call before", frozenset([OUTPUT]))
            for name, (tensor, values, address) in self._returned.items()
            if _is_overwritten(tensor, values, address)
        ]


def _is_overwritten(tensor: Tensor, values: Tensor, address: int) -> bool:
    try:
        changed = differ(values, tensor)
    except RuntimeError as error:  # torch.compile's CUDA graphs refuse to show an earlier replay's result.
        if "CUDAGraphs" not in str(error):
            raise
        return False
    return changed and not (values.is_cuda and owned_by_cuda_graph(address))


def owned_by_cuda_graph(address: int) -> bool:
    """Whether an address lies in a graph's own pool of memory. Every replay writes its results there."""
    return any(
        tuple(segment.get("segment_pool_id", (0, 0))) != (0, 0)
        and segment["address"] <= address < segment["address"] + segment["total_size"]
        for segment in torch.cuda.memory_snapshot()
    )
