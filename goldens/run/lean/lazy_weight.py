"""A tensor that stands for a weight, and makes its values for the time of one operation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest import mock
from weakref import WeakSet

import torch
from torch import Tensor

from goldens.base.progress import did_work
from goldens.base.torch_private import DispatchOnlyTensor, tree_map_only, without_modes, wrapper_like
from goldens.numerics.scratch import scratch_for
from goldens.run.dispatch.modes import Args, Kwargs, name_of, tensors_in, written_by
from goldens.run.lean.sizes import why_no_room
from goldens.run.lean.sources import WeightSource, block_size

aten = torch.ops.aten


class NotLean(BaseException):
    """The model does something that a lazy weight cannot stand in for, so the run is made again with plain ones.

    It is no Exception, since a model that caught it would go on along another path than it takes for its user.
    """


class _Memory:
    """What a weight and all its views share."""

    def __init__(self, source: WeightSource, like: Tensor, device: torch.device) -> None:
        self.source, self.size, self.dtype, self.device = source, like.numel(), like.dtype, device
        self.identity = like.untyped_storage()
        self.pinned: Tensor | None = None

    def read(self, start: int, stop: int, scratch: Tensor | None = None) -> Tensor:
        if self.pinned is not None:
            return self.pinned[start:stop]
        if scratch is not None and scratch.dtype is self.dtype and len(scratch) >= stop - start:
            part = scratch[: stop - start]
        else:
            part = torch.empty(stop - start, dtype=self.dtype, device=self.device)
        self.source(part, start)
        did_work(len(part))
        return part

    def pin(self) -> None:
        """Hold the values from now on, since they are about to be written to."""
        if self.pinned is None:
            _pinned.add(self)
            if self.device.type == "cpu" and (no_room := why_no_room(sum(each.size for each in _pinned), self.dtype)):
                raise MemoryError(f"every weight that is written to is held whole, and {no_room}")
            self.pinned = self.read(0, self.size)


_pinned: WeakSet[_Memory] = WeakSet()


class LazyWeight(DispatchOnlyTensor):
    """Has a weight's shape, dtype and device, and no memory. Its views are lazy too, and all other results are plain.

    Once it is written to, or its memory is asked for, it keeps its values as a plain tensor does.
    """

    _memory: _Memory
    _layout: Tensor
    """A meta tensor with its shape, strides and offset."""
    gradient_is_freed = False

    @classmethod
    def of(
        cls, source: WeightSource, shape: torch.Size, dtype: torch.dtype, device: str | torch.device
    ) -> "LazyWeight":
        layout = torch.empty(shape, dtype=dtype, device="meta")
        return _view(_Memory(source, layout, torch.empty(0, device=device).device), layout)

    def source(self) -> WeightSource:
        """The source of a whole weight's present values."""
        memory = self._memory
        if memory.pinned is None:
            return memory.source
        return lambda part, start: part.copy_(memory.read(start, start + len(part)))

    def plain(self, pin: bool = False) -> Tensor:
        """Its values, with its strides. With `pin`, a write to the result is a write to the weight."""
        layout, start = self._layout, int(self._layout.storage_offset())
        reach = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride(), strict=True))
        with without_modes(), torch.inference_mode(False), torch.no_grad():
            if pin:
                self._memory.pin()
            span = self._memory.read(start, start + reach if layout.numel() else start)
            return span.as_strided(layout.shape, layout.stride()).data

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags or func is aten.view.dtype:
            raise NotLean(f"it calls {func} on a weight")
        if func.is_view and isinstance(args[0], LazyWeight):
            with torch.inference_mode(False):
                views = func(args[0]._layout, *args[1:], **kwargs)
                return tree_map_only(Tensor, lambda layout: _view(args[0]._memory, layout), views)
        if name_of(func).startswith("new_") and isinstance(args[0], LazyWeight):  # These read no values.
            return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        if not kwargs and (result := _in_blocks(func, args)) is not None:
            return result
        return call_plainly(lambda func, args, kwargs: func(*args, **kwargs), func, args, kwargs)

    # What follows reaches a tensor's memory with no operation.

    def untyped_storage(self) -> torch.UntypedStorage:
        """It holds nothing. It tells which tensors are views of one weight."""
        return self._memory.identity

    def data_ptr(self) -> int:
        return self.plain(pin=True).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain(pin=True).requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain(pin=True).__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise NotLean("it copies or saves a weight")

    __deepcopy__ = __reduce_ex__

    @property
    def grad(self) -> Tensor | None:
        if self.gradient_is_freed:
            raise NotLean("it reads a weight's gradient during the backward pass")
        return super().grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]


