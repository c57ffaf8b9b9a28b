"""The ways in which torch's GPU kernels are less accurate than its CPU kernels by design, and a way around each.

A lane always runs the real kernels. If it fails, it may run again with these avoided, which tells torch's own
rounding from a fault of the model. docs/devices.md lists them with their sources.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from goldens.base.enums import TextEnum
from goldens.base.torch_private import let_higher_order_operators_pass, tree_map_only
from goldens.numerics.masks import MASKED_IN_ANY_DTYPE
from goldens.numerics.tensors import is_half
from goldens.run.dispatch.modes import Args, KernelMode, Kwargs, bind, name_of, tensors_in, written_by
from goldens.run.hooks.modules import hooked
from goldens.run.state.environment import math_attention, overridden
from goldens.spec.lanes import Lane


class Habit(TextEnum):
    """What a GPU does. Each value follows the name of an operator in a sentence."""

    ATOMICS = "adds its terms one at a time, and rounds to half precision after each"
    SCAN = "keeps its running total in half precision"
    RECURRENCE = "keeps its state and sums its weights' gradients in half precision"
    TANH_GELU = "uses the tanh form of GELU"
    BETAS = "rounds its betas to fp32"
    MASKED_ROWS = "has a result of its own for a row that is all masked"


_SUMS_BY_ATOMICS = """
    scatter_add scatter_reduce index_add index_reduce put index_put _index_put_impl _unsafe_index_put
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward upsample_bicubic2d_backward
    _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward grid_sampler_2d_backward grid_sampler_3d_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
    fractional_max_pool2d_backward fractional_max_pool3d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
