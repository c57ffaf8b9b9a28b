"""The probe that lists an fp64 run's sites, and makes the run go on with a port's values at those that are paired."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from goldens.base.torch_private import without_python_dispatch
from goldens.foreign.given import given_tensors
from goldens.foreign.mistakes import variants_of
from goldens.foreign.noise import Noise
from goldens.foreign.sites import Site
from goldens.run.dispatch.modes import Args, KernelMode, Kwargs
from goldens.run.dispatch.poison import ALLOCATORS
from goldens.run.hooks.operations import OperationProbe, dense_tensors
from goldens.run.subject.builder import Subject
from goldens.spec.events import Event
from goldens.spec.keys import Key, Kind
from goldens.spec.operations import Operation

Replacement = Callable[[Tensor], Tensor]
"""Given the run's own values at a site, gives those to go on with."""
_COPIES = frozenset({"clone", "_to_copy", "copy_", "cat", "lift_fresh_copy"})
_RESHAPES = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
"""Views that do not declare it."""
_LAST_WRITE = None


class Follower(OperationProbe):
    """After a run, `sites` holds each of its sites by name, in the order of the run."""

    watches_tensors = True

    def __init__(
        self, followed: Mapping[str, Replacement], sizes: Container[int], kept_as: torch.dtype, noise: Noise | None
    ) -> None:
        """It keeps the values of the `followed` sites in fp64, and those with one of these `sizes` as `kept_as`."""
        self.followed, self.sizes, self.kept_as, self.noise = followed, sizes, kept_as, noise
        self.sites: dict[str, Site] = {}

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self.sites = {}
        self._names: Counter[str] = Counter()
        self._by_storage: WeakKeyDictionary[Any, dict[object, Site]] = WeakKeyDictionary()
        self._in_order: WeakKeyDictionary[Any, set[object]] = WeakKeyDictionary()
        """The places whose memory holds their site's elements in its own order."""
        self._lasting: set[Site] = set()
        """The sites whose memory outlives the run."""
        with without_python_dispatch():
            for key, tensor in given_tensors(subject).items():
                self.label(key, tensor)
        with super().attached(subject):
            yield subject

    def label(self, key: Key, tensor: Tensor | None) -> None:
        """Note that a tensor is one that the run was given, or one of its results."""
        if tensor is None or not _real(tensor):
            return
        site = self._exact(tensor)
        if site is None or (site.given and key.kind not in (Kind.INPUT, Kind.WEIGHT)):
            site = self._add(key, tensor, self._sources([tensor]))
            site.active |= site.floating
            self._lasting.add(site)
            self._visit(site, tensor, overwrite=key.kind == Kind.INPUT)
        site.keys.append(key)
        site.reordered |= not self._note_shape(site, tensor)

    def crossed(self, event: Event, tensor: Tensor) -> None:
        if not _real(tensor):
            return
        site = self._exact(tensor)
        if site is None:  # It was filled piece by piece, or made out of the modes' sight.
            sources = self._sources([tensor])
            site = self._add(event.key, tensor, sources)
            site.calls = tuple(call for call in (*self._stack, event.call if event.produced else None) if call)
            site.backward = event.backward
            site.active |= event.backward
            self._visit(site, tensor, overwrite=bool(sources) and self._lasting.isdisjoint(sources))
        site.events.append(event)
        self._note_shape(site, tensor)

    def ran(self, operation: Operation, func: Any, args: Args, kwargs: Kwargs, mode: KernelMode) -> Any:
        with without_python_dispatch():
            read = dense_tensors(*args, *kwargs.values())
            sources = self._sources(read)
        result = mode.call(func, args, kwargs)
        if operation.name in ALLOCATORS:
            return result
        with without_python_dispatch(), torch.no_grad():
            for tensor in dense_tensors(result):
                if tensor.is_complex():  # It has no values to pair, but what is made from it has these sources.
                    if not func.is_view:
                        self._add_result(operation, tensor, sources)
                elif func.is_view or operation.name in _RESHAPES:
                    self._viewed(operation, tensor, sources)
                elif (original := self._copied(operation, tensor, args, read)) is not None:
                    self._register(original, tensor, self._is_in_order(read[-1]))
                else:
                    self._computed(operation, tensor, args, sources)
        return result

    def _viewed(self, operation: Operation, tensor: Tensor, sources: list[Site]) -> None:
        """A part of a value, such as the queries of a fused projection, is a site of its own."""
        if (site := self._exact(tensor)) is not None:
            self._note_shape(site, tensor)
        elif sources and not _is_expanded(tensor):
            site = self._add_result(operation, tensor, sources, is_part=True)
            if not self._lasting.isdisjoint(sources):
                self._lasting.add(site)
            self._visit(site, tensor, overwrite=site not in self._lasting)

    def _copied(self, operation: Operation, tensor: Tensor, args: Args, read: list[Tensor]) -> Site | None:
        """The site that an operation only copies, if it does."""
        if operation.name == "copy_" and tensor.untyped_storage() not in self._by_storage:  # Into new memory.
            read = read[1:]
        times_one = operation.name in ("mul", "div") and isinstance(args[1], int | float) and args[1] == 1
        if not (operation.name in _COPIES or times_one) or len(read) != 1 or read[0].shape != tensor.shape:
            return None
        return self._exact(read[0]) if read[0].is_floating_point() == tensor.is_floating_point() else None

    def _computed(self, operation: Operation, tensor: Tensor, args: Args, sources: list[Site]) -> None:
        site = self._add_result(operation, tensor, sources)
        if self.noise and site.floating and not _is_expanded(tensor):
            tensor.data.copy_(self.noise.after(site, args, tensor))
        elif tensor.numel() in self.sizes or site.name in self.followed:
            site.variants = variants_of(operation.name, args, tensor, self.kept_as)
        self._visit(site, tensor, overwrite=True)

    def _add_result(self, operation: Operation, tensor: Tensor, sources: list[Site], is_part: bool = False) -> Site:
        call = f"{operation.module}#{operation.calls[-1].index}" if operation.calls else ""
        name = f"{call} {'backward ' if operation.backward else ''}{operation.name}"
        self._names[name] += 1
        site = self._add(f"{name} {self._names[name]}", tensor, sources, is_part)
        site.operation, site.calls, site.backward = operation.name, operation.calls, operation.backward
        site.active |= operation.backward
        return site

    def _add(self, name: str, tensor: Tensor, sources: list[Site], is_part: bool = False) -> Site:
        shape, active = tuple(tensor.shape), any(source.active for source in sources)
        name = f"{name} again {len(self.sites)}" if name in self.sites else str(name)
        site = Site(name, len(self.sites), shape, tensor.is_floating_point(), sources=sources, active=active)
        site.shapes.add(shape)
        self.sites[name] = site
        self._register(site, tensor, in_order=True, is_part=is_part)
        return site

    def _register(self, site: Site, tensor: Tensor, in_order: bool, is_part: bool = False) -> None:
        storage = tensor.untyped_storage()
        if not is_part:
            self._by_storage[storage], self._in_order[storage] = {_LAST_WRITE: site}, set()
        self._by_storage[storage][_place(tensor)] = site
        if in_order and tensor.is_contiguous():
            self._in_order[storage].add(_place(tensor))

    def _visit(self, site: Site, tensor: Tensor, overwrite: bool) -> None:
        """Keep a site's values, and write the port's in their place, behind autograd's back."""
        follows = site.name in self.followed
        if follows or tensor.numel() in self.sizes:
            dtype = self.kept_as if site.floating and not follows else torch.float64
            site.values = tensor.data.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        if follows and overwrite and site.values is not None and not _is_expanded(tensor):
            new = self.followed[site.name](site.values)
            tensor.data.copy_(self.noise.as_saved(site, new) if self.noise and site.floating else new)

    def _exact(self, tensor: Tensor) -> Site | None:
        return self._by_storage.get(tensor.untyped_storage(), {}).get(_place(tensor))

    def _sources(self, tensors: list[Tensor]) -> list[Site]:
        found = []
        for tensor in tensors:
            places = self._by_storage.get(tensor.untyped_storage(), {})
            found.append(places.get(_place(tensor)) or places.get(_LAST_WRITE))
        return [site for site in dict.fromkeys(found) if site]

    def _is_in_order(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous() and _place(tensor) in self._in_order.get(tensor.untyped_storage(), ())

    def _note_shape(self, site: Site, tensor: Tensor) -> bool:
        """Note another shape of a site. False means that the tensor may have its elements in another order."""
        if in_order := self._is_in_order(tensor):
            site.shapes.add(tuple(tensor.shape))
        return in_order


def _real(*values: Any) -> list[Tensor]:
    return [tensor for tensor in dense_tensors(*values) if not tensor.is_complex()]


def _place(tensor: Tensor) -> tuple[int, int, int]:
    """Where in its storage a tensor starts and ends, and how many elements it has. Reshaping changes none of them."""
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()), span, tensor.numel()


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
