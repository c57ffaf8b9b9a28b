"""`goldens record`: record the goldens that are missing or out of date."""

import argparse
from dataclasses import fields, replace
from functools import partial

from goldens.base.errors import GoldenError
from goldens.base.paths import relative_path
from goldens.base.wording import PytestAdvice
from goldens.cli import arguments
from goldens.cli.workers.catalogue import read_catalogue, read_requirements
from goldens.cli.workers.pool import Job, Pool
from goldens.harness.cases.marks import may_have_fixtures
from goldens.harness.declared_verbs import fails, record_case
from goldens.harness.discovery.project import Found
from goldens.harness.fixtures import with_fixtures
from goldens.harness.summary import recording_lines
from goldens.spec.lanes import require_device
from goldens.verbs.record import NOT_ACCEPTED, RecordFlags, Recording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_cases(parser)
    parser.add_argument("--dry-run", action="store_true", help="say what would change, and write nothing")
    parser.add_argument("--same-numbers", action="store_true", help="accept only cases whose numbers are the same")
    parser.add_argument("--force", action="store_true", help="record up-to-date and damaged goldens too")
    parser.add_argument("--accept-precision", action="store_true", help="accept lost accuracy, widening tolerances")
    parser.add_argument("--calibrate", type=arguments.device, metavar="DEVICE", help="add this device's own noise")
    parser.add_argument("--timings", action="store_true", help="store this hardware's timing ratios")
    arguments.add_scale(parser)


def run(options: argparse.Namespace) -> int:
    flags = RecordFlags(**{flag.name: getattr(options, flag.name) for flag in fields(RecordFlags)})
    with Pool(options.jobs, options.timeout) as pool:
        catalogue = read_catalogue(pool.first, options.cases)
        catalogue.print_problems()
        read_requirements(pool.first)  # A mistyped word is said once, before any work.
        if options.calibrate:
            pool.first.call(require_device, options.calibrate)
        jobs = [
            Job(entry.name, _record_case, flags, alone=flags.timings and any(test.timed for test in entry.tests))
            for entry in catalogue.entries
            if options.shard.holds(entry.name)
        ]
        pool.run(catalogue.source, jobs)
    endings = {job.name: job.ending for job in jobs}
    print("\n".join(recording_lines(endings, options.dry_run)) + catalogue.problem_count())
    if catalogue.project.problems or any(isinstance(ending, GoldenError) for ending in endings.values()):
        return 2
    return int(any(isinstance(ending, Recording) and fails(ending) for ending in endings.values()))


def _record_case(found: Found, flags: RecordFlags) -> Recording:
    recording = with_fixtures(found, partial(record_case, flags=flags))
    file, name = found.places[0]
    if recording.status in ("unchanged", NOT_ACCEPTED) or not may_have_fixtures(file):
        return recording
    command = PytestAdvice(f"{relative_path(file)}::{name}").record(recording.case, ())
    remark = f"pytest's fixtures did not run. If the model depends on them, use: {command}"
    return replace(recording, details=[*recording.details, remark])
