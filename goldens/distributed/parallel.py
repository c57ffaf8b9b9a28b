"""What every way of parallelising has in common, and where its checks run."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from goldens.base.errors import CaseError, Unavailable
from goldens.checking.refusals import refuse_draws
from goldens.checking.result import Result
from goldens.distributed import launch, world
from goldens.distributed.batch_split import BatchDim
from goldens.distributed.executor import Engine
from goldens.distributed.rank import Job
from goldens.distributed.verdict import check_on_ranks
from goldens.judge.golden import Golden
from goldens.spec.case import Case
from goldens.spec.lanes import Lane
from goldens.verbs.kinds import kind_of


class Parallel(Engine):
    kind: ClassVar[str]

    def __init__(self, ranks: int, name: str | None) -> None:
        if type(ranks) is not int or ranks < 2:
            raise CaseError(f"{type(self).__name__}: ranks must be an integer of at least 2, not {ranks!r}.")
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise CaseError(f"{type(self).__name__}: name must be some text, not {name!r}.")
        self.ranks = ranks
        self.name = name or (self.kind if ranks == 2 else f"{self.kind}_{ranks}")

    def split_along(self, batch_dim: BatchDim) -> None:
        dims = [dim for dim in batch_dim.values() if dim is not None] if isinstance(batch_dim, Mapping) else [batch_dim]
        if not all(type(dim) is int and dim >= 0 for dim in dims):
            raise CaseError(
                f"{type(self).__name__}: batch_dim must be a dimension counted from 0, "
                f"or a dict from an input's name to that or None, not {batch_dim!r}."
            )
        self.batch_dim = batch_dim

    def require(self, lane: Lane) -> None:
        if not torch.distributed.is_available():
            raise Unavailable(f"torch {torch.__version__} was built without torch.distributed")
        if not torch.distributed.is_backend_available(world.backend_of(lane.device_type)):
            raise Unavailable(f"torch {torch.__version__} was built without {world.backend_of(lane.device_type)}")

    def check(self, case: Case, golden: Golden, *, lane: Lane, owner: type) -> Result:
        """Run on the ranks that this process is one of, or else on ranks of its own, which import `owner`."""
        self.require(lane)
        if (mismatch := kind_of(case).checker(case, golden).precheck(lane, self.name)) is not None:
            return mismatch
        if not case.loop:  # A loop may draw its batches alike on every rank.
            refuse_draws(case, golden, self.name)
        if world.exists():
            return check_on_ranks(case, golden, lane, self, world.join())
        return launch.check(Job.of(owner, case.name, lane, self.name, golden), self.ranks)
