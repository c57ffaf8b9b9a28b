"""GOLDENS_REQUIRE: the devices, back ends and parallel runs whose tests must not skip."""

import os
import pickle
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from goldens.base.errors import GoldenError, Unavailable
from goldens.base.wording import counted
from goldens.harness.cases.classes import declared_ways
from goldens.harness.discovery.project import discover
from goldens.harness.process import Channel, Process
from goldens.judge.checked import FAILED, PASSED, Checked
from goldens.spec.case import suggestion
from goldens.spec.lanes import require_device
from goldens.store.paths import project_root

BUILT_IN_WAYS = frozenset({"compiled", "torch_export", "onnx", "c", "webgpu", "ddp", "fsdp2", "tensor_parallel"})
NOTHING_COMPARED = "nothing was compared"


def required_words(ways: Iterable[str] = (), search: bool = True) -> frozenset[str]:
    """The words of GOLDENS_REQUIRE. Raises GoldenError for one that names nothing.

    A back end of your own is known by `ways`, or by a class that lists it. If `search` is set, that class may be in a
    test file that this run did not import.
    """
    words = frozenset(os.environ.get("GOLDENS_REQUIRE", "").lower().replace(",", " ").split())
    known = {word for way in (*BUILT_IN_WAYS, *declared_ways(), *ways) for word in way_words(way)} if words else set()
    unknown = {word for word in words - known if not _is_device(word) and not way_words(word) & BUILT_IN_WAYS}
    if unknown and search:
        unknown -= {word for way in _ways_in_project(project_root(Path.cwd())) for word in way_words(way)}
    if unknown:
        hint = suggestion(min(unknown), ["cuda", "mps", "xpu", *known]) or " Use, for example, cuda or cuda,onnx."
        raise GoldenError(
            f"GOLDENS_REQUIRE names {min(unknown)!r}, which is no device, back end or parallel run.{hint}"
        )
    return words


def device_words(device: str) -> set[str]:
    """The words that require a device: "cuda" and "cuda:0" both require the lanes of "cuda"."""
    kind, _, index = device.partition(":")
    return {kind, f"{kind}:{index or 0}"}


def way_words(via: str) -> set[str]:
    """The words that require a back end or a parallel run: "ddp" also requires "ddp_4", which has four ranks."""
    return {via.lower(), re.sub(r"_\d+$", "", via.lower())} - {""}


def was_compared(checked: Checked) -> bool:
    """Whether a check ran the model against its golden or its stored time."""
    is_timing = checked.status in (PASSED, FAILED) and checked.label.endswith(" time")
    return checked.result is not None or is_timing


@dataclass(frozen=True)
class Attempt:
    """What the end of a run needs to know about one check."""

    device: str
    via: str
    compared: bool = False
    failed: bool = False

    @classmethod
    def of(cls, device: str, via: str, checked: Checked | None) -> "Attempt":
        """`checked` is None for a test that was skipped before it reached its check."""
        if checked is None:
            return cls(device, via)
        return cls(device, via, was_compared(checked), checked.is_fault)


@dataclass(frozen=True)
class Requirements:
    """GOLDENS_REQUIRE and what this machine lacks of it, as plain data that can leave the tests' process."""

    words: list[str]
    devices: dict[str, str]
    """For each word that is a device, why it is absent, or nothing if it is there."""

    @classmethod
    def read(cls, search: bool = True) -> "Requirements":
        words = sorted(required_words(search=search))
        return cls(words, {word: _absence(word) for word in words if _is_device(word)})

    def unmet(self, attempts: Iterable[Attempt], whole_project: bool = False, unseen: Sequence[str] = ()) -> list[str]:
        """One sentence for each word that a run neither compared nor failed for, whatever skipped its tests.

        `unseen` names the modules and classes that skipped as a whole, so that nobody knows what tests they hold.
        """
        named = [(device_words(attempt.device) | way_words(attempt.via), attempt) for attempt in attempts]
        sentences = []
        for word in self.words:
            own = [attempt for words, attempt in named if word in words]
            if any(attempt.compared or attempt.failed for attempt in own):
                continue
            if absence := self.devices.get(word):
                sentences.append(f"GOLDENS_REQUIRE names {word}, but {absence}")
            elif own:
                sentences.append(f"GOLDENS_REQUIRE names {word}, but its {counted(len(own), 'test')} compared nothing")
            elif unseen:
                sentences.append(
                    f"GOLDENS_REQUIRE names {word}, but nothing was compared on it, and {unseen[0]} skipped"
                )
            elif whole_project and word in self.devices:
                sentences.append(f"GOLDENS_REQUIRE names {word}, but nothing was compared on it")
        return sentences


def _is_device(word: str) -> bool:
    try:
        torch.device(word)
    except RuntimeError:
        return False
    return True


def _absence(device: str) -> str:
    try:
        require_device(device)
    except Unavailable as error:
        return str(error)
    return ""


@cache
def _ways_in_project(root: Path) -> set[str]:
    """Import the project's test files in another process, where they cannot disturb the tests that are running."""
    process = Process(_send_ways)
    try:
        process.send(root)
        _, answer = process.inbox.get()
        return pickle.loads(answer) if answer else set()
    finally:
        process.close()


def _send_ways(channel: Channel) -> None:
    discover(channel.receive())
    channel.send(declared_ways())
