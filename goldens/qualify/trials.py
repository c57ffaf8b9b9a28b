"""A self-test of a device: do goldens that were recorded on the CPU pass there, and do planted faults fail?"""

import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from goldens.audit import faults
from goldens.base.enums import TextEnum
from goldens.base.errors import ImpossibleLane, ModelError, Unavailable
from goldens.base.wording import module_label
from goldens.half.segmented_run import SegmentedRun, segmented_run
from goldens.qualify.habit_models import HABIT_SPECIMENS
from goldens.qualify.kernel_models import BATCH, HEADS, KERNEL_SPECIMENS, LENGTH, WIDTH, Specimen, attend
from goldens.run.device_errors import BrokenDevice
from goldens.run.runner import Runner
from goldens.run.state.environment import overridden
from goldens.spec.case import Case
from goldens.spec.lanes import FP32, FP64, Lane, Precision, require_device
from goldens.store.files import load
from goldens.verbs.check import check
from goldens.verbs.record import record

SPECIMENS = {specimen.case.name: specimen for specimen in (*KERNEL_SPECIMENS, *HABIT_SPECIMENS)}
FAULT_SIZES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
"""The relative size of a planted fault, by the lane's dtype. The CPU catches each with room to spare."""
_WITHOUT_SEGMENTS = 3
"""A half lane that is judged end to end only is given a fault this many times as large."""

_ATTENTION_KERNELS = {
    "math attention": SDPBackend.MATH,
    "flash attention": SDPBackend.FLASH_ATTENTION,
    "efficient attention": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN attention": SDPBackend.CUDNN_ATTENTION,
}


class Ending(TextEnum):
    """How a trial ended."""

    PASSED = "passed"
    ALARM = "alarm"
    """The correct model failed."""
    CAUGHT = "caught"
    MISS = "miss"
    """A planted fault passed, or was blamed on another module."""
    ERROR = "error"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Trial:
    """One check of one model."""

    model: str
    lane: Lane
    condition: str
    """The kernels that it ran with, or the fault that was planted."""
    ending: Ending
    message: str = ""
    shares: dict[str, float] = field(default_factory=dict)
    """Each tensor's error over its tolerance. Above 1, the tensor fails."""


@dataclass(frozen=True)
class _Condition:
    name: str
    change: Callable[[nn.Module], object] = lambda model: None
    """Applied to the model when it has been built."""
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    missing: str = ""
    """Why this device cannot be tried in this way."""
    faulty: bool = False


def qualify(specimen: Specimen, device: str, precisions: Collection[Precision]) -> Iterator[Trial]:
    """Record one model on the CPU, and yield its trials on `device`. Raises Unavailable if there is no such device."""
    require_device(device)
    lanes = [Lane(device, precision) for precision in precisions if _has_lane(specimen, precision)]
    if not lanes:
        return
    dtypes = None if len(precisions) == len(Precision) else {FP64.dtype, *(lane.dtype for lane in lanes)}
    case = replace(specimen.case, dtypes=dtypes, autocast=any(lane.autocast for lane in lanes))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "golden.h5")
        record(case, path)
        for lane in lanes:
            for condition in (*_kernels(specimen, lane), *_faults(specimen, lane)):
                yield _trial(case, path, lane, condition, specimen)


def _has_lane(specimen: Specimen, precision: Precision) -> bool:
    """A loop's half lanes are under autocast already. fp64 is never compiled, and each compilation takes seconds."""
    if specimen.compiled:
        return precision != FP64 and not precision.autocast
    return not (specimen.case.loop and precision.autocast)


def _trial(case: Case, path: Path, lane: Lane, condition: _Condition, specimen: Specimen) -> Trial:
    def build() -> Any:
        model: Any = case.model()
        condition.change(model)
        return model

    ended = partial(Trial, case.name, lane, condition.name)
    if condition.missing:
        return ended(Ending.SKIPPED, condition.missing)
    tried = replace(case, model=build)
    try:
        with condition.context():
            result = check(tried, path, lane.device, lane.dtype, autocast=lane.autocast, compiled=specimen.compiled)
            shares = {str(finding.key): finding.excess for finding in result.findings}
            if result.segmented and not condition.faulty and not result.notes:  # A note may tell of a second look.
                shares |= _worst_segment(tried, path, lane)
    except (ImpossibleLane, Unavailable) as error:
        return ended(Ending.SKIPPED, str(error))
    except (ModelError, BrokenDevice) as error:
        return ended(Ending.ERROR, str(error))
    if not condition.faulty:
        if result.ok:
            return ended(Ending.PASSED, "; ".join(result.notes), shares)
        return ended(Ending.ALARM, str(result), shares)
    site = specimen.site
    if result.ok:
        return ended(Ending.MISS, f"the fault in {site} passed", shares)
    if result.culprit != site:
        blamed = "no module" if result.culprit is None else module_label(result.culprit)
        return ended(Ending.MISS, f"the fault in {site} was blamed on {blamed}", shares)
    return ended(Ending.CAUGHT, "", shares)


def _worst_segment(case: Case, path: Path, lane: Lane) -> dict[str, float]:
    """The largest share of its tolerance that a segment uses. A result has the failed segments only."""
    golden = load(path)
    run = segmented_run(Runner.of(case, golden), golden, lane)
    if not isinstance(run, SegmentedRun) or run.measure():
        return {}
    return {"worst step": run.worst_excess()}


def _kernels(specimen: Specimen, lane: Lane) -> Iterator[_Condition]:
    """The ways of running the correct model, all of which must pass."""
    yield _Condition("default kernels")
    if lane.precision == FP32 and not specimen.compiled:
        yield _Condition("model() turns TF32 on", lambda model: torch.set_float32_matmul_precision("high"))
    if specimen.masked is not None:
        for name, backend in _ATTENTION_KERNELS.items():
            usable = backend is SDPBackend.MATH or _has_fused_attention(backend, lane, specimen.masked)
            missing = "" if usable else "torch has no such kernel for this device, dtype and mask"
            yield _Condition(name, context=partial(sdpa_kernel, backend), missing=missing)
    if specimen.images:
        yield _Condition("channels last", _to_channels_last)
    if specimen.library:
        on_cpu = lane.device_type == "cpu"
        name, library = ("oneDNN", torch.backends.mkldnn) if on_cpu else ("cuDNN", torch.backends.cudnn)
        missing = "" if library.is_available() else f"this torch has no {name}"
        without = _Condition(f"{name} off", context=partial(overridden, library, "enabled", False), missing=missing)
        yield without
        if specimen.images:
            yield replace(without, name=f"channels last, {name} off", change=_to_channels_last)


def _to_channels_last(model: Any) -> None:
    model.to(memory_format=torch.channels_last)
    model.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last))


def _has_fused_attention(backend: SDPBackend, lane: Lane, masked: bool) -> bool:
    """Asks by running it, since torch may raise or may quietly compute attention from plain operations."""
    heads = torch.zeros(BATCH, HEADS, LENGTH, WIDTH // HEADS, dtype=lane.dtype, device=lane.device, requires_grad=True)
    with warnings.catch_warnings(), torch.enable_grad(), sdpa_kernel(backend):
        warnings.simplefilter("ignore")  # torch warns of each kernel that it passes over.
        try:
            node = attend(heads, heads, heads, masked).grad_fn
        except RuntimeError:
            return False
    return node is not None and "ScaledDotProduct" in node.name()


def _faults(specimen: Specimen, lane: Lane) -> Iterator[_Condition]:
    """The faults that must fail, and be blamed on the module that they are planted in."""
    # A fault that fp64 shares is fp32's to find. What only a half lane can find is one in half precision alone.
    spares_fp64 = lane.half and not (specimen.case.loop or specimen.decodes or specimen.compiled)

    def planted(name: str, fault: faults.Planted) -> _Condition:
        def hook(module: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
            return output if spares_fp64 and output.dtype is torch.float64 else fault(output)

        def plant(model: nn.Module) -> None:
            model.get_submodule(specimen.site).register_forward_hook(hook)

        return _Condition(name, plant, faulty=True)

    # Away from the device that recorded it, a golden lets fp64 err as much as fp32 does.
    size = FAULT_SIZES[FP32.dtype if lane.precision == FP64 and lane.device_type != "cpu" else lane.dtype]
    size *= _WITHOUT_SEGMENTS if lane.half and not spares_fp64 else 1
    yield planted(f"output wrong by {size:g}", partial(faults.scaled, size))
    if specimen.compiled or specimen.decodes:
        return
    yield planted(f"gradient wrong by {size:g}", partial(faults.scaled_gradient, size))
    if lane.precision == FP32 and not specimen.case.loop:  # fp16 has the ten bits that TF32 keeps.
        yield planted("rounded as TF32 is", lambda output: output.half().to(output.dtype))
