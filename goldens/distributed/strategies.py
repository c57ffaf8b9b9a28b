"""The ways in which a case can be parallelised. torch's engines are imported only where they run."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from goldens.base.errors import CaseError, Unavailable
from goldens.distributed.batch_split import BatchDim
from goldens.distributed.parallel import Parallel
from goldens.spec.case import suggestion
from goldens.spec.lanes import Lane


class DDP(Parallel):
    """Check a case under DistributedDataParallel, with its batch split over the ranks.

    Args:
        ranks: The number of processes to start, at least 2. Under torchrun, all of its ranks are used instead.
        batch_dim: The inputs' batch dimension, or a dict from an input's name ("0" for the first argument) to its
            batch dimension, or to None if every rank takes it whole.
        comm_hook: A function `(group, bucket)` that replaces the averaging of gradients.
        name: The end of the tests' names. Set it to tell two runs of one class apart.

    Raises:
        GoldenError: An argument is not valid.

    Example:
        >>> class Net(goldens.GoldenCase, parallel=[DDP(ranks=3)]):
        ...     def model(self):
        ...         return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
        ...     def inputs(self):
        ...         return torch.randn(6, 8)
    """

    kind = "ddp"
    shards = False

    def __init__(
        self,
        *,
        ranks: int = 2,
        batch_dim: BatchDim = 0,
        comm_hook: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(ranks, name)
        self.split_along(batch_dim)
        if comm_hook is not None and not callable(comm_hook):
            raise CaseError(f"DDP: comm_hook must be a function of a process group and a bucket, not {comm_hook!r}.")
        self.comm_hook = comm_hook

    def wrap(self, step: nn.Module, model: nn.Module, mesh: Any) -> nn.Module:
        # find_unused_parameters leaves an unused parameter without a gradient, as in one process. DDP then warns if
        # every parameter is used, and it refuses a model that has none, so we add one that is never used.
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float64)
        step.register_parameter("unused", nn.Parameter(torch.zeros(1, dtype=dtype, device=mesh.device_type)))
        return self.wrap_for_loop(step, mesh)

    def wrap_for_loop(self, model: nn.Module, mesh: Any) -> nn.Module:
        group = mesh.get_group()
        wrapper = nn.parallel.DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
        if self.comm_hook:
            wrapper.register_comm_hook(group, self.comm_hook)
        return wrapper


class FSDP2(Parallel):
    """Check a case under `fully_shard`, with its batch split over the ranks. On the CPU it needs torch 2.8.

    Args:
        units: Patterns of modules' names, such as "blocks.*", in which `*` stays between two dots. Each such module is
            sharded on its own, before the whole model is.
        ranks: The number of processes to start, at least 2. Under torchrun, all of its ranks are used instead.
        batch_dim: The inputs' batch dimension, or a dict from an input's name ("0" for the first argument) to its
            batch dimension, or to None if every rank takes it whole.
        name: The end of the tests' names. Set it to tell two runs of one class apart.

    Raises:
        GoldenError: An argument is not valid or, when the test runs, a pattern matches no module.

    Example:
        >>> class Net(goldens.GoldenCase, parallel=[FSDP2(["0", "2"])]):
        ...     def model(self):
        ...         return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
        ...     def inputs(self):
        ...         return torch.randn(6, 8)
    """

    kind = "fsdp2"
    reads_own_shards = True

    def __init__(
        self, units: Sequence[str] = (), *, ranks: int = 2, batch_dim: BatchDim = 0, name: str | None = None
    ) -> None:
        super().__init__(ranks, name)
        self.split_along(batch_dim)
        if not isinstance(units, list | tuple) or not all(isinstance(unit, str) for unit in units):
            raise CaseError(f"FSDP2: units must be a list of modules' names, such as ['blocks.*'], not {units!r}.")
        self.units = units

    def require(self, lane: Lane) -> None:
        super().require(lane)
        if lane.device_type == "cpu" and torch.__version__ < "2.8.0.dev":
            raise Unavailable(f"FSDP2 on the CPU needs torch 2.8, and this is {torch.__version__}")

    def wrap(self, step: nn.Module, model: nn.Module, mesh: Any) -> nn.Module:
        from torch.distributed.fsdp import fully_shard

        named = _matching(model, self.units)
        for name in sorted(named, key=len, reverse=True):  # Children must come before their parents.
            fully_shard(model.get_submodule(name), mesh=mesh)
        fully_shard(step, mesh=mesh)
        return step


class TensorParallel(Parallel):
    """Check a case with its weights sharded over the ranks. Every rank takes the whole batch.

    Args:
        plan: A dict from patterns of modules' names to torch's parallel styles, or a function `(model, mesh)` that
            shards the model in place. In a pattern, `*` stays between two dots.
        ranks: The number of processes to start, at least 2. Under torchrun, all of its ranks are used instead.
        name: The end of the tests' names. Set it to tell two runs of one class apart.

    Raises:
        GoldenError: An argument is not valid or, when the test runs, a pattern matches no module or the function
            returns another module.

    Example:
        >>> from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
        >>> plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        >>> class Net(goldens.GoldenCase, parallel=[TensorParallel(plan)]):
        ...     def model(self):
        ...         return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
        ...     def inputs(self):
        ...         return torch.randn(6, 8)
    """

    kind = "tensor_parallel"

    def __init__(
        self, plan: Mapping[str, Any] | Callable[[Any, Any], object], *, ranks: int = 2, name: str | None = None
    ) -> None:
        super().__init__(ranks, name)
        styles = isinstance(plan, Mapping) and plan and all(isinstance(pattern, str) for pattern in plan)
        if not (styles or callable(plan)):
            raise CaseError(
                "TensorParallel takes a dict such as {'blocks.*.up_proj': ColwiseParallel()}, "
                f"or a function of the model and the mesh, not {plan!r}."
            )
        self.plan = plan

    def wrap(self, step: nn.Module, model: nn.Module, mesh: Any) -> nn.Module:
        if isinstance(self.plan, Mapping):
            from torch.distributed.tensor.parallel import parallelize_module

            for name, pattern in _matching(model, self.plan).items():
                parallelize_module(model.get_submodule(name), mesh, self.plan[pattern])
        elif isinstance(made := self.plan(model, mesh), nn.Module) and made is not model:
            raise CaseError("TensorParallel: the function returned another module. Shard the given one in place.")
        return step


def _matching(model: nn.Module, patterns: Iterable[str]) -> dict[str, str]:
    """Map each matched module's name to the last pattern that matches it. `*` stays between two dots."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    found: dict[str, str] = {}
    for pattern in patterns:
        matched = [name for name in names if name.count(".") == pattern.count(".") and bool(name) == bool(pattern)]
        matched = [name for name in matched if fnmatch.fnmatchcase(name, pattern)]
        if not matched:  # torch would go on, and the test would pass with nothing sharded.
            raise CaseError(f"{pattern!r} names no module, so it would shard nothing.{suggestion(pattern, names)}")
        found |= dict.fromkeys(matched, pattern)
    return found