def _view(memory: _Memory, layout: Tensor) -> LazyWeight:
    view = wrapper_like(LazyWeight, layout, memory.device)
    view._memory, view._layout = memory, layout
    return view


def plain_values(tensor: Tensor) -> Tensor:
    """A lazy weight's values, or else the tensor itself."""
    return tensor.plain() if isinstance(tensor, LazyWeight) else tensor


def call_plainly(run: Callable[[Any, Args, Kwargs], Any], func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Have `run` make an operation, with plain tensors in place of the lazy ones among its arguments."""
    written = set(map(id, tensors_in(written_by(func, args, kwargs))))
    lazy_of: dict[int, Tensor] = {}

    def opened(weight: LazyWeight) -> Tensor:
        values = weight.plain(pin=id(weight) in written)
        if id(weight) in written:
            lazy_of[id(values)] = weight
        return values

    args, kwargs = tree_map_only(LazyWeight, opened, (args, kwargs))
    result = run(func, args, kwargs)
    return tree_map_only(Tensor, lambda tensor: lazy_of.get(id(tensor), tensor), result) if lazy_of else result


def _in_blocks(func: Any, args: Any) -> Tensor | None:
    """The result of a product or a look-up, if it can be made from a few of the weight's rows at a time."""
    if func is aten.embedding.default:
        return _looked_up(args[0], args[1]) if isinstance(args[0], LazyWeight) and args[0].is_contiguous() else None
    if func not in (aten.mm.default, aten.addmm.default):
        return None
    *bias, left, weight = args
    if any(isinstance(each, LazyWeight) for each in (*bias, left)) or left.layout is not torch.strided:
        return None
    if left.dim() != 2 or weight.dim() != 2 or left.shape[1] != weight.shape[0] or not weight.numel():
        return None
    if weight.is_contiguous():
        product = left.new_zeros(len(left), weight.shape[1])
        for start, rows in _row_blocks(weight):
            product.addmm_(left[:, start : start + len(rows)], rows)
    elif weight._layout.t().is_contiguous():
        product = left.new_empty(len(left), weight.shape[1])
        for start, rows in _row_blocks(weight.t()):
            product[:, start : start + len(rows)] = left @ rows.t()
    else:
        return None
    return product.add_(bias[0]) if bias else product


def _row_blocks(matrix: LazyWeight) -> Iterator[tuple[int, Tensor]]:
    (count, width), first = matrix.shape, int(matrix.storage_offset())
    height = max(1, block_size(matrix.device) // width)
    scratch = scratch_for("weight", block_size(matrix.device)) if matrix.is_cpu else None
    for start in range(0, count, height):
        stop = min(start + height, count)
        yield start, matrix._memory.read(first + start * width, first + stop * width, scratch).view(-1, width)


def _looked_up(table: LazyWeight, indices: Tensor) -> Tensor | None:
    if table.dim() != 2 or indices.dtype not in (torch.int32, torch.int64) or not indices.numel():
        return None
    wanted, places = indices.unique(return_inverse=True)
    if wanted[0] < 0 or wanted[-1] >= len(table):  # The plain operation has the right error.
        return None
    first, width = int(table.storage_offset()), table.shape[1]
    starts = (first + row * width for row in wanted.tolist())
    return torch.stack([table._memory.read(start, start + width) for start in starts])[places]


@contextmanager
def guarding_data() -> Iterator[None]:
    """Make `.data` safe to use with lazy weights. A plain tensor that was pointed at one would crash the process."""
    data: Any = Tensor.data

    def read(tensor: Tensor) -> Tensor:
        return tensor.plain(pin=True) if isinstance(tensor, LazyWeight) else data.__get__(tensor)

    def write(tensor: Tensor, values: Tensor) -> None:
        if not isinstance(tensor, LazyWeight):
            data.__set__(tensor, read(values) if isinstance(values, LazyWeight) else values)
        elif values is not tensor:
            raise NotLean("it gives a weight other memory")

    with mock.patch.object(Tensor, "data", property(read, write)):
        yield
