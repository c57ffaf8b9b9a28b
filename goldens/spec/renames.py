"""Maps from old names to new ones, as in `renamed={"fc1": "up"}`.

An entry applies to the name that it gives and to every name inside it. `*` stands for one part of a name, and the
empty name is the top module.
"""

from collections.abc import Mapping, Sequence

Renames = Mapping[str, str]


def parts_of(name: str) -> list[str]:
    return name.split(".") if name else []


def entry_for(renames: Renames, name: str) -> str | None:
    """The most specific old name that applies to `name`, if any does."""
    parts = parts_of(name)

    def applies(old: list[str]) -> bool:
        return len(old) <= len(parts) and all(word in ("*", part) for word, part in zip(old, parts, strict=False))

    entries = [old for old in renames if applies(parts_of(old))]
    return max(entries, key=lambda old: (len(parts_of(old)), -parts_of(old).count("*")), default=None)


def new_name(renames: Renames, name: str) -> str:
    entry = entry_for(renames, name)
    if entry is None:
        return name
    old, parts = parts_of(entry), parts_of(name)
    matched = iter([part for word, part in zip(old, parts, strict=False) if word == "*"])
    return ".".join(
        [*(next(matched) if word == "*" else word for word in parts_of(renames[entry])), *parts[len(old) :]]
    )


def is_valid(renames: object) -> bool:
    def valid(old: object, new: object) -> bool:
        if not isinstance(old, str) or not isinstance(new, str):
            return False
        return parts_of(old).count("*") == parts_of(new).count("*") and all([*parts_of(old), *parts_of(new)])

    return isinstance(renames, Mapping) and all(valid(old, new) for old, new in renames.items())


def pending(declared: Renames, applied: Sequence[Renames]) -> dict[str, str]:
    """The entries of a case's `renamed=` that its golden has not taken in. `applied` lists what it has, oldest first.

    The names alone cannot tell: after {"1": "2", "2": "3"} the golden still has a module "2".
    """
    if applied and declared.items() <= applied[-1].items():
        return {}
    waiting = dict(declared)
    for earlier in reversed(applied):
        if not earlier.items() <= waiting.items():
            break
        waiting = {old: new for old, new in waiting.items() if old not in earlier}
    return waiting
