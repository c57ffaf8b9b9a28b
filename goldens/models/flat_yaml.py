"""Read a YAML file that is one mapping of known keys to numbers and booleans.

This works on the parser's events. A YAML loader would let a repeated key win silently, read `1e-1` as text and `010`
as 8, and build whatever nesting or aliases describe before anyone could refuse it.
"""

import difflib
import re
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from goldens.base.text_files import read_text

MAX_BYTES = 65_536

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SPELLINGS = {
    # No leading zeros, which are octal in YAML 1.1 and decimal in 1.2. At most 18 digits, which fit in an int64.
    int: re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,17})"),
    float: re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?"),
    bool: re.compile("|".join(_TRUTH), re.IGNORECASE | re.ASCII),
}
_WANTED = {int: "a whole number such as 64", float: "a number such as 0.1", bool: "true or false"}
_TAGS = {int: ("int",), float: ("float", "int"), bool: ("bool",)}


class _Fault(Exception):
    """Something is wrong at one place in the file."""

    def __init__(self, event: yaml.Event, message: str) -> None:
        super().__init__(f"line {_line(event)}: {message}")


def read_settings(path: Path, kinds: Mapping[str, type]) -> dict[str, Any]:
    """Return a value for each key of `kinds`, or raise a ValueError that names the file and the key."""
    # PyYAML refuses tabs, and takes a pasted no-break space for a letter. Here both can only separate.
    text = read_text(path, limit=MAX_BYTES).replace("\t", " ").replace("\xa0", " ")
    try:
        settings = _settings(yaml.parse(text, Loader=yaml.SafeLoader), kinds)
    except _Fault as fault:
        raise ValueError(f"{path}, {fault}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The scanner lets chr() and int() raise.
        raise ValueError(f"{path}{_syntax_fault(error, text)}. Write one 'key: value' on each line.") from None
    if not settings:
        raise ValueError(f"{path} is empty. Add a 'key: value' line for each of {', '.join(kinds)}.")
    missing = [key for key in kinds if key not in settings]
    if missing:
        raise ValueError(f"{path}: missing {', '.join(missing)}. Add a 'key: value' line for each.")
    return settings


def _settings(events: Iterator[yaml.Event], kinds: Mapping[str, type]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, value in _pairs(events):
        name = key.value
        if name not in kinds:
            close = difflib.get_close_matches(name[:100].lower(), kinds, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(kinds)}."
            raise _Fault(key, f"unknown key {reprlib.repr(name)}. {hint}")
        if name in settings:
            raise _Fault(key, f"{name} is repeated (first set on line {lines[name]}). Keep one of them.")
        settings[name], lines[name] = _convert(key, value, kinds[name]), _line(key)
    return settings


def _pairs(events: Iterator[yaml.Event]) -> Iterator[tuple[yaml.ScalarEvent, yaml.Event]]:
    """Yield each key and the first event of its value. The caller must stop at a value that is not a scalar."""
    anchors: dict[str | None, yaml.Event] = {}
    events = _noting_anchors(events, anchors)
    seen_mapping = False
    for start in events:
        if not isinstance(start, yaml.NodeEvent) or (isinstance(start, yaml.ScalarEvent) and not start.value):
            continue  # The edge of a stream or a document, or an empty document.
        if seen_mapping:
            raise _Fault(start, "a second YAML document starts here. Keep one config in a file.")
        if not isinstance(start, yaml.MappingStartEvent):
            raise _Fault(start, "expected 'key: value' lines, with a space after each colon.")
        seen_mapping = True
        while not isinstance(key := next(events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise _Fault(key, "a key must be a plain name. Write one 'key: value' on each line.")
            value = next(events)
            if isinstance(value, yaml.AliasEvent):
                if value.anchor not in anchors:
                    raise _Fault(key, f"{reprlib.repr(key.value)} uses an alias that no earlier value defines.")
                value = anchors[value.anchor]
            yield key, value


def _noting_anchors(events: Iterator[yaml.Event], anchors: dict[str | None, yaml.Event]) -> Iterator[yaml.Event]:
    for event in events:
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent) and event.anchor:
            if event.anchor in anchors:  # YAML readers disagree on what this means.
                raise _Fault(event, f"the anchor {reprlib.repr(event.anchor)} is repeated. Rename one of them.")
            anchors[event.anchor] = event
        yield event


def _convert(key: yaml.ScalarEvent, value: yaml.Event, kind: type) -> Any:
    if not isinstance(value, yaml.ScalarEvent):
        found = "a list or a mapping"
    elif not value.value:
        found = "nothing"
    elif value.tag is not None and value.tag.removeprefix("tag:yaml.org,2002:") not in _TAGS[kind]:
        found = f"a value tagged {reprlib.repr(value.tag)}"
    elif not _SPELLINGS[kind].fullmatch(value.value):
        found = reprlib.repr(value.value)
    elif value.style and value.tag is None:
        found = f"the text {reprlib.repr(value.value)}. Remove the quotes"
    else:
        return _TRUTH[value.value.lower()] if kind is bool else kind(value.value)
    raise _Fault(key, f"{key.value} must be {_WANTED[kind]}, not {found}.")


def _syntax_fault(error: Exception, text: str) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return f", line {line}: YAML does not allow the character {text[error.position]!r}"
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        # An unfinished key or quote is only noticed on a later line.
        unfinished = error.context_mark if isinstance(error, yaml.scanner.ScannerError) else None
        return f", line {(unfinished or error.problem_mark).line + 1}: not valid YAML ({str(error.problem)[:100]})"
    return f": not valid YAML ({str(error)[:100]})"


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
