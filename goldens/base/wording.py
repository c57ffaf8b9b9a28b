"""Small pieces of wording that every message shares."""

import shlex

_JOINERS = "\u200c\u200d"  # Invisible, but part of the spelling in Persian and in Indian scripts.


def printable(text: str) -> str:
    """Users' names must not break a line or drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in _JOINERS else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def record_command(name: str, *flags: str) -> str:
    return shlex.join(["goldens", "record", *flags, *(["--"] if name.startswith("-") else []), name])


def module_label(name: str) -> str:
    return f"module {name}" if name[:1].isdigit() else name or "the top module"
