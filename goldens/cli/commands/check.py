"""`goldens check`: compare cases with their goldens."""

import argparse
import sys
from functools import partial
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.base.wording import counted
from goldens.cli import arguments, reports
from goldens.cli.workers import signals
from goldens.cli.workers.catalogue import Catalogue, Test, read_catalogue, read_requirements
from goldens.cli.workers.pool import NOT_STARTED, Job, Pool, Runner
from goldens.cli.workers.worker import Crashed, Emit
from goldens.harness.discovery.project import Found
from goldens.harness.fixtures import run_tests
from goldens.harness.requirements import NOTHING_COMPARED, Attempt, was_compared
from goldens.harness.summary import check_lines, check_totals
from goldens.judge.checked import ERROR, FAILED, Checked
from goldens.store.paths import FUNCTION_SUFFIX, goldens_folder, project_root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_cases(parser)
    arguments.add_lanes(parser)
    reports.add_arguments(parser)
    arguments.add_scale(parser)


def run(options: argparse.Namespace) -> int:
    files = reports.files_of(options)
    with Pool(options.jobs, options.timeout) as pool:
        try:
            catalogue = read_catalogue(pool.first, project_root(Path.cwd()), options.cases)
        except (GoldenError, KeyboardInterrupt):
            reports.prepare(files, ())
            raise
        catalogue.print_problems()
        reports.prepare(files, [entry.name for entry in catalogue.entries])
        requirements = read_requirements(pool.first)
        chosen = arguments.chosen_tests(options, catalogue.entries)
        results = _run_tests(pool, catalogue, chosen)
    checks = [checked for _, checked in results]
    attempts = [Attempt.of(test.lane.device, test.via, checked) for test, checked in results]
    whole = arguments.is_whole_project(options)
    unseen = [line.partition(" skipped itself")[0] for line in catalogue.skipped] if whole else []
    unmet = requirements.unmet(attempts, whole, unseen)
    # The reports come first: whoever stopped the run may no longer be reading its output.
    try:
        reports.write(
            files,
            checks
            + _as_errors("test files", "import", catalogue.problems)
            + _as_errors("GOLDENS_REQUIRE", "run", unmet),
        )
    finally:
        parts = ["\n".join(check_lines(checks)), "\n".join(unmet), _last_line(checks, catalogue, unmet, options)]
        text = "\n\n".join(filter(None, parts)).lstrip("\n")
        print(text, file=sys.stderr if reports.STDOUT in files.values() else sys.stdout)
    statuses = {checked.status for checked in checks}
    return 2 if ERROR in statuses or catalogue.problems or unmet else 1 if FAILED in statuses else 0


def _as_errors(source: str, label: str, messages: list[str]) -> list[Checked]:
    return [Checked(f"{source} ({number})", label, ERROR, message) for number, message in enumerate(messages, 1)]


def _last_line(checks: list[Checked], catalogue: Catalogue, unmet: list[str], options: argparse.Namespace) -> str:
    line = check_totals(checks) + catalogue.problem_count() + "; GOLDENS_REQUIRE was not met" * bool(unmet)
    functions = list(goldens_folder(catalogue.source.root).glob(f"*{FUNCTION_SUFFIX}"))
    if functions and not options.cases:
        line += f"; only pytest checks the {counted(len(functions), 'golden')} of test functions"
    return line if any(map(was_compared, checks)) else f"{line}; {NOTHING_COMPARED}"


def _run_tests(pool: Pool, catalogue: Catalogue, chosen: dict[str, list[Test]]) -> list[tuple[Test, Checked]]:
    results: dict[str, dict[str, Checked]] = {name: {} for name in chosen}

    def check(name: str, tests: list[Test], runner: Runner) -> None:
        own = results[name]
        try:
            runner.run(_check_case, name, [test.method for test in tests], on_event=lambda pair: own.update([pair]))
        except GoldenError as error:
            left = [test for test in tests if test.method not in own]
            place = f"in {left[0].label}" if left else "while tearing down"
            message = f"{name}: its process {error} {place}" if isinstance(error, Crashed) else str(error)
            own.update({test.method: Checked(name, test.label, ERROR, message) for test in left or tests[-1:]})

    jobs = [
        Job(name, partial(check, name, part), alone=timed)
        for name, tests in chosen.items()
        for timed in (False, True)
        if (part := [test for test in tests if test.timed == timed])
    ]
    pool.run(catalogue.source, jobs)
    missing = NOT_STARTED if signals.received() else "unittest did not run this test"
    return [
        (test, results[name].get(test.method) or Checked(name, test.label, ERROR, missing))
        for name, tests in chosen.items()
        for test in tests
    ]


def _check_case(emit: Emit, found: Found, methods: list[str]) -> None:
    run_tests(found, methods, lambda method, checked: emit((method, checked)))
