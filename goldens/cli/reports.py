"""The --json, --html and --junit files of the commands. This module imports nothing heavy."""

import argparse
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from goldens.base.errors import GoldenError
from goldens.harness.report_files import discard_report, write_report

T = TypeVar("T")

STDOUT = "-"
_SUFFIXES = {"json": (".json",), "html": (".html", ".htm"), "junit": (".xml",)}


def add_arguments(parser: argparse.ArgumentParser, junit: bool = True) -> None:
    parser.add_argument("--html", metavar="FILE", help="write the results as one page")
    parser.add_argument(
        "--json",
        nargs="?",
        const=STDOUT,
        type=_json_file,
        metavar="FILE.json",
        help="write the results as JSON, to stdout if no file is named",
    )
    if junit:
        parser.add_argument("--junit", metavar="FILE", help="write the results as JUnit XML")


def files_of(options: argparse.Namespace) -> dict[str, str]:
    """The file of each kind of report that was asked for."""
    return {kind: file for kind in _SUFFIXES if (file := getattr(options, kind, None))}


def discard_early(arguments: Sequence[str]) -> None:
    """Remove old reports before anything can fail, even the arguments or the import of torch.

    Only a file with a report's usual ending is removed here. Any other word may be a case's name, given by mistake.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", nargs="?", const="yes")
    for kind in _SUFFIXES:
        parser.add_argument(f"--{kind}", nargs="?")
    options, _ = parser.parse_known_args(arguments)
    for kind, file in files_of(options).items():
        if not options.help and file.lower().endswith(_SUFFIXES[kind]):
            with suppress(GoldenError):  # `prepare` reports it.
                discard_report(file)


def prepare(files: dict[str, str], cases: Collection[str]) -> None:
    """Refuse files that cannot take a report, and remove the old reports."""
    if len(set(files.values())) < len(files):
        raise GoldenError("Two reports would go to the same place. Give each a file of its own.")
    for file in files.values():
        if any(name == file or name.startswith(f"{file}.") for name in cases):
            raise GoldenError(f"{file!r} is a case, so no report is written there. Name cases before the options.")
    for file in set(files.values()) - {STDOUT}:
        discard_report(file)


def print_beside(files: dict[str, str], text: object) -> None:
    """Print a command's own words, where they do not mix with a report."""
    print(text, file=sys.stderr if STDOUT in files.values() else sys.stdout)


def write(files: dict[str, str], renderers: Mapping[str, Callable[[T], str]], results: T) -> None:
    """Write every report that can be written, and then raise GoldenError if one could not."""
    errors = []
    for kind, file in files.items():
        text = renderers[kind](results)
        try:
            if file == STDOUT:
                print(text.rstrip("\n"))
            else:
                write_report(file, text)
        except GoldenError as error:
            errors.append(str(error))
    if errors:
        raise GoldenError("\n".join(errors))


def _json_file(text: str) -> str:
    if text != STDOUT and not text.lower().endswith(".json"):
        raise argparse.ArgumentTypeError(
            f"{text!r} does not end in .json. If it is a case, name it first: goldens check CASE --json"
        )
    return text
