"""Lanes: the devices and precisions that a model is checked in."""

from dataclasses import dataclass

import torch

from goldens.base.enums import TextEnum
from goldens.base.errors import CaseError, Unavailable


class Precision(TextEnum):
    """The arithmetic of a run."""

    FP64 = "fp64"
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    AUTOCAST_FP16 = "autocast_fp16"
    """fp32 weights under `torch.autocast`."""
    AUTOCAST_BF16 = "autocast_bf16"

    @property
    def autocast(self) -> bool:
        return self not in DTYPES

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype that is computed in."""
        return DTYPES[Precision(self.removeprefix("autocast_"))]

    @property
    def half(self) -> bool:
        return self.dtype.itemsize == 2


FP64, FP32, FP16, BF16 = Precision.FP64, Precision.FP32, Precision.FP16, Precision.BF16
DTYPES = {FP64: torch.float64, FP32: torch.float32, FP16: torch.float16, BF16: torch.bfloat16}
HALF = (FP16, BF16)
PRECISIONS = tuple(Precision)


class Column(str):
    """Names one set of a golden's tolerances: a precision's ("fp16"), or a calibrated device's ("cuda fp16")."""

    precision: Precision
    device_type: str | None

    def __new__(cls, precision: Precision, device_type: str | None = None) -> "Column":
        column = super().__new__(cls, f"{device_type} {precision}" if device_type else precision.value)
        column.precision, column.device_type = precision, device_type
        return column

    def __reduce__(self) -> tuple[type, tuple[Precision, str | None]]:
        return Column, (self.precision, self.device_type)

    @classmethod
    def parse(cls, text: str) -> "Column":
        """Read a column from its text. Raises ValueError if it does not end with a precision."""
        device_type, _, precision = text.rpartition(" ")
        return cls(Precision(precision), device_type or None)

    @property
    def general(self) -> "Column":
        """The column of this precision that serves every device without one of its own."""
        return Column(self.precision)


@dataclass(frozen=True)
class Lane:
    """A device and a precision."""

    device: str
    precision: Precision

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", Precision(self.precision))

    @classmethod
    def of(cls, device: str | torch.device, dtype: torch.dtype, autocast: bool = False) -> "Lane":
        precision = precision_of(dtype)
        if autocast and not precision.half:
            raise CaseError(f"autocast lanes exist in torch.float16 and torch.bfloat16, not in {dtype}.")
        return cls(device_name(device), Precision(f"autocast_{precision}") if autocast else precision)

    @property
    def autocast(self) -> bool:
        return self.precision.autocast

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype that the lane computes in."""
        return self.precision.dtype

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.dtype

    @property
    def half(self) -> bool:
        return self.precision.half

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def column(self) -> Column:
        """Where a golden keeps this lane's own tolerances. `cuda:0` and `cuda:1` share them."""
        return Column(self.precision, self.device_type)

    def __str__(self) -> str:
        return f"{self.device_type} {self.precision}"


def precision_of(dtype: object) -> Precision:
    for precision, known in DTYPES.items():
        if dtype is known:
            return precision
    raise CaseError(f"{dtype!r} is not a lane's dtype. Use one of {', '.join(map(str, DTYPES.values()))}.")


def device_name(device: str | torch.device) -> str:
    try:
        return str(torch.device(device))
    except (RuntimeError, TypeError):
        raise CaseError(f"{device!r} is not a device. Use a name such as 'cpu' or 'cuda'.") from None


def has_device(name: str) -> bool:
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return True
    module = getattr(torch, device.type, None)
    return module is not None and module.is_available() and (device.index or 0) < module.device_count()


def require_device(name: str) -> None:
    if not has_device(name):
        raise Unavailable(f"no {name} device is available to torch {torch.__version__}")
