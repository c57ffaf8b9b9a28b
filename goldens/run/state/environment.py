"""The process-wide state that a run sets, and puts back afterwards."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from goldens.base.devices import accelerator_of
from goldens.base.torch_private import unfrozen_flags
from goldens.numerics import stream

_TRITON_FP32 = "TRITON_F32_DEFAULT"
"""Triton's `tl.dot` ignores torch's flags, and multiplies fp32 in TF32 unless this says otherwise."""
_REDUCED_PRECISION = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


def reseed(seed: int, purpose: str, device: str) -> None:
    """Model, inputs and run are seeded apart, so that one more draw in one of them moves nothing in the others."""
    key = stream.key_of("seed", seed, purpose) >> 32
    torch.default_generator.manual_seed(key)
    accelerator = accelerator_of(device)
    if seed_it := getattr(accelerator, "manual_seed_all", getattr(accelerator, "manual_seed", None)):
        seed_it(key)
    random.seed(key)
    np.random.seed(key)


@contextmanager
def isolated(device: str) -> Iterator[None]:
    """Give a run on `device` torch's default state and exact arithmetic, and put the caller's state back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if accelerator := accelerator_of(device):
            if hasattr(accelerator, "device"):  # MPS has only one.
                stack.enter_context(accelerator.device(device))
            for index in range(accelerator.device_count()):  # Each card is seeded.
                stack.callback(accelerator.set_rng_state, accelerator.get_rng_state(index), index)
        elif torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in {"cpu", "cuda", torch.device(device).type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        _follow_lane_device(stack, device)
        stack.enter_context(exact_arithmetic())
        yield


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Turn off TF32, reduced-precision reductions and cuDNN's benchmarking, which picks kernels by their timing."""
    matmul, undo = torch.backends.cuda.matmul, ExitStack()
    flags = [(matmul, flag) for flag in _REDUCED_PRECISION if hasattr(matmul, flag)]
    try:
        with unfrozen_flags():
            _turn_off_tf32(undo)
            undo.callback(_set_variable, _TRITON_FP32, os.environ.get(_TRITON_FP32))
            _set_variable(_TRITON_FP32, "ieee")
            for owner, flag in [*flags, (torch.backends.cudnn, "benchmark")]:
                undo.callback(setattr, owner, flag, getattr(owner, flag))
                setattr(owner, flag, False)
        yield
    finally:
        with unfrozen_flags():
            undo.close()


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def math_attention() -> AbstractContextManager[Any]:
    """Attention from plain operations. It is the only kind that a GPU has in fp64."""
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def plain_dropout_kernels(model: nn.Module) -> Iterator[None]:
    """Fused attention and cuDNN's RNNs draw inside the kernel, out of the portable stream's reach."""
    with math_attention(), _without_cudnn_for(model, lambda rnn: rnn.training and rnn.dropout > 0):
        yield


def differentiable_rnns(model: nn.Module) -> AbstractContextManager[None]:
    """cuDNN's RNNs have no backward pass in eval mode."""
    return _without_cudnn_for(model, lambda rnn: not rnn.training)


def _without_cudnn_for(model: nn.Module, needs_it: Callable[[nn.RNNBase], bool]) -> AbstractContextManager[None]:
    is_needed = any(isinstance(module, nn.RNNBase) and needs_it(module) for module in model.modules())
    return overridden(torch.backends.cudnn, "enabled", False) if is_needed else nullcontext()


@contextmanager
def overridden(owner: Any, flag: str, value: Any) -> Iterator[None]:
    """Set one of torch.backends' flags for a block, even where a test suite has frozen them."""
    before = getattr(owner, flag)
    _set_flag(owner, flag, value)
    try:
        yield
    finally:
        _set_flag(owner, flag, before)


def _set_flag(owner: Any, flag: str, value: Any) -> None:
    with unfrozen_flags():
        setattr(owner, flag, value)


def _follow_lane_device(stack: ExitStack, device: str) -> None:
    """A suite that sets a default device has models that rely on it, so it becomes the lane's device."""
    default = torch.get_default_device()
    stack.callback(_restore_default_device, default)
    if default.type != "cpu":
        torch.set_default_device(device)


def _restore_default_device(default: torch.device) -> None:
    if torch.get_default_device() != default:
        torch.set_default_device(None if default.type == "cpu" else default)


def _turn_off_tf32(stack: ExitStack) -> None:
    """torch 2.9 added a second API, and reading the first raises while the two disagree. So set both."""
    backends: Any = torch.backends
    paths = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
    pairs = [path.split(".") for path in paths] if hasattr(backends, "fp32_precision") else []
    operations = [getattr(getattr(backends, library), operation) for library, operation in pairs]
    # An operation inherits from its library and from the global setting, so these are put back first.
    for owner in [*operations, backends.cudnn, backends] if operations else []:
        stack.callback(_restore_precision, owner, owner.fp32_precision)
    stack.callback(torch.set_float32_matmul_precision, _read(torch.get_float32_matmul_precision, "highest"))
    stack.callback(setattr, backends.cudnn, "allow_tf32", _read(lambda: backends.cudnn.allow_tf32, True))
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    for operation in operations:
        operation.fp32_precision = "ieee"


def _read(getter: Callable[[], Any], default: Any) -> Any:
    try:
        return getter()
    except RuntimeError:  # Only the newer API was used, so the older one still holds its default.
        return default


def _restore_precision(owner: Any, precision: str) -> None:
    # A value that was inherited must stay inherited, or a later global setting would not reach it.
    owner.fp32_precision = "none"
    if owner.fp32_precision != precision:
        owner.fp32_precision = precision
