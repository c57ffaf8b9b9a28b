"""Feeds damaged goldens to the reader. Each must be refused with a GoldenError, or be safe to use.

python -m suite.fuzz.golden --seconds 60 --seed 0
"""

import argparse
import copy
import itertools
import json
import math
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from goldens.base.errors import GoldenError
from goldens.checking.as_recorded import as_recorded
from goldens.checking.models import ModelChecker
from goldens.diagnosis.value_log import ValueLog
from goldens.diagnosis.value_search import Search
from goldens.diff.difference import difference
from goldens.diff.listing import describe_golden
from goldens.diff.report import describe_difference
from goldens.half.segmented_run import SegmentedRun, segmented_run
from goldens.judge.blame import blame, judged_layers
from goldens.judge.compare import compare
from goldens.judge.golden import Golden
from goldens.loops.recorder import LoopRecorder
from goldens.loops.runner import LoopRunner
from goldens.loops.verdict import LoopChecker, judge_loop
from goldens.numerics.segment_error import SegmentError
from goldens.recording.device_calibration import calibrated
from goldens.recording.models import ModelRecorder
from goldens.recording.new_golden import measure
from goldens.report.segments import segments_table
from goldens.report.text import findings_table
from goldens.run.hooks.trace import Tracer
from goldens.run.runner import Runner
from goldens.run.user_code import user_code
from goldens.spec.case import Case
from goldens.spec.lanes import BF16, Column, Lane
from goldens.spec.rules import Rules
from goldens.store import seal
from goldens.store.reader import decode
from goldens.store.writer import encode
from goldens.tolerance.segments import ANY_ERROR, RecordedSegments
from goldens.upgrades.renames import likely_renames

FORMAT_1 = Path(__file__).parents[2] / "suite/unit/store/frozen/keep.h5"
ODD_VALUES: list[Any] = [
    *(None, True, False, [], {}, [[]], [0], [0, 2**55], [1] * 40, {"": None}),
    *(0, 1, -1, 16, 256, 512, 2**31, 2**63 - 1, 2**64, 10**400),
    *(0.0, -0.0, 0.5, 1.0, 5e-324, 1e308, math.inf, -math.inf, math.nan),
    *("", " ", "*", "\0", "\ud800", "f4", "f8", "i8", "u1", "O", "float64", "complex64", "int64", "bool"),
    *("fp32", "fp64", "cpu fp16", "cuda fp64", " fp32", "output", "grad x", "weight", "trace", "*a" * 40),
    *("first", "first.weight", "first.weight.x", "*.*", ".", "norm.", "training", "first#0 output", "first output"),
    *("step", "step 0", "step 0 update", "step 7 yield loss", "step 0 skipped", "step 0 setting lr", "step -1 grad"),
]
EXTREME_FLOATS = [
    bytes.fromhex(bits)[::-1] for bits in ("00" * 8, "00" * 7 + "01", "7ff0" + "00" * 6, "7fef" + "ff" * 6)
]


