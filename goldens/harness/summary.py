"""The short text that ends a run of checks or of recordings, for the commands and for pytest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from unittest import SkipTest

from goldens.base.errors import GoldenError
from goldens.base.wording import counted, printable, printable_lines
from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked
from goldens.judge.outcome import Numbers
from goldens.report.causes import failure_lines, names_lane
from goldens.verbs.record import NOT_ACCEPTED, Recording

_NAMES_SHOWN = 4
_WOULD = {"new": "would be new", "changed": "would change"}


def recording_lines(endings: Mapping[str, Recording | SkipTest | GoldenError], dry_run: bool = False) -> list[str]:
    """What changed, what was skipped, what went wrong, and last the totals."""
    recordings = [ending for ending in endings.values() if isinstance(ending, Recording)]
    if dry_run:
        recordings = [replace(each, status=_WOULD.get(each.status, each.status)) for each in recordings]
    skips, errors = skips_and_errors(endings)
    counts = Counter(recording.status for recording in recordings)
    counts["not matching the reference"] = sum(recording.failing for recording in recordings)
    counts["with a change of the numbers"] = sum(
        each.numbers == Numbers.CHANGED and each.status != NOT_ACCEPTED for each in recordings
    )
    counts["skipped"], counts["could not be recorded"] = len(skips), len(errors)
    totals = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
    last = f"{counted(len(endings), 'case')}: " + "; ".join(
        filter(None, [totals, "nothing was recorded" * (not recordings)])
    )
    news = [str(recording) for recording in recordings if recording.status != "unchanged" or recording.details]
    return [*news, *skip_lines(skips, "recording"), *error_lines(errors), last]


def skips_and_errors(endings: Mapping[str, object]) -> tuple[list[tuple[str, str]], dict[str, GoldenError]]:
    """The cases that did not end with a result, as `skip_lines` and `error_lines` take them."""
    skips = [(name, str(ending)) for name, ending in endings.items() if isinstance(ending, SkipTest)]
    return skips, {name: ending for name, ending in endings.items() if isinstance(ending, GoldenError)}


def error_lines(errors: Mapping[str, object]) -> list[str]:
    """Each case's error. A message that does not name its case is given once, for all the cases that share it."""
    cases = defaultdict(list)
    for name, error in errors.items():
        cases[str(error)].append(name)
    return [
        printable_lines(message if len(names) == 1 and names[0] in message else f"{_some(names)}: {message}")
        for message, names in cases.items()
    ]


def skip_lines(skips: Iterable[tuple[str, str]], noun: str) -> list[str]:
    """One line for each reason, from pairs of case and reason."""
    cases = defaultdict(list)
    for case, reason in skips:
        cases[reason].append(case)
    return [
        printable(f"skipped {counted(len(names), noun)} of {_some(names)}: {reason}") for reason, names in cases.items()
    ]


def check_lines(checks: Sequence[Checked]) -> list[str]:
    """Remarks and skips first, and the failures last, where they are seen."""
    cases = defaultdict(list)
    for checked in checks:
        cases[checked.case].append(checked)
    lines = [line for own in cases.values() for line in _remarks(own)]
    lines += skip_lines(((c.case, c.message) for c in checks if c.status == SKIPPED and not names_lane(c)), "test")
    # An error that names no case, such as that of a run which was stopped, is given once for all.
    general = {name: own[0].message for name, own in cases.items() if all(_is_general(checked) for checked in own)}
    for line in error_lines(general):
        lines += ["", line]
    return lines + failure_lines({name: own for name, own in cases.items() if name not in general})


def check_totals(checks: Sequence[Checked]) -> str:
    counts = Counter(checked.status for checked in checks)
    words = {PASSED: "passed", FAILED: "failed", ERROR: "could not run", SKIPPED: "skipped"}
    parts = [f"{counts[status]} {word}" for status, word in words.items() if counts[status] or status == PASSED]
    return f"{counted(len({checked.case for checked in checks}), 'case')}: {', '.join(parts)}"


def _some(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct) if len(distinct) <= _NAMES_SHOWN else counted(len(distinct), "case")


def _is_general(checked: Checked) -> bool:
    return checked.status == ERROR and checked.case not in checked.message


def _remarks(checks: Sequence[Checked]) -> list[str]:
    name = checks[0].case
    passed = [(c.label, c.result) for c in checks if c.status == PASSED and c.result is not None]
    blind = [f"{result.blind} of {result.judged} tensors in {label}" for label, result in passed if result.blind]
    lines = [f"{name}: zeros would pass for {', '.join(blind)}"] if blind else []
    lines += dict.fromkeys(f"{name}: {note}" for _, result in passed for note in result.notes)
    lines += [c.message for c in checks if c.status in (PASSED, SKIPPED) and c.result is None and names_lane(c)]
    return list(map(printable, lines))
