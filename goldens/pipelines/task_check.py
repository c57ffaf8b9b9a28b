"""`test_task`: take a few batches from the loader to the gradients, and fail if the model could not learn."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from goldens.base.wording import some_of
from goldens.pipelines.batches import require_task, train_loader
from goldens.pipelines.faults import PipelineFault, describe_error, enabled_checks, require_integers
from goldens.pipelines.reading import Reader
from goldens.pipelines.samples import find_nan, to_device
from goldens.pipelines.task import State, total_loss
from goldens.run.trees import tensors_of

logger = logging.getLogger(__name__)

CHECKS = ("nonfinite_loss", "disconnected_loss", "missing_gradient", "nonfinite_gradient")
_END = object()


@dataclass(frozen=True)
class TaskReport:
    """What `test_task` ran. `print(report)` gives all of it in one line.

    Attributes:
        trainable_parameters: The number of elements in the parameters that require a gradient.
        losses: Each batch's total loss.
        seconds: The time spent in each stage, such as "loader", "run_model" and "backward".

    Example:
        >>> print(TaskReport(trainable_parameters=9, losses=(0.5,), seconds={"loader": 0.25}))
        1 batches, 9 trainable parameters, last loss 0.5; loader 0.25 s
    """

    trainable_parameters: int
    losses: tuple[float, ...]
    seconds: dict[str, float]

    def __str__(self) -> str:
        stages = ", ".join(f"{stage} {seconds:.3g} s" for stage, seconds in self.seconds.items())
        return (
            f"{len(self.losses)} batches, {self.trainable_parameters:,} trainable parameters, "
            f"last loss {self.losses[-1]:.4g}; {stages}"
        )


def test_task(
    task: Any,
    model: nn.Module | None = None,
    max_samples: int = 3,
    log_interval: int = 10,
    default_batch_size: int = 4,
    *,
    allow: str | Iterable[str] = (),
) -> TaskReport:
    """Run a few training batches forward and backward, and fail if the model could not learn from them.

    The checks are "nonfinite_loss", "disconnected_loss", "missing_gradient" and "nonfinite_gradient". No optimiser
    step is taken, and the model's mode, gradients and running statistics are restored afterwards. Unset batch sizes
    and worker counts are filled in, in `task.config`.

    Args:
        task: A `SupervisedLearningTask` or a `ReinforcementLearningTask`.
        model: The model to run. Batches are moved to its device. With None, a stand-in returns its arguments, no
            gradient is checked, and a warning says so.
        max_samples: How many batches to run.
        log_interval: Every so many batches, log the loss to the `goldens.pipelines` logger.
        default_batch_size: The training batch size, if the task's config sets none.
        allow: The names of checks to turn off.

    Returns:
        A `TaskReport`.

    Raises:
        AssertionError: A check failed, a stage raised, or there is no data. The message names the stage and the cause.
        NotImplementedError: `task` is neither kind of task.
        TypeError: `model` is not a module.
        ValueError: A number is out of range, or `allow` names an unknown check.

    Example:
        >>> class Regression(SupervisedLearningTask):
        ...     def get_dataset(self, phase):
        ...         return torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
        ...     def run_model(self, model, batch, state):
        ...         return model(batch[0])
        ...     def compute_loss(self, model, batch, state, output):
        ...         return (output - batch[1]).square()
        >>> report = test_task(Regression(), nn.Linear(8, 1))
        >>> report.trainable_parameters, len(report.losses)
        (9, 3)
    """
    require_task(task)
    require_integers(1, max_samples=max_samples, log_interval=log_interval, default_batch_size=default_batch_size)
    checks = enabled_checks(CHECKS, allow)
    if model is None:
        warnings.warn(
            "test_task got no model: it uses one that returns its arguments, and checks no gradients.", stacklevel=2
        )
        model, checks = _ReturnsArguments(), checks & {"nonfinite_loss"}
    elif not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    logger.info("The model has %s trainable parameters", f"{_count_trainable(model):,}")
    run = _Run(task, model, checks)
    with _training(model), Reader(train_loader(task, model, default_batch_size, run.stage)) as reader:
        for number in range(max_samples):
            if not run.step(reader):
                break
            if number % log_interval == 0:
                logger.info("Batch %d has loss %.4g", number, run.losses[-1])
    run.judge()
    report = TaskReport(_count_trainable(model), tuple(run.losses), run.seconds)
    logger.info("%s", report)
    return report


# Keeps pytest from collecting this function in every module that imports it.
test_task.__test__ = False  # type: ignore[attr-defined]


class _ReturnsArguments(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return (args, kwargs) if args else kwargs
        return args[0] if len(args) == 1 else args


class _Run:
    def __init__(self, task: Any, model: nn.Module, checks: frozenset[str]) -> None:
        self.task, self.model, self.checks = task, model, checks
        self.device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))
        self.state = State.init_state()
        self.seconds: dict[str, float] = {}
        self.losses: list[float] = []
        self.reached: set[str] = set()
        self.any_nonzero = False

    @contextlib.contextmanager
    def stage(self, name: str, where: str = "") -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
        except Exception as error:
            raise PipelineFault(f"Stage {name}{where} raised {describe_error(error)}") from error
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def step(self, reader: Reader) -> bool:
        """Run the next batch, if there is one."""
        where = f", batch {len(self.losses)}"
        with self.stage("loader", where):
            batch = next(reader, _END)
        if batch is _END:
            return False
        with self.stage("prefetch", where):
            batch = to_device(batch, self.device)
        with self.stage("run_model", where):
            output = self.task.run_model(self.model, batch, self.state)
        with self.stage("compute_loss", where):
            loss = self.task.compute_loss(self.model, batch, self.state, output)
        self._check_loss(loss, batch, output, f"Stage compute_loss{where}")
        total = total_loss(loss)
        self.model.zero_grad(set_to_none=True)
        if total.requires_grad:
            with self.stage("backward", where):
                total.backward()
        self._check_gradients(total, where)
        self.losses.append(total.item())
        self.state.num_steps += 1
        self.state.num_samples += next((tensor.size(0) for tensor in tensors_of(batch).values() if tensor.ndim), 0)
        return True

    def judge(self) -> None:
        if not self.losses:
            raise PipelineFault("Stage loader: the training data is empty, or drop_last dropped its only batch.")
        if not self.reached:
            return
        # One zero gradient is ordinary (LoRA starts so), and so is a branch that only some batches take.
        if not self.any_nonzero:
            self._fail(
                "disconnected_loss",
                "Stage backward: every gradient is zero in every batch, so the loss is in effect not connected to "
                "the model. Look for a zero weight or mask, or for rounding.",
            )
        missing = [name for name in _trainable(self.model) if name not in self.reached]
        if missing:
            self._fail(
                "missing_gradient",
                f"Stage backward: trainable parameters got no gradient in {len(self.losses)} batches: "
                f"{some_of(missing, 10)}. Use them or freeze them; if few batches use them, raise max_samples.",
            )

    def _check_loss(self, loss: Any, batch: Any, output: Any, where: str) -> None:
        terms = {f"loss[{key!r}]": term for key, term in loss.items()} if isinstance(loss, Mapping) else {"loss": loss}
        if not terms:
            raise PipelineFault(f"{where}: the loss is an empty dict. Return a tensor, or a dict of tensors.")
        for name, term in terms.items():
            if not isinstance(term, torch.Tensor):
                raise PipelineFault(
                    f"{where}: {name} is {type(term).__name__}, not a tensor, so it is not connected to the model. "
                    "Return a tensor, or a dict of tensors."
                )
            if term.numel() == 0:
                self._fail("nonfinite_loss", f"{where}: {name} has no elements, so its mean is not finite (NaN).")
            elif not term.isfinite().all():
                message = f"{where}: {name} is not finite ({'NaN' if term.isnan().any() else 'inf'})."
                if place := find_nan(batch):
                    message += f" The batch already has NaN {place}."
                elif place := find_nan(output):
                    message += f" The output of run_model already has NaN {place}."
                self._fail("nonfinite_loss", message)

    def _check_gradients(self, total: torch.Tensor, where: str) -> None:
        trainable = _trainable(self.model)
        gradients = {
            name: parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad
            for name, parameter in trainable.items()
            if parameter.grad is not None
        }
        if not gradients:
            advice = "Look for detach(), item(), argmax() or no_grad()." if trainable else "No parameter is trainable."
            self._fail(
                "disconnected_loss", f"Stage compute_loss{where}: the loss is not connected to the model. {advice}"
            )
        broken = [name for name, gradient in gradients.items() if not gradient.isfinite().all()]
        if broken and total.isfinite():
            self._fail(
                "nonfinite_gradient",
                f"Stage backward{where}: the loss is finite, but gradients are not finite: {some_of(broken, 10)}. "
                "torch.autograd.detect_anomaly() names the operation.",
            )
        self.reached.update(gradients)
        self.any_nonzero = self.any_nonzero or any(gradient.any() for gradient in gradients.values())

    def _fail(self, check: str, message: str) -> None:
        if check in self.checks:
            raise PipelineFault(message, check)


@contextlib.contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """Put the model in training mode, and afterwards restore its modes, gradients and running statistics."""
    modes = [(module, module.training) for module in model.modules()]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    statistics = [
        (buffer, buffer.clone())
        for module in model.modules()
        if getattr(module, "track_running_stats", False)
        for buffer in module.buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    try:
        model.train()
        with torch.enable_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for buffer, saved in statistics:
            buffer.copy_(saved)


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    # Some models hold an empty parameter only to track their device.
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and (nn.parameter.is_lazy(parameter) or parameter.numel())
    }


def _count_trainable(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in _trainable(model).values() if not nn.parameter.is_lazy(parameter))
