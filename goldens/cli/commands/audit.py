"""`goldens audit`: plant faults to see what a golden can catch."""

import argparse
from unittest import SkipTest

from goldens.audit.auditor import audit
from goldens.audit.report import LEGEND, describe_audit
from goldens.audit.result import Audit
from goldens.base.errors import GoldenError, ImpossibleLane, Unavailable
from goldens.base.wording import counted
from goldens.cli import arguments
from goldens.cli.workers.catalogue import read_catalogue, read_requirements
from goldens.cli.workers.pool import Job, Pool
from goldens.harness.cases.declared import Declared
from goldens.harness.cases.golden_case import has_model
from goldens.harness.discovery.project import Found
from goldens.harness.fixtures import with_fixtures
from goldens.harness.requirements import NOTHING_COMPARED, Attempt, device_words, required_words
from goldens.harness.summary import error_lines, skip_lines, skips_and_errors
from goldens.spec.lanes import Lane, require_device
from goldens.verbs.check import load_golden
from goldens.verbs.kinds import kind_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_cases(parser)
    arguments.add_lanes(parser)
    arguments.add_scale(parser)


def run(options: argparse.Namespace) -> int:
    with Pool(options.jobs, options.timeout) as pool:
        catalogue = read_catalogue(pool.first, options.cases)
        catalogue.print_problems()
        requirements = read_requirements(pool.first)
        chosen = arguments.chosen_tests(options, catalogue.entries)
        jobs = [
            Job(name, _audit_case, list(dict.fromkeys(test.lane for test in tests if not test.via)))
            for name, tests in chosen.items()
        ]
        pool.run(catalogue.source, jobs)
    endings = {job.name: job.ending for job in jobs}
    audits = [ending for ending in endings.values() if isinstance(ending, Audit)]
    skips, errors = skips_and_errors(endings)
    unmet = requirements.unmet(
        Attempt(lane.device, "", isinstance(job.ending, Audit) and str(lane) in job.ending.caught, job.name in errors)
        for job in jobs
        for lane in job.argument
    )
    unreached = sum(len(found.unreached) for found in audits)
    totals = f"{counted(len(audits), 'case')} audited, {counted(unreached, 'unreached module')}"
    totals += f"; {len(errors)} could not be audited" * bool(errors) + catalogue.problem_count()
    totals += "; GOLDENS_REQUIRE was not met" * bool(unmet) + f"; {NOTHING_COMPARED}" * (not audits)
    parts = [*map(describe_audit, audits), LEGEND * bool(audits), "\n".join(skip_lines(skips, "audit"))]
    print("\n\n".join([*filter(None, parts), *error_lines(errors), *unmet, totals]))
    return 2 if errors or unmet or catalogue.project.problems else int(unreached > 0)


def _audit_case(found: Found, lanes: list[Lane]) -> Audit:
    def audit_usable_lanes(declared: Declared) -> Audit:
        case, usable, reasons = declared.case, [], []
        golden = load_golden(case, declared.path)
        if not has_model(found.owner):
            raise SkipTest("its golden is data, with no model to plant a fault in")
        for lane in lanes:
            try:
                require_device(lane.device)
                kind_of(case).checker(case, golden).precheck(lane)
                usable.append(lane)
            except (Unavailable, ImpossibleLane) as error:
                if isinstance(error, Unavailable) and (named := device_words(lane.device) & required_words()):
                    raise GoldenError(f"{case.name}: GOLDENS_REQUIRE names {min(named)}, but {error}") from None
                reasons.append(str(error))
        if not usable:
            raise SkipTest(reasons[0] if reasons else "only eager runs are audited")
        return audit(case, golden, usable)

    return with_fixtures(found, audit_usable_lanes)
