"""The two probes that judge half precision segment by segment.

`LaneValues` keeps what crosses each module boundary in a half-precision run. `Shadow` is attached to an fp64 run of
the same rounded weights. At each boundary it measures the lane's value against its own, and then takes the lane's.
So each error is the rounding of the code between two boundaries, and nothing else.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from goldens.base.memory import release_freed_memory
from goldens.numerics.equality import equal_on_cpu, equal_pairs
from goldens.numerics.row_norms import RowMeter, comparable, without_masks
from goldens.numerics.tensors import is_inexact, is_plain
from goldens.run.dispatch.disturbance import Disturbance
from goldens.run.hooks.boundaries import BoundaryProbe
from goldens.run.lean.large_weights import replace_parameters
from goldens.run.lean.lazy_weight import LazyWeight
from goldens.run.lean.sizes import parameter_count
from goldens.run.lean.sources import WeightSource, by_way_of
from goldens.run.state.stances import stance
from goldens.run.subject import weights
from goldens.run.subject.builder import Subject
from goldens.run.subject.inputs import converted_inputs
from goldens.run.subject.packed_weights import Unpacker, is_packed
from goldens.run.tensor_memo import TensorMemo
from goldens.spec.events import Event, Segment
from goldens.spec.keys import Key
from goldens.spec.lanes import FP64, Lane

_MANY_WEIGHTS = 50_000_000
_UNRELATED = 0.5
"""Two tensors that are this far apart, relative to their norm, share a name and nothing else."""


class LaneValues(BoundaryProbe):
    """Copies each tensor that crosses a boundary. One that crosses several unchanged is kept once."""

    def __init__(self, compiles: bool, on_host: bool = False) -> None:
        """With `compiles`, the model's own torch.compile would take effect in a run without this probe.

        With `on_host`, the copies take none of a GPU's memory.
        """
        self.compiles, self.on_host = compiles, on_host
        self.values: dict[Segment, Tensor] = {}

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.values, self._copies = {}, TensorMemo[Tensor]()
        self._repeats: dict[Event, Tensor] = {}
        """Each event that may have its earlier copy's values, with that copy."""
        # Running such a model eagerly would test other code than the user's. It must raise instead.
        with stance("fail_on_recompile") if self.compiles else nullcontext(), super().attached(subject):
            yield subject

    def crossed(self, event: Event, tensor: Tensor) -> None:
        if not is_plain(tensor):
            return
        copies, place = self._copies.slot(tensor)
        earlier = copies.get(place)
        if self.on_host:
            tensor = tensor.detach().cpu()
        # A custom kernel may write to a tensor without raising its version, so the values must be compared.
        if earlier is not None and tensor.is_cpu and equal_on_cpu(earlier, tensor):
            self.values[event] = earlier
            return
        self.values[event] = copies[place] = tensor.detach().clone()
        if earlier is not None and not tensor.is_cpu:  # Reading the answer now would stall the device.
            copies[place] = earlier
            self._repeats[event] = earlier

    def after_backward(self) -> None:
        flags = equal_pairs([(earlier, self.values[event]) for event, earlier in self._repeats.items()])
        for (event, earlier), same in zip(self._repeats.items(), flags, strict=True):
            if same:
                self.values[event] = earlier
        self._repeats.clear()


def in_fp64(subject: Subject, disturbance: Disturbance | None = None) -> Subject:
    """A subject that was built for a half-precision lane, with the same rounded values in fp64."""

    def promoted(name: str, tensor: Tensor, disturb: bool = True) -> Tensor:
        if not is_inexact(tensor):
            return tensor
        wide = tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)
        return disturbance.applied(wide, name) if disturbance and disturb and is_plain(wide) else wide

    def promoted_in_blocks(name: str, weight: Tensor, source: WeightSource) -> Tensor:
        change = (lambda block, first: disturbance.applied(block, name, first)) if disturbance else None
        wide = LazyWeight.of(by_way_of(torch.float64, source, change), weight.shape, torch.float64, weight.device)
        return wide if subject.is_lazy else wide.plain()

    replacements: dict[Tensor, Tensor] = {}
    unpacker = Unpacker(subject.case)
    for name, parameter in weights.parameters_of(subject.module).items():
        if isinstance(parameter, LazyWeight):
            replacements[parameter] = promoted_in_blocks(name, parameter, parameter.source())
        elif name in subject.packed and is_packed(parameter):
            replacements[parameter] = promoted_in_blocks(name, parameter, unpacker.source(name, parameter))
        else:
            parameter.data = promoted(name, parameter.data, disturb=not parameter.is_meta)
    replace_parameters(subject.module, replacements)
    if parameter_count(subject.module) > _MANY_WEIGHTS:
        release_freed_memory()
    for persistent in (True, False):
        for name, buffer in weights.buffers_of(subject.module, persistent).items():
            buffer.data = promoted(name, buffer.data, disturb=False)
    inputs, leaves = converted_inputs(
        subject.inputs, promoted, lambda name, _: name in subject.leaves, as_written=subject.case.rules.as_written
    )
    return replace(subject, lane=Lane(subject.lane.device, FP64), inputs=inputs, leaves=leaves)