"""
OPERATORS = {
    name: habit
    for habit, names in (
        (Habit.ATOMICS, _SUMS_BY_ATOMICS),
        (Habit.SCAN, "cumsum cumprod _logcumsumexp logcumsumexp"),
        (Habit.RECURRENCE, "lstm gru rnn_tanh rnn_relu"),
        (Habit.TANH_GELU, "_transformer_encoder_layer_fwd _addmm_activation"),
        (Habit.BETAS, "_fused_adam _fused_adamw"),
        (Habit.MASKED_ROWS, "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"),
    )
    for name in names.split()
}
"""By name, without the underscore of an in-place form."""


@dataclass
class Habits:
    """Which habits the runs of a block avoid, and which they have met."""

    avoided: frozenset[Habit] = frozenset()
    met: dict[Habit, str] = field(default_factory=dict)
    """Each with the first operator that has it."""

    def meets(self, habit: Habit, operator: str) -> bool:
        """Note a habit, and tell whether to avoid it."""
        self.met.setdefault(habit, operator)
        return habit in self.avoided


_habits: ContextVar[Habits | None] = ContextVar("habits", default=None)


@contextmanager
def looking_for_habits(avoided: frozenset[Habit] = frozenset()) -> Iterator[Habits]:
    """Watch every run that is made on an accelerator inside this block."""
    habits = Habits(avoided)
    token = _habits.set(habits)
    try:
        yield habits
    finally:
        _habits.reset(token)


@contextmanager
def watched_habits(model: nn.Module, lane: Lane) -> Iterator[None]:
    """Surround one run. Outside `looking_for_habits`, it does nothing."""
    with ExitStack() as stack:
        if (habits := _habits.get()) and lane.device_type != "cpu":
            stack.enter_context(_Kernels(habits))
            stack.enter_context(_capturable_steps(habits))
            if lane.half:
                stack.enter_context(_recurrences(model, habits))
            if Habit.MASKED_ROWS in habits.avoided:
                stack.enter_context(math_attention())
        yield


class _Kernels(KernelMode):
    lets_compile = True

    def __init__(self, habits: Habits) -> None:
        super().__init__()
        self._habits = habits
        let_higher_order_operators_pass(_Kernels)

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = name_of(func).rstrip("_")
        habit = OPERATORS.get(name)
        if habit is None or not _shows(habit, bind(func, args, kwargs)) or not self._habits.meets(habit, name):
            return self.call(func, args, kwargs)
        if habit in (Habit.ATOMICS, Habit.SCAN):
            return _in_fp32(func, args, kwargs)
        device = tensors_in(args)[0].device
        return _converted(func, args, kwargs, Tensor.cpu, lambda result: result.to(device))


def _shows(habit: Habit, given: Kwargs) -> bool:
    """Whether an operator has its habit when it is given these arguments."""
    first = tensors_in(list(given.values()))
    if all(tensor.is_cpu for tensor in first):
        return False
    if habit in (Habit.ATOMICS, Habit.SCAN):
        sums = given.get("accumulate", True) and given.get("reduce") not in ("amax", "amin")
        return sums and given.get("dtype") is not torch.float32 and any(map(is_half, first))
    if habit == Habit.MASKED_ROWS:
        mask = given["attn_bias"]
        return mask is not None and bool((mask <= -MASKED_IN_ANY_DTYPE).all(-1).any())
    return given.get("use_gelu", True)


def _in_fp32(func: Any, args: Args, kwargs: Kwargs) -> Any:
    dtype = kwargs.get("dtype") or next(filter(is_half, tensors_in(args))).dtype
    kwargs = kwargs | {"dtype": torch.float32} if kwargs.get("dtype") else kwargs
    return _converted(func, args, kwargs, lambda t: t.float() if is_half(t) else t, lambda result: result.to(dtype))


def _converted(
    func: Any, args: Args, kwargs: Kwargs, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
) -> Any:
    """Run an operator on converted arguments. Its results, and what it writes, are converted back."""
    converted = tree_map_only(Tensor, there, (args, kwargs))
    result = func(*converted[0], **converted[1])
    targets = tensors_in(written_by(func, args, kwargs))
    for target, values in zip(targets, tensors_in(written_by(func, *converted)), strict=True):
        target.resize_as_(values).copy_(values) if target.shape != values.shape else target.copy_(values)
    return targets[0] if targets and isinstance(result, Tensor) else tree_map_only(Tensor, back, result)


def _recurrences(model: nn.Module, habits: Habits) -> AbstractContextManager[None]:
    """A function mode turns torch's fast paths off, so it is on only inside recurrent modules."""
    mode = _Recurrences(habits)

    def enter(*_: Any) -> None:
        mode.__enter__()

    def leave(*_: Any) -> None:
        mode.__exit__(None, None, None)

    recurrent = {name: module for name, module in model.named_modules() if isinstance(module, nn.RNNBase)}
    return hooked(recurrent, lambda _: leave, lambda _: enter)


class _Recurrences(TorchFunctionMode):
    def __init__(self, habits: Habits) -> None:
        super().__init__()
        self._habits = habits

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if OPERATORS.get(name) != Habit.RECURRENCE:
            return func(*args, **kwargs)
        kind, dtype = args[0].device.type, args[0].dtype
        in_half = is_half(args[0]) or (torch.is_autocast_enabled(kind) and dtype is torch.float32)
        if not in_half or not self._habits.meets(Habit.RECURRENCE, name):
            return func(*args, **kwargs)
        wide = tree_map_only(Tensor, lambda t: t.float() if is_half(t) else t, args)
        # cuDNN would warn that the copied weights are not in one block.
        with torch.autocast(kind, enabled=False), overridden(torch.backends.cudnn, "enabled", False):
            return tuple(result.to(dtype) for result in func(*wide, **kwargs))


@contextmanager
def _capturable_steps(habits: Habits) -> Iterator[None]:
    """A capturable optimiser raises its betas to a power on the device, in fp32."""
    changed: list[dict[str, Any]] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        # In the user's own optimiser, the capturable branch is code under test.
        for group in optimizer.param_groups if type(optimizer).__module__.startswith("torch.optim.") else ():
            if group.get("capturable") and habits.meets(Habit.BETAS, f"capturable {type(optimizer).__name__}"):
                group["capturable"] = False
                changed.append(group)

    def after(*_: Any) -> None:
        while changed:
            changed.pop()["capturable"] = True

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield
