"""A lane is a device and a precision."""

import os
from dataclasses import dataclass

import torch

from goldens.base.errors import CaseError, GoldenError, Unavailable

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
HALF = ("fp16", "bf16")
AUTOCAST = tuple(f"autocast_{name}" for name in HALF)
PRECISIONS = (*DTYPES, *AUTOCAST)


@dataclass(frozen=True)
class Lane:
    device: str
    precision: str

    @classmethod
    def of(cls, device: str | torch.device, dtype: torch.dtype, autocast: bool = False) -> "Lane":
        precision = precision_of(dtype)
        if autocast and precision not in HALF:
            raise CaseError(f"autocast lanes exist in torch.float16 and torch.bfloat16, not in {dtype}.")
        return cls(device_name(device), f"autocast_{precision}" if autocast else precision)

    @property
    def autocast(self) -> bool:
        return self.precision in AUTOCAST

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype that the lane computes in."""
        return DTYPES[self.precision.removeprefix("autocast_")]

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.dtype

    @property
    def half(self) -> bool:
        return self.dtype.itemsize == 2

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    def __str__(self) -> str:
        """Also the lane's key in a golden, so `cuda:0` and `cuda:1` are one lane."""
        return f"{self.device_type} {self.precision}"


def precision_of(dtype: object) -> str:
    for name, known in DTYPES.items():
        if dtype is known:
            return name
    raise CaseError(f"{dtype!r} is not a lane's dtype. Use one of {', '.join(map(str, DTYPES.values()))}.")


def device_name(device: str | torch.device) -> str:
    try:
        return str(torch.device(device))
    except (RuntimeError, TypeError):
        raise CaseError(f"{device!r} is not a device. Use a name such as 'cpu' or 'cuda'.") from None


def require_device(name: str) -> None:
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return
    module = getattr(torch, device.type, None)
    if module is None or not module.is_available() or (device.index or 0) >= module.device_count():
        raise Unavailable(f"no {name} device is available to torch {torch.__version__}")


def required() -> frozenset[str]:
    """The devices and back ends whose absence GOLDENS_REQUIRE turns from a skip into a failure."""
    names = frozenset(os.environ.get("GOLDENS_REQUIRE", "").lower().replace(",", " ").split())
    if vague := names & {"1", "true", "yes", "on", "gpu", "all"}:
        raise GoldenError(
            f"GOLDENS_REQUIRE={min(vague)} names no device or back end. Use, for example, cuda or cuda,onnx."
        )
    return names
