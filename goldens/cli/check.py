"""`goldens check`: compare cases with their goldens."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.cli import arguments
from goldens.cli.catalogue import Catalogue, Entry, Test, read_catalogue
from goldens.cli.pool import Job, Pool, Runner
from goldens.cli.summary import check_lines, check_totals, print_problems, problem_count
from goldens.cli.worker import Crashed, Emit
from goldens.harness.discovery import Found
from goldens.harness.fixtures import run_checks
from goldens.judge.checked import ERROR, FAILED, Checked
from goldens.spec.lanes import required
from goldens.store.paths import project_root

_STDOUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_cases(parser)
    arguments.add_lanes(parser)
    parser.add_argument("--html", metavar="FILE", help="write the results as one page")
    parser.add_argument(
        "--json",
        nargs="?",
        const=_STDOUT,
        type=_json_file,
        metavar="FILE.json",
        help="write the results as JSON, to stdout if no file is named",
    )
    arguments.add_scale(parser)


def run(options: argparse.Namespace) -> int:
    required()  # A mistyped GOLDENS_REQUIRE is said once, before any work.
    with Pool(options.jobs) as pool:
        catalogue = read_catalogue(pool.first, project_root(Path.cwd()), options.cases)
        print_problems(catalogue)
        for file in filter(None, (options.html, options.json)):
            _require_report_file(file, catalogue)
        checks = _checked(pool, catalogue, _chosen(catalogue.entries, options))
    lines = check_lines(checks)
    text = "\n".join([*lines, "", check_totals(checks) + problem_count(catalogue)]).lstrip("\n")
    print(text, file=sys.stderr if options.json == _STDOUT else sys.stdout)
    checks += [
        Checked(f"test files ({number})", "import", ERROR, problem)
        for number, problem in enumerate(catalogue.problems, 1)
    ]
    _write_reports(checks, options)
    statuses = {checked.status for checked in checks}
    return 2 if ERROR in statuses else 1 if FAILED in statuses else 0


def _json_file(text: str) -> str:
    if text != _STDOUT and not text.lower().endswith(".json"):
        raise argparse.ArgumentTypeError(
            f"{text!r} does not end in .json. If it is a case, name it first: goldens check CASE --json"
        )
    return text


def _require_report_file(file: str, catalogue: Catalogue) -> None:
    if any(entry.name == file or entry.name.startswith(f"{file}.") for entry in catalogue.entries):
        raise GoldenError(f"{file!r} is a case, so no report is written there. Name cases before --html and --json.")
    if Path(file).is_dir():
        raise GoldenError(f"{file} is a folder. Give the report a file's name.")


def _chosen(entries: Sequence[Entry], options: argparse.Namespace) -> list[tuple[str, list[Test]]]:
    def wanted(test: Test) -> bool:
        return arguments.selects(options, test.lane)

    chosen = [(entry.name, tests) for entry in entries if (tests := list(filter(wanted, entry.tests)))]
    if not chosen:
        lanes = dict.fromkeys(f"{test.lane.device} {test.lane.precision}" for entry in entries for test in entry.tests)
        raise GoldenError(f"No lane matches --device and --dtype. The chosen cases have {', '.join(lanes)}.")
    return [(name, tests) for name, tests in chosen if options.shard.holds(name)]


def _checked(pool: Pool, catalogue: Catalogue, chosen: Sequence[tuple[str, list[Test]]]) -> list[Checked]:
    results: dict[str, dict[int, Checked]] = {name: {} for name, _ in chosen}

    def check(name: str, tests: list[Test], runner: Runner) -> None:
        own = results[name]
        try:
            runner.run(_check_case, name, [test.index for test in tests], on_event=lambda pair: own.update([pair]))
        except GoldenError as error:
            left = [test for test in tests if test.index not in own]
            place = f"in {left[0].label}" if left else "while tearing down"
            message = f"{name}: its process {error} {place}" if isinstance(error, Crashed) else str(error)
            own.update({test.index: Checked(name, test.label, ERROR, message) for test in left or tests[-1:]})

    jobs = [
        Job(name, partial(check, name, part), alone=timed)
        for name, tests in chosen
        for timed in (False, True)
        if (part := [test for test in tests if test.timed == timed])
    ]
    pool.run(catalogue.source, jobs)
    return [results[name][test.index] for name, tests in chosen for test in tests]


def _check_case(emit: Emit, found: Found, indices: list[int]) -> None:
    run_checks(found, indices, lambda index, checked: emit((index, checked)))


def _write_reports(checks: Sequence[Checked], options: argparse.Namespace) -> None:
    if options.json:
        from goldens.report.data import as_json

        _write(options.json, as_json(checks))
    if options.html:
        from goldens.report.html import render_html

        _write(options.html, render_html(checks))


def _write(file: str, text: str) -> None:
    if file == _STDOUT:
        print(text.rstrip("\n"))
        return
    try:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise GoldenError(f"{file} could not be written: {error.strerror}. Choose another place.") from error
