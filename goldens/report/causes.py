"""The failures of many cases, grouped by their causes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from goldens.base.wording import counted, printable, printable_lines, shortened, some_of
from goldens.judge.checked import Checked
from goldens.judge.outcome import Numbers, Verdict
from goldens.report.text import describe_versions

K = TypeVar("K")

_MOST_CHANGES = 12
_MOST_NAMES = 40


def failure_lines(cases: Mapping[str, Sequence[Checked]]) -> list[str]:
    """Each cause is told once. Changed numbers come first, and last the cases in which only the structure changed."""
    failing = {name: [each for each in own if each.is_fault] for name, own in cases.items()}
    groups: dict[object, list[str]] = defaultdict(list)
    for name in sorted(filter(failing.get, failing), key=lambda name: min(map(urgency, failing[name]))):
        causes = frozenset(map(shared_cause, failing[name]))
        is_harmless = all(_numbers(each) == Numbers.SAME for each in failing[name])
        groups[Numbers.SAME if is_harmless else name if None in causes else causes].append(name)
    lines = []
    for cause, (first, *others) in groups.items():
        if cause is Numbers.SAME and others:
            lines += _same_numbers([failing[name][0] for name in (first, *others)])
        else:
            lines += fault_lines(cases[first])
            lines += [printable(f"  The same cause in {some_of(others, _MOST_NAMES)}")] if others else []
    return lines


def grouped(checks: Iterable[Checked], key: Callable[[Checked], K]) -> dict[K, list[Checked]]:
    groups: dict[K, list[Checked]] = defaultdict(list)
    for check in checks:
        groups[key(check)].append(check)
    return groups


def urgency(checked: Checked) -> int:
    """Smaller for a failure that should be read sooner."""
    return list(Numbers).index(_numbers(checked))


def _numbers(checked: Checked) -> Numbers:
    return Numbers.NOT_COMPARED if checked.result is None else checked.result.numbers


def shared_cause(checked: Checked) -> object:
    """Equal for the failures of several cases that one change explains. None if there is no telling."""
    result = checked.result
    if result is None:
        return None
    if result.verdict in (Verdict.STRUCTURE, Verdict.SETUP):
        return result.verdict, result.numbers, result.location, tuple(dict.fromkeys(map(_in_general, result.changes)))
    return (result.verdict, result.headline, result.location, result.operation) if result.location else None


def _in_general(change: str) -> str:
    """A change without the indices and sizes that differ from one model to the next."""
    return re.sub(r"(?<=\.)\d+\b", "*", re.sub(r" \[[\d, ]*\]", "", change))


def _same_numbers(checks: Sequence[Checked]) -> list[str]:
    results = [checked.result for checked in checks if checked.result is not None]
    cases: dict[str, dict[str, None]] = defaultdict(dict)
    for result in results:
        for change in result.changes:
            cases[_in_general(change)][result.case] = None
    commonest = sorted(cases, key=lambda change: -len(cases[change]))
    names = [result.case for result in results]
    lines = [
        some_of(names, _MOST_NAMES),
        *shortened([f"{change}, in {counted(len(cases[change]), 'case')}" for change in commonest], _MOST_CHANGES),
        *dict.fromkeys(line for result in results for line in describe_versions(result)),
        "To accept the new structure of these, and no others: goldens record --same-numbers",
    ]
    head = f"{counted(len(names), 'case')}: the structure changed, but the numbers are the same"
    return ["", head, *(printable(f"  {line}") for line in lines)]


def fault_lines(checks: Sequence[Checked]) -> list[str]:
    """The failures of one case. Each cause is given once, in the words of the first lane that met it."""
    failures = [checked for checked in checks if checked.is_fault]
    # That a coarser lane sees no change is no news, and its advice would not work.
    if any(_numbers(checked) == Numbers.CHANGED for checked in failures):
        failures = [checked for checked in failures if _numbers(checked) != Numbers.SAME]
    lines = []
    for first, *others in grouped(failures, cause_of).values():
        lines += ["", printable_lines(first.message)]
        if first.result is not None or names_lane(first):
            if others:
                lines.append(printable(f"  The same in {', '.join(other.label for other in others)}"))
        elif len(others) + 1 < len(checks):
            lines.append(printable(f"  In {', '.join(checked.label for checked in (first, *others))}"))
    return lines


def cause_of(checked: Checked) -> object:
    """Equal for the lanes of a case that fail alike."""
    result = checked.result
    if result is None:
        return checked.message.replace(checked.label, "")
    # Lost precision is a fault of one lane, with a size and a remedy of its own.
    return (
        result.verdict,
        result.numbers,
        result.headline,
        result.culprit,
        checked.label if result.verdict == "precision" else "",
    )


def names_lane(checked: Checked) -> bool:
    return checked.message.startswith(printable(f"{checked.case} ["))