class HasAll(BaseException):
    """Ends a run that has given all the segments that were wanted of it. No model catches it."""


class Shadow(BoundaryProbe):
    """Makes an fp64 run follow a lane's values, and measures each segment on the way."""

    def __init__(
        self,
        values: Mapping[Segment, Tensor],
        *,
        other_model: bool = False,
        keep: Collection[Segment] = (),
        disturbance: Disturbance | None = None,
    ) -> None:
        """With `other_model`, the run is the reference's. With `keep`, those segments are kept and none is measured."""
        self.values, self.other_model = values, other_model
        self.keep, self.disturbance = keep, disturbance
        self.meter = RowMeter[Segment]()
        self.kept: dict[Segment, Tensor] = {}
        self._originals: WeakKeyDictionary[Any, list[tuple[tuple[Any, ...], Tensor]]] = WeakKeyDictionary()

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.meter = RowMeter[Segment]()
        self.kept.clear()
        self._integers: dict[Segment, tuple[Tensor, Tensor]] = {}
        self._taken = TensorMemo[Tensor]()
        self._ends_early = subject.is_lazy and all(isinstance(segment, Event) for segment in self.keep)
        with super().attached(subject):
            yield subject

    def measure(self, segment: Segment, own: Tensor, theirs: Tensor | None = None) -> bool:
        """Measure a segment, or keep it. True means that neither side has a mask or a non-finite value."""
        if segment in self.keep:
            self.kept[segment] = own.detach().to_dense().to("cpu", torch.float64, copy=True)
            if self._ends_early and len(self.kept) == len(self.keep):
                raise HasAll
        theirs = self.values[segment] if theirs is None else theirs
        if not own.is_floating_point():
            self._integers[segment] = own.clone(), theirs.to(own.device)
            return True
        return not self.keep and self.meter.add(segment, own, theirs.to(own.device))

    def other_integers(self) -> list[Segment]:
        """The segments that ended in other integers than the lane's."""
        equal = equal_pairs(list(self._integers.values()))
        return [segment for segment, same in zip(self._integers, equal, strict=True) if not same]

    def follows(self, segment: Segment, own: Tensor) -> bool:
        """Whether the lane has a tensor that corresponds to this one."""
        theirs = self.values.get(segment)
        has_rows = is_plain(own) or (isinstance(segment, Key) and own.is_sparse and own.dim() == 2 and own.is_cpu)
        if theirs is None or not has_rows or theirs.shape != own.shape:
            return False
        return theirs.is_floating_point() if own.is_floating_point() else theirs.dtype == own.dtype

    def crossed(self, event: Event, tensor: Tensor) -> Tensor | None:
        if not self.follows(event, tensor):
            return None
        theirs, own = self.values[event], tensor.detach()
        taken, place = self._taken.slot(own)
        if taken.get(place) is theirs:  # It has crossed another boundary already, and has not changed since.
            return None
        new = theirs.to(own.device)
        if own.is_floating_point():
            new = self._floating(event, own, new)
        elif not self.other_model:
            self.measure(event, own)
        if event.backward:
            own = new
        elif not self._overwrite(tensor, new):
            return None
        taken, place = self._taken.slot(own)
        taken[place] = theirs
        return own if event.backward else None

    def _floating(self, event: Event, own: Tensor, theirs: Tensor) -> Tensor:
        """Measure a segment, and give the values to go on with."""
        if self.other_model:
            usable = comparable(own, theirs)
            related = (own - theirs).where(usable, 0).norm() <= _UNRELATED * own.where(usable, 0).norm()
            theirs = torch.where(related, theirs, own)
        if event.backward and own.is_cpu and not self.keep:  # It is handed on as a new tensor, and measured as one.
            theirs = theirs.to(own.dtype, copy=True)
        # A tensor of the forward pass is widened as it overwrites the run's own.
        new = theirs if self.measure(event, own, theirs) else without_masks(own, theirs)
        return self.disturbance.applied(new, event.key, may_reuse=new is not theirs) if self.disturbance else new

    def _overwrite(self, tensor: Tensor, new: Tensor) -> bool:
        """Write behind autograd's back, so that aliases and what was saved for backward get the lane's values too."""
        target = tensor.data
        for dim, stride in enumerate(tensor.stride()):
            if not stride:  # An expanded tensor.
                target, new = target.narrow(dim, 0, 1), new.narrow(dim, 0, 1)
        if target.is_floating_point() and target.dtype is not torch.float64:
            return False
        if tensor.grad_fn is None:
            layout = (target.storage_offset(), target.shape, target.stride())
            self._originals.setdefault(target.untyped_storage(), []).append((layout, target.clone()))
        target.copy_(new)
        return True

    def undo(self) -> None:
        """Put back the overwritten tensors that outlive the run, such as a table that the user's code holds."""
        for storage, originals in list(self._originals.items()):
            for layout, values in reversed(originals):
                values.new_empty(0).set_(storage, *layout).copy_(values)
        self._originals.clear()
