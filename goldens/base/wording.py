"""Small pieces of wording that every message shares, and the advice on how to record."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

_JOINERS = "\u200c\u200d"  # Invisible, but part of the spelling in Persian and in Indian scripts.


def printable(text: str) -> str:
    """Escape the characters in a user's text that would break a line or drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in _JOINERS else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """As `printable`, but line breaks stay."""
    return "\n".join(map(printable, text.split("\n")))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def module_label(name: str) -> str:
    return f"module {name}" if name[:1].isdigit() else name or "the top module"


class Advice(Protocol):
    """Says how to record a case. That depends on how its check was started."""

    def record(self, name: str, flags: Sequence[str]) -> str:
        """`flags` are those of `goldens record`, such as ["--calibrate", "cuda"]."""


@dataclass(frozen=True)
class CommandAdvice:
    """For a GoldenCase under unittest or a command. `file` is given if the commands would not find it alone."""

    file: str | None = None

    def record(self, name: str, flags: Sequence[str]) -> str:
        target = f"{self.file}::{name}" if self.file else name
        return shlex.join(["goldens", "record", *flags, *(["--"] if target.startswith("-") else []), target])


@dataclass(frozen=True)
class PytestAdvice:
    """For a test under pytest, where the model may depend on fixtures."""

    node_id: str
    program: tuple[str, ...] = ("pytest",)

    def record(self, name: str, flags: Sequence[str]) -> str:
        options = [f"--goldens-{flag}" + (f"={value}" if value else "") for flag, value in _with_values(flags).items()]
        return shlex.join([*self.program, "--goldens-record", *options, self.node_id])


@dataclass(frozen=True)
class FunctionAdvice:
    """For `goldens.check` and `goldens.record`, whose cases no command can find."""

    path: str
    case: str = "case"
    """The expression for the case that owns the golden."""
    dtypes: tuple[str, ...] = ()
    """The dtypes to record, if they are not the case's own."""

    def record(self, name: str, flags: Sequence[str]) -> str:
        dtypes = [f"dtypes=[{', '.join(self.dtypes)}]"] if self.dtypes else []
        options = [f"{flag.replace('-', '_')}={value or True!r}" for flag, value in _with_values(flags).items()]
        return f"goldens.record({', '.join([self.case, repr(self.path), *dtypes, *options])})"


_advice: ContextVar[Advice | None] = ContextVar("advice", default=None)


def current_advice() -> Advice | None:
    return _advice.get()


@contextmanager
def advising(advice: Advice | None) -> Iterator[None]:
    """Use `advice` in the messages that are built inside the block. The outermost block wins: it started the work."""
    token = _advice.set(_advice.get() or advice)
    try:
        yield
    finally:
        _advice.reset(token)


def record_command(name: str, *flags: str) -> str:
    """What to run to record this case, and no other."""
    return (_advice.get() or CommandAdvice()).record(name, flags)


def _with_values(flags: Sequence[str]) -> dict[str, str | None]:
    """Turn ["--calibrate", "cuda", "--force"] into {"calibrate": "cuda", "force": None}."""
    return {
        flag.removeprefix("--"): None if following.startswith("--") else following
        for flag, following in zip(flags, [*flags[1:], "--"], strict=False)
        if flag.startswith("--")
    }


def shortened(lines: Sequence[str], limit: int | None) -> list[str]:
    if limit is None or len(lines) <= limit + 1:  # One more line takes no more room than its count.
        return list(lines)
    return [*lines[:limit], f"... {len(lines) - limit} more"]


def some_of(names: Sequence[str], most: int) -> str:
    """The first few names, and how many more there are."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed
