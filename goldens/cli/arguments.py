"""The arguments that several commands share."""

import argparse
import hashlib
import re
from dataclasses import dataclass

from goldens.base.errors import GoldenError
from goldens.numerics.summary import dtype_name
from goldens.spec.lanes import DTYPES, PRECISIONS, Lane, device_name

_TORCH_NAMES = {dtype_name(dtype): name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Shard:
    number: int
    count: int

    def holds(self, name: str) -> bool:
        """By the name alone, so that machines agree even when they see different cases."""
        digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).digest()
        return int.from_bytes(digest[:8], "big") % self.count == self.number - 1


def add_cases(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", metavar="CASE", help="a case's or class's name; * is a wildcard")


def add_lanes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", action="append", type=device, help="only this device; may be repeated")
    parser.add_argument("--dtype", action="append", type=precision, help="only this dtype, such as fp32")


def selects(options: argparse.Namespace, lane: Lane) -> bool:
    """Whether the arguments of `add_lanes` let a lane through."""
    on_device = not options.device or lane.device in options.device or lane.device_type in options.device
    return on_device and (not options.dtype or lane.precision in options.dtype)


def add_scale(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-j", "--jobs", type=_jobs, default=1, metavar="N", help="run N cases at a time")
    parser.add_argument(
        "--shard", type=_shard, default=Shard(1, 1), metavar="I/N", help="run part I of N, counting from 1"
    )


def device(text: str) -> str:
    try:
        return device_name(text)
    except GoldenError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def precision(text: str) -> str:
    name = _TORCH_NAMES.get(text.removeprefix("torch."), text)
    if name not in PRECISIONS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(PRECISIONS)}")
    return name


def _jobs(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of jobs. Give 1 or more.")
    return int(text)


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shard. Give I/N with I from 1 to N, such as 1/4.")
    return Shard(int(match[1]), int(match[2]))
