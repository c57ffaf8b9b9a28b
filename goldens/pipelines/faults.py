"""How the checks fail, and how they read their arguments."""

from collections.abc import Collection, Iterable
from numbers import Integral


class PipelineFault(AssertionError):
    """A fault in the user's data or task. `check` is its name in `allow=`, or None if it cannot be allowed."""

    def __init__(self, message: str, check: str | None = None) -> None:
        super().__init__(message if check is None else f'{message}\nIf this is intended, pass allow=["{check}"].')
        self.check = check


def enabled_checks(known: Collection[str], allow: str | Iterable[str]) -> frozenset[str]:
    allowed = [allow] if isinstance(allow, str) else list(allow)
    for name in allowed:
        if name not in known:
            raise ValueError(f"allow= names the unknown check {name!r}. The checks are: {', '.join(known)}.")
    return frozenset(known).difference(allowed)


def require_integers(minimum: int, **values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def describe_error(error: BaseException) -> str:
    # A worker's error carries its whole traceback as the message, and ends with the original line.
    lines = str(error).strip().splitlines()
    if "Original Traceback (most recent call last):" in lines:
        return lines[-1]
    return f"{type(error).__name__}: {error}"
