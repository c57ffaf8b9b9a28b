"""Read a YAML file that is one mapping of known keys to numbers and booleans.

This works on the nodes that PyYAML composes. A full loader would let a repeated key win silently, and would read
`1e-1` as text and `010` as 8. An alias is only a second reference to a node, so it is never expanded.
"""

import difflib
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from goldens.base.text_files import read_text

MAX_CHARACTERS = 65_536

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SPELLINGS = {
    # No leading zeros, which are octal in YAML 1.1 and decimal in 1.2. At most 18 digits, which fit in an int64.
    int: re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,17})"),
    float: re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?"),
    bool: re.compile("|".join(_TRUTH), re.IGNORECASE | re.ASCII),
}
_WANTED = {int: "a whole number such as 64", float: "a number such as 0.1", bool: "true or false"}
_TAGS = {int: ("int",), float: ("float", "int"), bool: ("bool",)}
_ADVICE = "Write one 'key: value' on each line."


class _Loader(yaml.BaseLoader):
    """Gives a value a tag only if the file does."""

    DEFAULT_SCALAR_TAG = ""  # type: ignore[misc]  # The stubs call it final, but the resolver reads it from self.


class _Fault(Exception):
    """Something is wrong at one place in the file."""

    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {_line(node)}: {message}")


def read_settings(path: Path, kinds: Mapping[str, type]) -> dict[str, Any]:
    """Return a value for each key of `kinds`, or raise a ValueError that names the file and the fault."""
    documents = _documents(path)
    try:
        settings = _settings(documents, kinds) if documents else {}
    except _Fault as fault:
        raise ValueError(f"{path}, {fault}") from None
    if not settings:
        raise ValueError(f"{path} is empty. Add a 'key: value' line for each of {', '.join(kinds)}.")
    missing = [key for key in kinds if key not in settings]
    if missing:
        raise ValueError(f"{path}: missing {', '.join(missing)}. Add a 'key: value' line for each.")
    return settings


def _documents(path: Path) -> list[yaml.Node]:
    """Return the file's YAML documents, without empty ones such as follow a closing `---`."""
    # PyYAML refuses tabs, and takes a pasted no-break space for a letter. Here both can only separate.
    text = read_text(path, limit=MAX_CHARACTERS).replace("\t", " ").replace("\xa0", " ")
    try:
        return [document for document in yaml.compose_all(text, _Loader) if document.value != ""]
    except RecursionError:
        raise ValueError(f"{path} has deeply nested lists or mappings. {_ADVICE}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The scanner lets chr() and int() raise.
        raise ValueError(f"{path}{_syntax_fault(error, text)}. {_ADVICE}") from None


def _settings(documents: list[yaml.Node], kinds: Mapping[str, type]) -> dict[str, Any]:
    if not isinstance(documents[0], yaml.MappingNode):
        raise _Fault(documents[0], "expected 'key: value' lines, with a space after each colon.")
    if len(documents) > 1:
        raise _Fault(documents[1], "a second YAML document starts here. Keep one config in a file.")
    settings: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, value in documents[0].value:
        if not isinstance(key, yaml.ScalarNode):
            raise _Fault(key, f"a key must be a plain name. {_ADVICE}")
        name = key.value
        if name not in kinds:
            close = difflib.get_close_matches(name[:100].lower(), kinds, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(kinds)}."
            raise _Fault(key, f"unknown key {reprlib.repr(name)}. {hint}")
        if name in settings:
            raise _Fault(key, f"{name} is repeated (first set on line {lines[name]}). Keep one of them.")
        settings[name], lines[name] = _convert(key, value, kinds[name]), _line(key)
    return settings


def _convert(key: yaml.ScalarNode, value: yaml.Node, kind: type) -> Any:
    if not isinstance(value, yaml.ScalarNode):
        found = "a list or a mapping"
    elif not value.value:
        found = "nothing"
    elif value.tag and value.tag.removeprefix("tag:yaml.org,2002:") not in _TAGS[kind]:
        found = f"a value tagged {reprlib.repr(value.tag)}"
    elif not _SPELLINGS[kind].fullmatch(value.value):
        found = reprlib.repr(value.value)
    elif value.style and not value.tag:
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
        index = (unfinished or error.problem_mark).line
        source = "".join(text.splitlines()[index : index + 1])
        problem = error.problem
        if isinstance(error, yaml.composer.ComposerError) and error.context:  # It names the repeated anchor.
            problem = error.context.partition(";")[0]
        return f", line {index + 1}: {source[:40]!r} is not valid YAML ({str(problem)[:100]})"
    return f": not valid YAML ({str(error)[:100]})"


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
