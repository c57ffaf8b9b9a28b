"""How one test ended, as plain data."""

from dataclasses import dataclass

from goldens.judge.outcome import Outcome

PASSED, FAILED, SKIPPED, ERROR = "passed", "failed", "skipped", "error"


@dataclass(frozen=True)
class Checked:
    """`result` is None for a skip, an error and a timing test."""

    case: str
    label: str
    status: str
    message: str
    result: Outcome | None = None