class Specimen(nn.Module):
    """Gives its golden every kind of entry."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(20, 20), nn.Linear(20, 20), nn.BatchNorm1d(20)
        self.second.weight = self.first.weight
        self.unused, self.table = nn.Parameter(torch.ones(1)), nn.Embedding(3, 2, padding_idx=1)

    def forward(self, x: Tensor) -> dict[str, Any]:
        y = self.second(self.norm(self.first(x)))
        masked = y.masked_fill(x > 1, -math.inf)
        spectrum = torch.fft.rfft(y[0].float())
        return {"y": masked, "sum": y.sum(), "empty": y[:0], "best": y.argmax(1), "none": None, "fft": spectrum}


def train(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(torch.randint(5, (4,))).square().mean()
        loss.backward()
        optimizer.step()
        yield {"loss": loss}


def raw(data: bytes, rng: random.Random) -> bytes:
    """Damage as a disk, a download or an editor does it."""
    at, size = rng.randrange(len(data) if rng.random() < 0.7 else seal.SIZE), rng.choice([1, 1, 2, 8, 100])
    head, tail = data[:at], data[at:]
    return head + rng.choice([rng.randbytes(size) + tail[size:], rng.randbytes(size) + tail, tail[size:], b""])


def resealed(data: bytes, rng: random.Random) -> bytes:
    """Damage under a valid checksum, as a faulty writer would leave."""
    offset, length, version = seal.unseal(data)
    body = bytearray(data)
    for _ in range(rng.choice([1, 1, 3, 100])):
        if rng.random() < 0.2:
            body[offset + rng.randrange(length)] = rng.choice(b'0123456789-e.,:[]{}"\\ \xff')
        else:
            at = rng.randrange(seal.SIZE, offset - 8) // 8 * 8
            body[at : at + 8] = rng.choice([*EXTREME_FLOATS, rng.randbytes(8)])
    if rng.random() < 0.05:
        offset, length = (rng.choice([n, n + 1, 0, len(data), 2**64 - 1]) for n in (offset, length))
    return seal.seal(bytes(body), offset, length, version)


def _slots(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _slots(node[key])


def restructured(data: bytes, rng: random.Random) -> bytes:
    """An index that is still JSON, with values replaced, renamed, dropped or repeated."""
    offset, length, version = seal.unseal(data)
    index = json.loads(data[offset : offset + length])
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        field = rng.choice([*index, *["tensors"] * (len(index) // 2)])
        slots = [(index, field), *_slots(index[field])] if field in index else list(_slots(index))
        parent, key = rng.choice(slots)
        values = [*ODD_VALUES, *(node[name] for node, name in rng.choices(slots, k=len(ODD_VALUES)))]
        alike = [value for value in values if type(value) is type(parent[key])]
        value, action = copy.deepcopy(rng.choice(alike if alike and rng.random() < 0.8 else values)), rng.random()
        if action < 0.7:
            parent[key] = value
        elif action < 0.85:
            del parent[key]
        elif isinstance(parent, dict):
            parent[rng.choice([name for name in ODD_VALUES if isinstance(name, str)])] = parent.pop(key)
        else:
            parent.insert(key, value)
    text = json.dumps(index).encode("ascii")
    return seal.seal(data + text, len(data), len(text), version)


Consumer = Callable[[Golden], None]
"""Does all that the library does with a golden that it has read, short of running the model again."""


def review(original: Golden, golden: Golden) -> None:
    describe_golden(golden)
    describe_difference(difference(original, golden))
    describe_difference(difference(golden, original))


def model_consumer(case: Case, original: Golden) -> Consumer:
    lanes = [Lane("cpu", precision) for precision in original.precisions]
    runner = Runner.of(case, original)
    tracers, log = {lane: Tracer() for lane in lanes}, ValueLog()
    runs = {lane: runner(lane, tracers[lane]) for lane in lanes}
    runner(lanes[0], log)
    segmented = segmented_run(runner, original, lanes[-1])
    assert isinstance(segmented, SegmentedRun) and not segmented.measure()
    renamed = replace(case, renamed={"norm": "other"})
    port = Case("Port", case.model, case.inputs, train=True, same_as=case)

    def use(golden: Golden) -> None:
        for lane, run in runs.items():
            with suppress(GoldenError):
                ModelChecker(case, golden).precheck(lane)
                comparison = compare(golden, lane, run)
                findings_table(comparison.findings or compare(original, lane, run).findings, 3)
                golden.blind_tensors(golden.column_for(lane))
                layers = judged_layers(golden, golden.tolerances_for(lane), tracers[lane].events, shapes=False)
                blame(layers, comparison.findings)
                likely_renames(golden, run.tensors, run.ties)
        segments_table(segmented.failures(golden.segments_for(lanes[-1]) or RecordedSegments()), 3)
        Search(log.values, golden.fingerprints, other_model=False).in_forward(list(log.results.values()))
        with suppress(GoldenError):
            review(golden, as_recorded(renamed, golden)[1])
        with suppress(GoldenError):
            held, _ = as_recorded(port, golden)
            with torch.device("meta"), user_code(held, "reference()"):  # A damaged shape may be of any size.
                (held.reference or held.model)()
        review(original, golden)

    return use


def loop_consumer(case: Case, original: Golden) -> Consumer:
    lanes = [Lane("cpu", precision) for precision in original.precisions]
    runs = {lane: LoopRecorder(case).runner(original)(lane) for lane in lanes}

    class Replay(LoopRunner):
        def __call__(self, lane, *probes, jitter=None):
            return runs[lane]

    def use(golden: Golden) -> None:
        for lane in lanes:
            with suppress(GoldenError), mock.patch("goldens.loops.verdict.fault_in_model", return_value=None):
                if LoopChecker(case, golden).precheck(lane) is None:
                    str(judge_loop(Replay.of(case, golden), golden, lane))
        review(original, golden)

    return use


def specimens() -> list[tuple[bytes, Consumer]]:
    """A model's golden and a loop's, which between them use every field of the format, and one of format 1."""
    dtypes = (torch.float64, torch.float32, torch.bfloat16)
    case = Case("Specimen", Specimen, lambda: torch.randn(4, 20), True, dtypes=dtypes, budget=0, widen={"grad *": 2})
    case = case.under(Rules(seed_names={"first": "old"}))
    errors = {"first output": SegmentError(2.0, 0.5, 9.0), "grad norm.bias": ANY_ERROR}
    golden = replace(
        calibrated(ModelRecorder(case), measure(ModelRecorder(case)), "cpu"),
        timings={"some CPU": {"cpu fp32 forward": [1.0, 0.9, 1.1]}},
        notes=["a note"],
        renames=[{"old": "first"}],
        segments={
            Column(BF16): RecordedSegments(errors, errors, {"the output of first": 2.5}),
            Column(BF16, "cuda"): RecordedSegments(unavailable="a reason"),
        },
    )
    assert golden.blueprint and golden.blueprint.padding and len(golden.fingerprints)
    loop = Case("Loop", lambda: nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4)), loop=train, dtypes=dtypes)
    of_loop, old = measure(LoopRecorder(loop)), FORMAT_1.read_bytes()
    return [
        (encode(golden), model_consumer(case, golden)),
        (encode(of_loop), loop_consumer(loop, of_loop)),
        (old, partial(review, decode(old))),
    ]


def fuzz(seed: int, rounds: Iterator[int]) -> tuple[Counter[str], dict[str, int]]:
    """How each kind of mutation fared, and each distinct fault with the first round that showed it."""
    files = specimens()
    tally: Counter[str] = Counter()
    faults: dict[str, int] = {}
    for number in rounds:
        rng = random.Random(f"{seed} {number}")
        ((data, use),) = rng.choices(files, weights=[4, 3, 1])
        mutate = rng.choice([raw, resealed, restructured, restructured, restructured])
        if (mutant := mutate(data, rng)) == data:
            continue
        try:
            use(decode(mutant))
            tally[f"{mutate.__name__} accepted"] += 1
            if mutate is raw:
                faults.setdefault("a file with a wrong checksum was accepted", number)
        except GoldenError:
            tally[f"{mutate.__name__} refused"] += 1
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            faults.setdefault(f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {frame.line}", number)
    return tally, faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=60, help="how long to go on (default: 60)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first-round", type=int, default=0, help="start here, to repeat a reported round")
    options = parser.parse_args()
    start = time.monotonic()
    rounds = itertools.takewhile(
        lambda _: time.monotonic() - start < options.seconds, itertools.count(options.first_round)
    )
    tally, faults = fuzz(options.seed, rounds)
    print(", ".join(f"{count:,} {what}" for what, count in sorted(tally.items())))
    for fault, number in faults.items():
        print(f"FAULT in round {number} of seed {options.seed}: {fault}")
    return 1 if faults or not tally else 0


if __name__ == "__main__":
    sys.exit(main())
