"""Record public architectures, try harmless changes, plant faults, and print a Markdown table.

    python -m benchmarks.accuracy.survey [--other-python PATH]... [NAME...]

Needs transformers, in each other Python too. Exits 1 unless every model records, no harmless change raises an
alarm, every fault that all lanes share is caught, 95% of those in half precision alone are, and 95% of the faults
that are caught are blamed on the right module.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from tqdm import tqdm

import goldens
from benchmarks.accuracy.survey_faults import EVERY_LANE, HALF_ONLY, live_modules, with_fault
from benchmarks.accuracy.survey_models import ARCHITECTURES
from benchmarks.accuracy.survey_rewrites import REWRITES, Rewrite
from goldens.spec.lanes import DTYPES, Column
from goldens.store.files import load


@dataclass
class Faults:
    planted: int = 0
    missed: list[str] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)


@dataclass
class Row:
    error: str = ""
    harmless: int = 0
    alarms: list[str] = field(default_factory=list)
    every_lane: Faults = field(default_factory=Faults)
    half_only: Faults = field(default_factory=Faults)
    blind: dict[str, str] = field(default_factory=dict)


def case_of(name: str, seed: int) -> goldens.Case:
    return goldens.Case(name, ARCHITECTURES[name].builder(), ARCHITECTURES[name].inputs, seed=seed)


def lane_alarms(case: goldens.Case, path: Path, device: str = "cpu") -> list[str]:
    """One entry per recorded lane: empty for a pass."""
    try:
        results = [goldens.check(case, path, device, DTYPES[lane]) for lane in load(path).precisions]
    except goldens.GoldenError as error:
        return [str(error)]
    return ["" if result.ok else str(result) for result in results]


def tally(row: Row, change: str, alarms: list[str]) -> None:
    row.harmless += len(alarms)
    for alarm in filter(None, alarms):
        tqdm.write(f"false alarm ({change}): {alarm}", file=sys.stderr)
        row.alarms.append(f"{change}, {alarm.partition('[cpu ')[2].partition(']')[0]}")


@contextmanager
def other_thread_count() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def rewritten(build: Callable[[], Any], rewrite: Rewrite) -> nn.Module:
    model = build()
    rewrite(model)
    return model


def try_harmless(case: goldens.Case, path: Path, row: Row) -> None:
    default: Any = case.model()
    if default.config._attn_implementation == "sdpa":
        tally(row, "eager attention", lane_alarms(replace(case, model=ARCHITECTURES[case.name].builder("eager")), path))
    with other_thread_count():
        tally(row, "threads", lane_alarms(case, path))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        tally(row, "oneDNN off", lane_alarms(case, path))
    for change, rewrite in REWRITES.items():
        sample: Any = case.model()
        if rewrite(sample):
            tally(row, change, lane_alarms(replace(case, model=partial(rewritten, case.model, rewrite)), path))


def try_faults(case: goldens.Case, path: Path, row: Row) -> None:
    chosen = random.Random(f"{case.seed} {case.name}")
    modules = live_modules(case)
    pairs = [
        *zip(EVERY_LANE, chosen.sample(modules, 2), strict=True),
        *((f, chosen.choice(modules)) for f in HALF_ONLY),
    ]
    for fault, module in pairs:
        faulty, faults = (
            replace(case, model=with_fault(case.model, module, fault)),
            row.half_only if fault.only_in else row.every_lane,
        )
        dtypes = [fault.only_in] if fault.only_in else [precision.dtype for precision in load(path).precisions]
        results = (goldens.check(faulty, path, dtype=dtype) for dtype in dtypes)
        result = next((result for result in results if not result.ok), None)
        faults.planted += 1
        if result is None:
            faults.missed.append(f"missed {fault} in `{module}`")
        elif result.culprit != module:
            faults.misplaced.append(f"blamed `{result.culprit}` for {fault} in `{module}`")


def survey_here(case: goldens.Case, path: Path) -> Row:
    row = Row()
    try:
        tqdm.write(str(goldens.record(case, path)), file=sys.stderr)
    except goldens.GoldenError as error:
        tqdm.write(str(error), file=sys.stderr)
        return Row(error=str(error))
    golden = load(path)
    for precision in golden.precisions:
        blind, judged = golden.blind_tensors(Column(precision))
        row.blind[precision] = f"{len(blind) / judged:.0%}"
    try_harmless(case, path, row)
    try_faults(case, path, row)
    tqdm.write(f"  {row}", file=sys.stderr)
    return row


def survey_elsewhere(python: str, variables: dict[str, str], folder: Path, seed: int, rows: dict[str, Row]) -> None:
    names = [name for name, row in rows.items() if not row.error]
    environment = os.environ | variables | {"PYTHONPATH": str(Path(goldens.__file__).parents[1])}
    command = [
        python,
        "-m",
        "benchmarks.accuracy.survey",
        "--check-only",
        "--keep",
        str(folder),
        "--seed",
        str(seed),
        *names,
    ]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    report = json.loads(output.splitlines()[-1])
    for name in names:
        tally(
            rows[name], " ".join(f"{k}={v}" for k, v in variables.items()) or f"torch {report['torch']}", report[name]
        )


def print_table(rows: dict[str, Row]) -> bool:
    print("| model | false alarms | fp16 blind | bf16 blind | misses |")
    print("| --- " * 5 + "|")
    for name, row in rows.items():
        misses = [miss for faults in (row.every_lane, row.half_only) for miss in faults.missed + faults.misplaced]
        cells = [name, f"{len(row.alarms)}/{row.harmless}", *(row.blind.get(h, "no lane") for h in ("fp16", "bf16"))]
        print(f"| {' | '.join(cells)} | {'; '.join(filter(None, [row.error, *row.alarms, *misses]))} |")
    recorded, alarms = sum(not row.error for row in rows.values()), sum(len(row.alarms) for row in rows.values())
    print(f"\nRecorded {recorded}/{len(rows)}, false alarms {alarms}/{sum(row.harmless for row in rows.values())}.")
    met = recorded == len(rows) and not alarms
    for label, share, kinds in (
        ("in every lane", 1.0, [row.every_lane for row in rows.values()]),
        ("in half precision only", 0.95, [row.half_only for row in rows.values()]),
    ):
        planted = sum(faults.planted for faults in kinds)
        caught = planted - sum(len(faults.missed) for faults in kinds)
        blamed = caught - sum(len(faults.misplaced) for faults in kinds)
        print(f"Faults {label}: caught {caught}/{planted}, right module {blamed}/{caught}.")
        met = met and caught >= share * planted and blamed >= 0.95 * caught
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ARCHITECTURES))
    parser.add_argument("--other-python", action="append", default=[], help="a Python with another torch")
    parser.add_argument("--keep", type=Path, help="keep the goldens in this folder")
    parser.add_argument("--seed", type=int, default=0, help="chooses the weights, the inputs and the faulty modules")
    parser.add_argument("--check-only", action="store_true", help="check the kept goldens, and print JSON")
    parser.add_argument("--device", default="cpu", help="where --check-only checks them")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        paths = {name: folder / f"{name}.h5" for name in options.names}
        if options.check_only:
            report = {
                name: lane_alarms(case_of(name, options.seed), path, options.device) for name, path in paths.items()
            }
            print(json.dumps(report | {"torch": torch.__version__}))
            return 0
        rows = {
            name: survey_here(case_of(name, options.seed), path) for name, path in tqdm(paths.items(), disable=None)
        }
        survey_elsewhere(sys.executable, {"ATEN_CPU_CAPABILITY": "default"}, folder, options.seed, rows)
        for python in options.other_python:
            survey_elsewhere(python, {}, folder, options.seed, rows)
    return 0 if print_table(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
