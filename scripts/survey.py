"""Record public architectures, try harmless changes, plant faults, and print a Markdown table.

    python scripts/survey.py [--other-python PATH]... [NAME...]

Needs transformers, in each other Python too. Exits 1 unless every model records, no harmless change raises an
alarm, every fault is caught, and 95% of the faults are blamed on the right module.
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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from survey_models import ARCHITECTURES
from torch import Tensor, nn
from tqdm import tqdm

import goldens
from goldens.spec.lanes import DTYPES, Column
from goldens.store.files import load

FAULT_SIZE = 1e-3


@dataclass
class Row:
    error: str = ""
    harmless: int = 0
    alarms: list[str] = field(default_factory=list)
    faults: int = 0
    missed: list[str] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)
    blind: dict[str, str] = field(default_factory=dict)


def case_of(name: str, model: Callable[[], nn.Module] | None = None) -> goldens.Case:
    return goldens.Case(name, model or ARCHITECTURES[name].builder(), ARCHITECTURES[name].inputs)


def lane_alarms(case: goldens.Case, path: Path) -> list[str]:
    """One entry per recorded lane: empty for a pass."""
    results = [goldens.check(case, path, dtype=DTYPES[lane]) for lane in load(path).precisions]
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


def try_harmless(name: str, path: Path, row: Row) -> None:
    case = case_of(name)
    default: Any = case.model()
    if default.config._attn_implementation == "sdpa":
        tally(row, "eager attention", lane_alarms(case_of(name, ARCHITECTURES[name].builder("eager")), path))
    with other_thread_count():
        tally(row, "threads", lane_alarms(case, path))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        tally(row, "oneDNN off", lane_alarms(case, path))


class Skewed(torch.autograd.Function):
    """Scales every other channel of a value or of its gradient. A norm would undo one scale for all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, in_backward: bool) -> Tensor:
        ctx.in_backward = in_backward
        return x.clone() if in_backward else skewed(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return skewed(grad), None


def skewed(x: Tensor) -> Tensor:
    return x * (1 + FAULT_SIZE * (torch.arange(x.numel()) % 2).reshape(x.shape).to(x.dtype))


def first_tensor(output: Any) -> Tensor | None:
    value = output[0] if isinstance(output, tuple) else output
    return value if isinstance(value, Tensor) and value.requires_grad and value.numel() > 1 else None


def with_first(output: Any, tensor: Tensor) -> Any:
    return (tensor, *output[1:]) if isinstance(output, tuple) else tensor


def live_modules(case: goldens.Case) -> list[str]:
    """The modules whose output reaches the model's: only there is a fault a bug."""
    model: Any = case.model()
    live = set()
    for name, module in model.eval().named_modules():

        def watch(module: nn.Module, args: Any, output: Any, name: str = name) -> Any:
            if not name or (tensor := first_tensor(output)) is None:
                return None
            # A copy, since a router also uses its logits itself while its caller drops them.
            copy = tensor.clone()
            copy.register_hook(lambda grad: live.add(name))
            return with_first(output, copy)

        module.register_forward_hook(watch)
    model(**case.inputs())[0].sum().backward()
    # Routing depends on the weights, so an expert that is live here may get no token in the golden.
    return sorted(name for name in live if ".expert_" not in name)


def with_fault(build: Callable[[], Any], name: str, in_backward: bool) -> Callable[[], nn.Module]:
    def spoil(module: nn.Module, args: Any, output: Any) -> Any:
        return with_first(output, Skewed.apply(first_tensor(output), in_backward))

    def faulty() -> nn.Module:
        model = build()
        model.get_submodule(name).register_forward_hook(spoil)
        return model

    return faulty


def try_faults(name: str, path: Path, row: Row, seed: int) -> None:
    case = case_of(name)
    chosen = random.Random(f"{seed} {name}").sample(live_modules(case), 2)
    for module, in_backward in zip(chosen, (False, True), strict=True):
        faulty = case_of(name, with_fault(case.model, module, in_backward))
        results = (goldens.check(faulty, path, dtype=DTYPES[lane]) for lane in load(path).precisions)
        result = next((result for result in results if not result.ok), None)
        fault = f"{'backward' if in_backward else 'forward'} fault in `{module}`"
        row.faults += 1
        if result is None:
            row.missed.append(f"missed a {fault}")
        elif result.culprit != module:
            row.misplaced.append(f"blamed `{result.culprit}` for a {fault}")


def survey_here(name: str, path: Path, seed: int) -> Row:
    row = Row()
    try:
        tqdm.write(str(goldens.record(case_of(name), path)), file=sys.stderr)
    except goldens.GoldenError as error:
        tqdm.write(str(error), file=sys.stderr)
        return Row(error=str(error))
    golden = load(path)
    for lane in golden.precisions:
        blind, judged = golden.blind_tensors(Column(lane))
        row.blind[lane] = f"{len(blind) / judged:.0%}"
    try_harmless(name, path, row)
    try_faults(name, path, row, seed)
    return row


def survey_elsewhere(python: str, variables: dict[str, str], folder: Path, rows: dict[str, Row]) -> None:
    names = [name for name, row in rows.items() if not row.error]
    environment = os.environ | variables | {"PYTHONPATH": str(Path(goldens.__file__).parents[1])}
    command = [python, __file__, "--check-only", "--keep", str(folder), *names]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    report = json.loads(output.splitlines()[-1])
    for name in names:
        tally(
            rows[name], " ".join(f"{k}={v}" for k, v in variables.items()) or f"torch {report['torch']}", report[name]
        )


def print_table(rows: dict[str, Row]) -> bool:
    print("| model | family | false alarms | caught | blamed | fp16 blind | bf16 blind | misses |")
    print("| --- " * 8 + "|")
    for name, row in rows.items():
        caught = row.faults - len(row.missed)
        cells = [name, ARCHITECTURES[name].family, f"{len(row.alarms)}/{row.harmless}", f"{caught}/{row.faults}"]
        cells += [
            f"{caught - len(row.misplaced)}/{row.faults}",
            *(row.blind.get(h, "no lane") for h in ("fp16", "bf16")),
        ]
        cells.append("; ".join(filter(None, [row.error, *row.alarms, *row.missed, *row.misplaced])))
        print(f"| {' | '.join(cells)} |")
    recorded = sum(not row.error for row in rows.values())
    alarms, missed, misplaced = (
        sum(len(getattr(r, f)) for r in rows.values()) for f in ("alarms", "missed", "misplaced")
    )
    harmless, faults = sum(row.harmless for row in rows.values()), sum(row.faults for row in rows.values())
    blamed = faults - missed - misplaced
    print(
        f"\nRecorded {recorded}/{len(rows)}, false alarms {alarms}/{harmless}, "
        f"caught {faults - missed}/{faults}, right module {blamed}/{faults}."
    )
    return recorded == len(rows) and not alarms and not missed and blamed >= 0.95 * faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ARCHITECTURES))
    parser.add_argument("--other-python", action="append", default=[], help="a Python with another torch")
    parser.add_argument("--keep", type=Path, help="keep the goldens in this folder")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faulty modules")
    parser.add_argument("--check-only", action="store_true", help="check the kept goldens, and print JSON")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        paths = {name: folder / f"{name}.h5" for name in options.names}
        if options.check_only:
            report = {name: lane_alarms(case_of(name), path) for name, path in paths.items()}
            print(json.dumps(report | {"torch": torch.__version__}))
            return 0
        rows = {name: survey_here(name, path, options.seed) for name, path in tqdm(paths.items(), disable=None)}
        survey_elsewhere(sys.executable, {"ATEN_CPU_CAPABILITY": "default"}, folder, rows)
        for python in options.other_python:
            survey_elsewhere(python, {}, folder, rows)
    return 0 if print_table(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
