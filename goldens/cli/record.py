"""`goldens record`: record the goldens that are missing or out of date."""

import argparse
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest

from goldens.base.errors import GoldenError, Unavailable
from goldens.base.wording import counted
from goldens.cli import arguments
from goldens.cli.catalogue import read_catalogue
from goldens.cli.pool import Job, Pool, Runner
from goldens.cli.summary import print_problems, printable_lines, problem_count, short_path, skip_lines
from goldens.cli.worker import Emit
from goldens.harness.declared import Declared
from goldens.harness.discovery import Found
from goldens.harness.fixtures import with_fixtures
from goldens.spec.lanes import require_device, required
from goldens.store.paths import project_root
from goldens.workflows.recording import Recording, record

_FLAGS = ("dry_run", "force", "accept_precision", "calibrate", "timings")
_WOULD = {"new": "would be new", "changed": "would change"}

Ending = Recording | SkipTest | GoldenError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_cases(parser)
    parser.add_argument("--dry-run", action="store_true", help="say what would change, and write nothing")
    parser.add_argument("--force", action="store_true", help="record up-to-date and damaged goldens too")
    parser.add_argument("--accept-precision", action="store_true", help="accept lost accuracy, widening tolerances")
    parser.add_argument("--calibrate", type=arguments.device, metavar="DEVICE", help="add this device's own noise")
    parser.add_argument("--timings", action="store_true", help="store this hardware's timing ratios")
    arguments.add_scale(parser)


def run(options: argparse.Namespace) -> int:
    required()  # A mistyped GOLDENS_REQUIRE is said once, before any work.
    flags = {flag: getattr(options, flag) for flag in _FLAGS}
    endings: dict[str, Ending] = {}

    def record_one(name: str, runner: Runner) -> None:
        endings[name] = runner.attempt(_record_case, name, flags)

    with Pool(options.jobs) as pool:
        if options.calibrate:
            pool.first.call(_require_device, options.calibrate)
        catalogue = read_catalogue(pool.first, project_root(Path.cwd()), options.cases)
        print_problems(catalogue)
        entries = [entry for entry in catalogue.entries if options.shard.holds(entry.name)]
        jobs = [
            Job(entry.name, partial(record_one, entry.name), options.timings and any(t.timed for t in entry.tests))
            for entry in entries
        ]
        pool.run(catalogue.source, jobs)
    ordered = {entry.name: endings[entry.name] for entry in entries}
    print("\n".join(_lines(ordered, _WOULD if options.dry_run else {})) + problem_count(catalogue))
    if catalogue.problems or any(isinstance(ending, GoldenError) for ending in endings.values()):
        return 2
    return int(any(isinstance(ending, Recording) and ending.failing for ending in endings.values()))


def _require_device(emit: Emit, device: str) -> None:
    require_device(device)


def _record_case(emit: Emit, found: Found, flags: dict[str, Any]) -> Recording:
    def action(declared: Declared) -> Recording:
        try:
            recording = record(declared.case, declared.path, **flags)
        except Unavailable as error:
            # A case for a device that this machine lacks skips, as its tests do. Without a golden they would fail.
            devices = {check.lane.device_type for check in declared.checks}
            if devices & required() or not declared.path.exists():
                raise GoldenError(f"{declared.case.name} cannot be recorded on this machine: {error}") from None
            raise SkipTest(str(error)) from None
        if recording.status == "unchanged":
            return recording
        wrote = f"{'would write' if flags['dry_run'] else 'wrote'} {short_path(declared.path)}"
        return replace(recording, details=[*recording.details, wrote])

    return with_fixtures(found, action)


def _lines(endings: dict[str, Ending], wording: dict[str, str]) -> list[str]:
    recordings = [
        replace(e, status=wording.get(e.status, e.status)) for e in endings.values() if isinstance(e, Recording)
    ]
    skips = [(name, str(ending)) for name, ending in endings.items() if isinstance(ending, SkipTest)]
    errors = [
        printable_lines(str(ending) if name in str(ending) else f"{name}: {ending}")
        for name, ending in endings.items()
        if isinstance(ending, GoldenError)
    ]
    counts = Counter(recording.status for recording in recordings)
    counts["not matching the reference"] = sum(recording.failing for recording in recordings)
    counts["skipped"], counts["could not be recorded"] = len(skips), len(errors)
    totals = ", ".join(f"{count} {word}" for word, count in counts.items() if count) or "nothing to record"
    news = [str(recording) for recording in recordings if recording.status != "unchanged" or recording.details]
    return [*news, *skip_lines(skips, "recording"), *errors, f"{counted(len(endings), 'case')}: {totals}"]
