"""Nothing that a release offered is lost: names, arguments, attributes, flags and JSON fields.

`public_interface.txt` lists them, one to a line. Add what is new with `python -m suite.unit.test_public_interface`.
Change a line only with an upgrade step in the changelog.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import goldens
from goldens.__main__ import COMMANDS, main
from goldens.judge.checked import FAILED, Checked
from goldens.report.data import as_json
from suite.unit.support.folders import WIDE, small_case, small_net

LISTING = Path(__file__).with_name("public_interface.txt")
PACKAGES = ("goldens", "goldens.distributed", "goldens.export", "goldens.models", "goldens.pipelines")
RESULT_ATTRIBUTES = ("ok", "verdict", "culprit", "location", "operation", "step", "stage")


def arguments_of(label, function):
    with contextlib.suppress(ValueError):  # An exception class has no signature.
        for position, (name, argument) in enumerate(inspect.signature(function).parameters.items()):
            place = f" at {position}" if argument.kind is argument.POSITIONAL_OR_KEYWORD else ""
            plain = isinstance(argument.default, str | int | float | tuple | None)
            default = "" if argument.default is argument.empty else f"={argument.default!r}" if plain else "=..."
            yield f"{label}({name}){place}"  # An argument that was required may gain a default.
            yield f"{label}({name}{default}){place}"


def members_of(label, cls):
    if dataclasses.is_dataclass(cls):
        yield from (f"{label}.{field.name}" for field in dataclasses.fields(cls))
    if issubclass(cls, goldens.GoldenError):
        yield f"{label} is a GoldenError"
    # The methods of a case and of a parallel run are the library's own business.
    if cls is not goldens.Case and not label.startswith("goldens.distributed"):
        ours = [base for base in cls.__mro__ if base.__module__.startswith("goldens")]
        for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
            yield f"{label}.{name}"
            if callable(getattr(cls, name)):
                yield from arguments_of(f"{label}.{name}", getattr(cls, name))


def python_names():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            label, value = f"{package.__name__}.{name}", getattr(package, name)
            yield label
            if callable(value) and not (isinstance(value, type) and issubclass(value, unittest.TestCase)):
                yield from arguments_of(label, value)
            if isinstance(value, type):
                yield from members_of(label, value)


def class_keywords():
    for name, value in {"variants": {"a": 1}, "backends": [], "parallel": [], "name": "Named"}.items():
        type("Base", (goldens.GoldenCase,), {}, **{name: value})
        yield f"class keyword {name}"


def flags():
    for command in COMMANDS:
        parse = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
        with parse as parse_args, contextlib.suppress(SystemExit):
            main([command])
        parser = parse_args.call_args.args[0]
        yield from (f"goldens {flag}" for action in parser._actions for flag in action.option_strings)
        for action in parser._subparsers._group_actions[0].choices[command]._actions:
            yield from (f"goldens {command} {flag}" for flag in action.option_strings or [f"<{action.dest}>"])


def fields_of(value, path):
    if isinstance(value, dict):
        for name, child in value.items():
            yield f"{path}.{name}"
            yield from fields_of(child, f"{path}.{name}")
    elif isinstance(value, list) and value:
        yield from fields_of(value[0], f"{path}[]")


def results():
    with tempfile.TemporaryDirectory() as folder:
        recording = goldens.record(small_case(), Path(folder, "small.h5"), WIDE)
        result = goldens.check(small_case(lambda: small_net(eps=1e-3)), Path(folder, "small.h5"))
    yield from (f"result.{name}" for name in RESULT_ATTRIBUTES if hasattr(result, name))
    yield f"recording.status == {str(recording.status)!r}"
    yield from fields_of(json.loads(as_json([Checked("Small", "cpu fp32", FAILED, str(result), result)])), "json")


def interface():
    return {*python_names(), *class_keywords(), *flags(), *results()}


class PublicInterface(unittest.TestCase):
    def test_nothing_that_was_released_is_lost(self):
        self.assertEqual(set(LISTING.read_text().splitlines()) - interface(), set())


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in sorted(interface() | set(LISTING.read_text().splitlines()))))
