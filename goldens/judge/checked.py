"""How one test ended, as plain data."""

from dataclasses import dataclass

from goldens.base.enums import TextEnum
from goldens.judge.outcome import Outcome


class Status(TextEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    ERROR = "error"
    """Nothing could be compared."""


PASSED, FAILED, SKIPPED, ERROR = Status.PASSED, Status.FAILED, Status.SKIPPED, Status.ERROR


@dataclass(frozen=True)
class Checked:
    """`result` is None for a skip, an error and a timing test."""

    case: str
    label: str
    status: Status
    message: str
    result: Outcome | None = None

    @property
    def is_fault(self) -> bool:
        """Whether it failed or could not run."""
        return self.status in (FAILED, ERROR)
