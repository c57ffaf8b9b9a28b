"""TrainingCase: a GoldenCase whose subject is a training loop."""

from collections.abc import Callable
from typing import Any

from torch import nn

from goldens.base.errors import CaseError
from goldens.harness.cases.golden_case import GoldenCase
from goldens.loops.lane import LoopLane, current_lane, in_lane
from goldens.spec.lanes import FP32


class TrainingCase(GoldenCase):
    """A test class that holds a training loop to its golden, one optimiser step after another.

    Example::

        class Finetune(goldens.TrainingCase):
            def model(self):
                return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))

            def loop(self, model):
                optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
                for x in torch.randn(10, 16, 8, device=self.lane.device):
                    loss = (model(x) - x.sum(-1, keepdim=True)).square().mean()
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    yield {"loss": loss}

    The loop is yours, and may be any trainer's. Every `torch.optim.Optimizer` that steps while it runs is watched. A
    failure gives the first `step` and `stage` that differ. The fp16 and bf16 lanes are mixed precision: the weights
    stay in fp32, and the model is called under autocast.

    Methods to define:
        model(): Build the module to train. It is called afresh for each run, with seeded randomness.
        loop(model): Train it for some steps. It is in training mode, on the lane's device. Yield or return any further
            values that are to be compared, such as the loss.

    Class keywords:
        own_autocast: The loop turns autocast on by itself where `self.lane.half`. A test fails if it stops doing so.
        same_as: Another training case, whose golden this one is held to.
        parallel: Runs on several processes, such as `[goldens.distributed.DDP()]`. The loop gets the wrapped model, and
            takes its share of each batch by `self.lane.rank` and `self.lane.ranks`.
        name, variants, weights, dtypes, devices, widen, allow, seed, renamed: As for `GoldenCase`.

    Raises:
        GoldenError: When the class is defined, if it has a method or a keyword that a loop has no use for.
    """

    model: Callable[[], nn.Module]
    loop: Callable[..., Any]

    _golden_base = True
    _golden_needs = ("model", "loop")

    @property
    def lane(self) -> LoopLane:
        """The lane that `model()` or `loop()` is running in, with `device`, `dtype`, `precision` and `half`."""
        if (lane := current_lane()) is None:
            raise _NoLane(f"{type(self).__name__}: self.lane is known only inside model() and loop().")
        return lane

    def _golden_hooks(self) -> dict[str, Callable[..., Any]]:
        def model() -> nn.Module:
            # A model that is built only to read its weights' names is in no lane.
            with in_lane(current_lane() or LoopLane("cpu", FP32)):
                return self.model()

        return super()._golden_hooks() | {"model": model, "loop": self.loop}


class _NoLane(CaseError, AttributeError):
    """An AttributeError too, since test runners read every attribute of a test."""
