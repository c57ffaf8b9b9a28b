"""The short text that ends a command."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from goldens.base.wording import counted, printable
from goldens.cli.catalogue import Catalogue
from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked

_NAMES_SHOWN = 4


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def short_path(path: Path) -> str:
    """Relative to the working directory, if it is under it."""
    here = Path.cwd().resolve()
    return printable(str(path.relative_to(here) if path.is_relative_to(here) else path))


def print_problems(catalogue: Catalogue) -> None:
    for line in catalogue.skipped + catalogue.problems:
        print(f"goldens: {printable_lines(line)}", file=sys.stderr)


def problem_count(catalogue: Catalogue) -> str:
    """Follows a command's totals, so that its last line never looks well when the exit status is not."""
    return f"; {counted(len(catalogue.problems), 'problem')} in the test files" if catalogue.problems else ""


def skip_lines(skips: Iterable[tuple[str, str]], noun: str) -> list[str]:
    """One line for each reason, from pairs of case and reason."""
    cases = defaultdict(list)
    for case, reason in skips:
        cases[reason].append(case)
    return [
        printable(f"skipped {counted(len(names), noun)} of {_some(names)}: {reason}") for reason, names in cases.items()
    ]


def check_lines(checks: Sequence[Checked]) -> list[str]:
    """Remarks first and failures last, where the eye lands."""
    cases = defaultdict(list)
    for checked in checks:
        cases[checked.case].append(checked)
    lines = [line for own in cases.values() for line in _remarks(own)]
    lines += skip_lines(((c.case, c.message) for c in checks if c.status == SKIPPED and not _names_lane(c)), "test")
    for own in cases.values():
        lines += _faults(own)
    return lines


def check_totals(checks: Sequence[Checked]) -> str:
    counts = Counter(checked.status for checked in checks)
    words = {PASSED: "passed", FAILED: "failed", ERROR: "could not run", SKIPPED: "skipped"}
    parts = [f"{counts[status]} {word}" for status, word in words.items() if counts[status] or status == PASSED]
    return f"{counted(len({checked.case for checked in checks}), 'case')}: {', '.join(parts)}"


def _some(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct) if len(distinct) <= _NAMES_SHOWN else counted(len(distinct), "case")


def _names_lane(checked: Checked) -> bool:
    return checked.message.startswith(printable(f"{checked.case} ["))


def _remarks(checks: Sequence[Checked]) -> list[str]:
    name = checks[0].case
    passed = [(c.label, c.result) for c in checks if c.status == PASSED and c.result is not None]
    blind = [f"{result.blind} of {result.judged} tensors in {label}" for label, result in passed if result.blind]
    lines = [f"{name}: zeros would pass for {', '.join(blind)}"] if blind else []
    lines += dict.fromkeys(f"{name}: {note}" for _, result in passed for note in result.notes)
    lines += [c.message for c in checks if c.status in (PASSED, SKIPPED) and c.result is None and _names_lane(c)]
    return list(map(printable, lines))


def _faults(checks: Sequence[Checked]) -> list[str]:
    """Each cause once, in the words of the first lane that met it."""
    causes = defaultdict(list)
    for checked in checks:
        if checked.status in (FAILED, ERROR):
            causes[_cause(checked)].append(checked)
    lines = []
    for first, *others in causes.values():
        lines += ["", printable_lines(first.message)]
        if first.result is not None or _names_lane(first):
            if others:
                lines.append(printable(f"  The same in {', '.join(other.label for other in others)}"))
        elif len(others) + 1 < len(checks):
            lines.append(printable(f"  In {', '.join(checked.label for checked in (first, *others))}"))
    return lines


def _cause(checked: Checked) -> object:
    result = checked.result
    if result is None:
        return checked.message.replace(checked.label, "")
    # Lost precision is a fault of one lane, with a size and a remedy of its own.
    return (result.verdict, result.culprit, checked.label if result.verdict == "precision" else "")
