"""The arguments that several commands share."""

import argparse
import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from goldens.base.errors import GoldenError
from goldens.cli.workers.catalogue import Entry, Test
from goldens.harness.discovery.selection import is_chosen_lane, precision_named
from goldens.spec.lanes import Precision, device_name


@dataclass(frozen=True)
class Shard:
    number: int
    count: int

    def holds(self, name: str) -> bool:
        """By the name alone, so that machines agree even when they see different cases."""
        digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).digest()
        return int.from_bytes(digest[:8], "big") % self.count == self.number - 1


def add_cases(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help="a case's or class's name, where * is a wildcard; or a path or a node id",
    )


def add_lanes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", action="append", type=device, help="only this device; may be repeated")
    parser.add_argument("--dtype", action="append", type=precision, help="only this dtype, such as fp32")


def chosen_tests(options: argparse.Namespace, entries: Sequence[Entry]) -> dict[str, list[Test]]:
    """Each case's tests that --device, --dtype and --shard let through."""
    chosen = {
        entry.name: tests
        for entry in entries
        if (tests := [test for test in entry.tests if is_chosen_lane(test.lane, options.device, options.dtype)])
    }
    if not chosen:
        lanes = dict.fromkeys(f"{test.lane.device} {test.lane.precision}" for entry in entries for test in entry.tests)
        raise GoldenError(f"No lane matches --device and --dtype. The chosen cases have {', '.join(lanes)}.")
    return {name: tests for name, tests in chosen.items() if options.shard.holds(name)}


def is_whole_project(options: argparse.Namespace) -> bool:
    return not (options.cases or options.device or options.dtype or options.shard.count > 1)


def add_scale(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-j", "--jobs", type=_jobs, default=1, metavar="N", help="run N cases at a time")
    parser.add_argument(
        "--shard", type=_shard, default=Shard(1, 1), metavar="I/N", help="run part I of N, counting from 1"
    )
    parser.add_argument(
        "--timeout", type=_seconds, default=math.inf, metavar="SECONDS", help="end a case that takes longer than this"
    )


def device(text: str) -> str:
    try:
        return device_name(text)
    except GoldenError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def precision(text: str) -> Precision:
    try:
        return precision_named(text)
    except GoldenError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds. Give one above 0, such as 300.")
    return float(text)


def _jobs(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of jobs. Give 1 or more.")
    return int(text)


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shard. Give I/N with I from 1 to N, such as 1/4.")
    return Shard(int(match[1]), int(match[2]))
