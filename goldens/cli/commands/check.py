"""`goldens check`: compare cases with their goldens."""

import argparse

from goldens.base.errors import GoldenError
from goldens.base.wording import counted
from goldens.cli import arguments, reports
from goldens.cli.workers.catalogue import Catalogue, Test, read_catalogue, read_requirements
from goldens.cli.workers.pool import Job, Pool
from goldens.cli.workers.worker import Crashed, emit
from goldens.harness.discovery.project import Found
from goldens.harness.fixtures import run_tests
from goldens.harness.requirements import NOTHING_COMPARED, Attempt, was_compared
from goldens.harness.summary import check_lines, check_totals
from goldens.judge.checked import ERROR, FAILED, Checked
from goldens.report.data import as_json
from goldens.report.html import render_html
from goldens.report.junit import as_junit
from goldens.store.paths import FUNCTION_SUFFIX, goldens_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_cases(parser)
    arguments.add_lanes(parser)
    reports.add_arguments(parser)
    arguments.add_scale(parser)


def run(options: argparse.Namespace) -> int:
    files = reports.files_of(options)
    with Pool(options.jobs, options.timeout) as pool:
        try:
            catalogue = read_catalogue(pool.first, options.cases)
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
    unseen = [line.partition(" skipped itself")[0] for line in catalogue.project.skipped] if whole else []
    unmet = requirements.unmet(attempts, whole, unseen)
    # The reports come first: whoever stopped the run may no longer be reading its output.
    reported = checks + _as_errors("test files", "import", catalogue.project.problems)
    reported += _as_errors("GOLDENS_REQUIRE", "run", unmet)
    try:
        reports.write(files, {"json": as_json, "html": render_html, "junit": as_junit}, reported)
    finally:
        parts = ["\n".join(check_lines(checks)), "\n".join(unmet), _last_line(checks, catalogue, unmet, options)]
        text = "\n\n".join(filter(None, parts)).lstrip("\n")
        reports.print_beside(files, text)
    statuses = {checked.status for checked in checks}
    return 2 if ERROR in statuses or catalogue.project.problems or unmet else 1 if FAILED in statuses else 0


def _as_errors(source: str, label: str, messages: list[str]) -> list[Checked]:
    return [Checked(f"{source} ({number})", label, ERROR, message) for number, message in enumerate(messages, 1)]


def _last_line(checks: list[Checked], catalogue: Catalogue, unmet: list[str], options: argparse.Namespace) -> str:
    line = check_totals(checks) + catalogue.problem_count() + "; GOLDENS_REQUIRE was not met" * bool(unmet)
    functions = list(goldens_folder(catalogue.source.root).glob(f"*{FUNCTION_SUFFIX}"))
    if functions and not options.cases:
        line += f"; only pytest checks the {counted(len(functions), 'golden')} of test functions"
    return line if any(map(was_compared, checks)) else f"{line}; {NOTHING_COMPARED}"


def _run_tests(pool: Pool, catalogue: Catalogue, chosen: dict[str, list[Test]]) -> list[tuple[Test, Checked]]:
    jobs = [
        Job(name, _check_case, part, alone=timed)
        for name, tests in chosen.items()
        for timed in (False, True)
        if (part := [test for test in tests if test.timed == timed])
    ]
    pool.run(catalogue.source, jobs)
    results = {(job.name, method): checked for job in jobs for method, checked in _results_of(job).items()}
    return [(test, results[name, test.method]) for name, tests in chosen.items() for test in tests]


def _results_of(job: Job[None]) -> dict[str, Checked]:
    """How each of a job's tests ended, by its method. Those that it never reported could not run."""
    results, error = dict(job.events), job.ending
    left = [test for test in job.argument if test.method not in results]
    message = "unittest did not run this test" if error is None else str(error)
    if isinstance(error, Crashed):
        message += f" in {left[0].label}" if left else " while tearing down"
    if error and not left:
        left = job.argument[-1:]
    return results | {test.method: Checked(job.name, test.label, ERROR, message) for test in left}


def _check_case(found: Found, tests: list[Test]) -> None:
    run_tests(found, [test.method for test in tests], lambda method, checked: emit((method, checked)))
