"""`goldens qualify`: find out whether goldens can be trusted on a device."""

import argparse
import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from goldens.base.errors import GoldenError
from goldens.base.wording import counted
from goldens.cli import arguments
from goldens.qualify.software import software_versions
from goldens.qualify.trials import SPECIMENS, Ending, Trial, qualify
from goldens.report.data import finite_or_none
from goldens.spec.lanes import PRECISIONS, Precision, has_device, require_device
from goldens.timing.hardware import hardware_kind

FORMAT = 1
_HONEST = (Ending.PASSED, Ending.ALARM)
_PROBLEMS = (Ending.ALARM, Ending.MISS, Ending.ERROR)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"only these of {', '.join(SPECIMENS)}")
    parser.add_argument(
        "--device", type=arguments.device, help="the device to test; by default the accelerator, if there is one"
    )
    parser.add_argument("--dtype", action="append", type=arguments.precision, help="only this dtype; may be repeated")
    parser.add_argument("--json", action="store_true", help="print every trial as JSON, and the summary to stderr")


def run(options: argparse.Namespace) -> int:
    """Return 0 if the device can be trusted, 1 after an alarm or a miss, and 2 if a trial could not run."""
    if unknown := [name for name in options.models if name not in SPECIMENS]:
        raise GoldenError(f"qualify has no model {unknown[0]!r}. Its models are {', '.join(SPECIMENS)}.")
    device = options.device or _default_device()
    require_device(device)
    precisions = [precision for precision in PRECISIONS if precision in (options.dtype or PRECISIONS)]
    names = tqdm(dict.fromkeys(options.models or SPECIMENS), unit="model", leave=False, disable=None)
    trials = [trial for name in names for trial in qualify(SPECIMENS[name], device, precisions)]
    hardware, software = hardware_kind(device), software_versions(device)
    endings = Counter(trial.ending for trial in trials)
    heading = f"{device}: {hardware}\n" + ", ".join(f"{name} {version}" for name, version in software.items())
    parts = [heading, _table(trials, precisions), _remarks(trials), *_problems(trials), _totals(endings, device)]
    print("\n\n".join(filter(None, parts)), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        about = {"format": FORMAT, "device": device, "hardware": hardware, "torch_version": str(torch.__version__)}
        counts = {ending.value: endings[ending] for ending in Ending}
        data = about | {"software": software, "counts": counts, "trials": list(map(_as_data, trials))}
        print(json.dumps(data, indent=1, allow_nan=False))
    return _status(endings)


def _default_device() -> str:
    return next((name for name in ("cuda", "xpu", "mps") if has_device(name)), "cpu")


def _status(endings: Counter[Ending]) -> int:
    if endings[Ending.ALARM] or endings[Ending.MISS]:
        return 1
    return 2 if endings[Ending.ERROR] or not endings[Ending.PASSED] else 0


def _table(trials: Sequence[Trial], precisions: Sequence[Precision]) -> str:
    def cell(model: str, precision: Precision) -> str:
        own = [t for t in trials if t.model == model and t.lane.precision == precision and t.ending in _HONEST]
        shares = [share for trial in own for share in trial.shares.values()]
        return f"{max(shares):.1%}" if shares else "-"

    models = dict.fromkeys(trial.model for trial in trials)
    rows = [["model", *precisions], *([model, *(cell(model, each) for each in precisions)] for model in models)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join(["The largest share of a tolerance that the correct model used:", *lines])


def _remarks(trials: Sequence[Trial]) -> str:
    """Why trials were skipped, and the notes of those that passed."""
    conditions: dict[tuple[Ending, str], list[str]] = defaultdict(list)
    for trial in trials:
        if trial.message and trial.ending not in _PROBLEMS:
            name = trial.condition if trial.ending == Ending.SKIPPED else f"{trial.model} in {trial.lane.precision}"
            conditions[trial.ending, trial.message].append(name)
    return "\n".join(
        f"{counted(len(names), 'trial')} {ending} ({'; '.join(dict.fromkeys(names))}): {message}"
        for (ending, message), names in conditions.items()
    )


def _problems(trials: Sequence[Trial]) -> list[str]:
    def describe(trial: Trial) -> str:
        # The advice to record again is for a user's own case.
        lines = [line for line in trial.message.splitlines() if "goldens.record(" not in line]
        return "\n  ".join([f"{trial.ending.upper()}: {trial.model} [{trial.lane}], {trial.condition}", *lines])

    return [describe(trial) for trial in trials if trial.ending in _PROBLEMS]


def _totals(endings: Counter[Ending], device: str) -> str:
    checks, faults = endings[Ending.PASSED] + endings[Ending.ALARM], endings[Ending.CAUGHT] + endings[Ending.MISS]
    line = f"{counted(endings[Ending.ALARM], 'alarm')} in {counted(checks, 'check')}"
    line += f"; {endings[Ending.CAUGHT]} of {counted(faults, 'planted fault')} caught in the right module"
    line += f"; {counted(endings[Ending.ERROR], 'error')}" * bool(endings[Ending.ERROR])
    if not _status(endings):
        return f"{line}\n{device} qualifies."
    advice = f" If the alarms are small, calibrate your goldens there: goldens record --calibrate {device}"
    return f"{line}\n{device} does not qualify.{advice * bool(endings[Ending.ALARM])}"


def _as_data(trial: Trial) -> dict[str, Any]:
    return {
        "model": trial.model,
        "lane": str(trial.lane),
        "condition": trial.condition,
        "ending": trial.ending.value,
        "message": trial.message,
        "share": finite_or_none(max(trial.shares.values(), default=math.nan)),
        "shares": {key: finite_or_none(share) for key, share in trial.shares.items()},
    }
