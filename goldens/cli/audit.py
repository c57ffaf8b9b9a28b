"""`goldens audit`: plant faults to see what a golden can catch."""

import argparse
from functools import partial
from pathlib import Path
from unittest import SkipTest

from goldens.base.errors import GoldenError, ImpossibleLane, Unavailable
from goldens.base.wording import counted
from goldens.cli import arguments
from goldens.cli.catalogue import Entry, read_catalogue
from goldens.cli.pool import Job, Pool, Runner
from goldens.cli.summary import print_problems, printable_lines, problem_count, skip_lines
from goldens.cli.worker import Emit
from goldens.harness.declared import Declared
from goldens.harness.discovery import Found
from goldens.harness.fixtures import with_fixtures
from goldens.harness.golden_case import has_model
from goldens.judge.sensitivity import Audit
from goldens.report.audit import LEGEND, describe_audit
from goldens.spec.lanes import Lane, require_device, required
from goldens.store.paths import project_root
from goldens.workflows.auditing import audit
from goldens.workflows.checking import load_golden, precheck

Ending = Audit | SkipTest | GoldenError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_cases(parser)
    arguments.add_lanes(parser)
    arguments.add_scale(parser)


def run(options: argparse.Namespace) -> int:
    required()  # A mistyped GOLDENS_REQUIRE is said once, before any work.
    endings: dict[str, Ending] = {}

    def audit_one(name: str, lanes: list[Lane], runner: Runner) -> None:
        endings[name] = runner.attempt(_audit_case, name, lanes)

    with Pool(options.jobs) as pool:
        catalogue = read_catalogue(pool.first, project_root(Path.cwd()), options.cases)
        print_problems(catalogue)
        chosen = {entry.name: lanes for entry in catalogue.entries if (lanes := _lanes(entry, options))}
        if not chosen:
            known = dict.fromkeys(str(test.lane) for entry in catalogue.entries for test in entry.tests)
            raise GoldenError(f"No lane matches --device and --dtype. The chosen cases have {', '.join(known)}.")
        names = list(filter(options.shard.holds, chosen))
        pool.run(catalogue.source, [Job(name, partial(audit_one, name, chosen[name])) for name in names])
    audits = [ending for name in names if isinstance(ending := endings[name], Audit)]
    skips = [(name, str(ending)) for name in names if isinstance(ending := endings[name], SkipTest)]
    errors = [printable_lines(str(ending)) for name in names if isinstance(ending := endings[name], GoldenError)]
    blind = sum(len(found.blind) for found in audits)
    totals = f"{counted(len(audits), 'case')} audited, {counted(blind, 'blind module')}"
    totals += f"; {len(errors)} could not be audited" * bool(errors) + problem_count(catalogue)
    parts = [*map(describe_audit, audits), LEGEND * bool(audits), "\n".join(skip_lines(skips, "audit")), *errors]
    print("\n\n".join([*filter(None, parts), totals]))
    return 2 if errors or catalogue.problems else int(blind > 0)


def _lanes(entry: Entry, options: argparse.Namespace) -> list[Lane]:
    eager = dict.fromkeys(test.lane for test in entry.tests if test.label == str(test.lane))
    return [lane for lane in eager if arguments.selects(options, lane)]


def _audit_case(emit: Emit, found: Found, lanes: list[Lane]) -> Audit:
    def action(declared: Declared) -> Audit:
        case, usable, reason = declared.case, [], ""
        golden = load_golden(case, declared.path)
        if not has_model(found.owner):
            raise SkipTest("its golden is data, with no model to plant a fault in")
        for lane in lanes:
            try:
                require_device(lane.device)
                precheck(case, golden, lane)
                usable.append(lane)
            except (Unavailable, ImpossibleLane) as error:
                if isinstance(error, Unavailable) and lane.device_type in required():
                    raise GoldenError(f"{case.name}: GOLDENS_REQUIRE names {lane.device_type}, but {error}") from None
                reason = reason or str(error)
        if not usable:
            raise SkipTest(reason)
        return audit(case, golden, usable)

    return with_fixtures(found, action)
