"""The ranks that this process is one of."""

import atexit
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from goldens.base.errors import CaseError, GoldenError, Unavailable
from goldens.run.user_code import describe_exception

T = TypeVar("T")

TIMEOUT = timedelta(minutes=10)
"""How long a rank waits for another in a collective operation."""
GRACE = timedelta(seconds=5)
"""How long a rank that raised waits for the others to raise too."""
ABORTED = 2
"""The exit status of a rank that cannot go on."""

_world: "World | None" = None


def backend_of(device_type: str) -> str:
    return dist.Backend.default_device_backend_map.get(device_type, device_type)


def require_devices(device_type: str, ranks: int) -> None:
    if device_type != "cpu" and (count := torch.get_device_module(device_type).device_count()) < ranks:
        raise Unavailable(f"{ranks} ranks need a {device_type} device each, and there are {count}")


def own_device(device_type: str, rank: int, exchange: Callable[[Any], list[Any]]) -> str:
    """This rank's device. Every rank calls this, and all raise Unavailable unless each has a device to itself.

    A rank may see every device of its machine, as under torchrun, or only its own, as under SLURM.
    """
    module = torch.get_device_module(device_type)
    count = module.device_count()
    index = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", rank))) % max(count, 1)
    visible = tuple(sorted((name, value) for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")))
    places = exchange((socket.gethostname(), visible, index) if count else None)
    if None not in places and len(set(places)) < len(places):
        # Under control groups every rank calls its own device 0, so only the hardware can tell them apart.
        properties = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
        places = exchange((socket.gethostname(), str(getattr(properties, "uuid", index))))
    if (found := len(set(places) - {None})) < len(places):
        raise Unavailable(f"{len(places)} ranks need a {device_type} device each, and there are {found}")
    return f"{device_type}:{index}"


def _abort(message: str) -> NoReturn:
    sys.stdout.flush()
    print(f"\ngoldens: {message}", file=sys.stderr, flush=True)
    os._exit(ABORTED)  # A test runner would catch SystemExit and go on to the next test, out of step.


class World:
    def __init__(self, abort: Callable[[str], NoReturn] = _abort) -> None:
        self.rank, self.size, self._abort = dist.get_rank(), dist.get_world_size(), abort
        # Groups of their own, so that neither is ever matched with an operation of the model's.
        self._objects = dist.new_group(backend="gloo", timeout=TIMEOUT)
        self._failures = dist.new_group(backend="gloo", timeout=TIMEOUT)
        self._meshes: dict[str, Any] = {}

    def device(self, device_type: str) -> str:
        return device_type if device_type == "cpu" else own_device(device_type, self.rank, self.exchange)

    def mesh(self, device_type: str) -> Any:
        from torch.distributed.device_mesh import DeviceMesh

        if device_type not in self._meshes:
            group = dist.new_group(backend=backend_of(device_type), timeout=TIMEOUT)
            self._meshes[device_type] = DeviceMesh.from_group(group, device_type)
        return self._meshes[device_type]

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, in the ranks' order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._objects)
        return values

    @contextmanager
    def in_step(self, name: str) -> Iterator[None]:
        """An error is raised only if every rank has one. Otherwise the others wait for this rank, so it exits."""
        try:
            yield
        except Exception as error:
            known = isinstance(error, GoldenError)
            message = str(error) if known else f"{name}: {describe_exception(error)}"
            try:
                work: Any = dist.barrier(self._failures, async_op=True)
                work.wait(GRACE)
                messages = self.exchange(message)
            except RuntimeError:
                self._abort(f"rank {self.rank} of {self.size} cannot go on: {message}")
            if len(set(messages)) > 1:
                raise CaseError("\n".join(f"rank {rank}: {text}" for rank, text in enumerate(messages))) from error
            raise


def exists() -> bool:
    if dist.is_initialized():
        return dist.get_world_size() > 1
    return all(name in os.environ for name in ("RANK", "MASTER_ADDR")) and int(os.environ.get("WORLD_SIZE", 1)) > 1


def join(**options: Any) -> World:
    """The world that torchrun or the caller set up. Every rank must call this at the same point."""
    global _world
    if not dist.is_initialized():
        start()
        _world = None
    _world = _world or World(**options)
    return _world


def start(**rendezvous: Any) -> None:
    on_cuda = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo", timeout=TIMEOUT, **rendezvous)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
