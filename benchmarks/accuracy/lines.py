"""Measures how often a failure names the line that was edited. It needs transformers.

    python -m benchmarks.accuracy.lines [ARCHITECTURE ...]

Each edit in source_edits.py is made to a function of transformers, in memory. Every other edit comes with two harmless
rewrites of other lines. The exit status is 1 if fewer than 90% are placed within one line.
"""

import argparse
import gc
import inspect
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import torch
import transformers

import goldens
from benchmarks.accuracy.source_edits import EDITS, HALF, REWRITES, Edit
from benchmarks.accuracy.survey_models import ARCHITECTURES


@contextmanager
def edited(module: ModuleType, edits: Sequence[Edit], file: Path) -> Iterator[list[int]]:
    """Swap in the edited functions, whose source is written to `file`. Gives the line of each edit."""
    lines, numbers = inspect.getsource(module).splitlines(), []
    # Decorators hide some of the functions from the module's attributes.
    defined = [f for f in gc.get_objects() if type(f) is FunctionType and f.__code__.co_filename == module.__file__]
    functions = {edit.function: next(f for f in defined if f.__qualname__ == edit.function) for edit in edits}
    for edit in edits:
        body, first = inspect.getsourcelines(functions[edit.function])
        matches = [first + offset for offset, text in enumerate(body) if edit.old in text]
        if not matches:
            sys.exit(f"transformers {transformers.__version__} has no {edit.old!r} in {edit.function}")
        numbers.append(matches[0])
        lines[matches[0] - 1] = lines[matches[0] - 1].replace(edit.old, edit.new, 1)
    file.write_text("\n".join(lines), encoding="utf-8")
    compiled = compile("\n".join(lines), str(file), "exec")
    with ExitStack() as stack:
        for name, function in functions.items():
            code = compiled
            for part in name.split("."):
                code = next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == part)
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        yield numbers


def grade(location: str | None, file: Path, line: int) -> str:
    if location is None:
        return "no line"
    path, _, number = location.rpartition(":")
    distance = abs(int(number) - line) if Path(path).resolve() == file.resolve() else 2
    return ("exact", "one off", "wrong")[min(distance, 2)]


def score(names: Sequence[str], folder: Path) -> int:
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        architecture, path = ARCHITECTURES[name], folder / f"{name}.h5"
        module = sys.modules[getattr(transformers, name).__module__]
        dtypes = [torch.float64, torch.float32, torch.float16]
        case = goldens.Case(name, architecture.builder("eager"), architecture.inputs, dtypes=dtypes)
        goldens.record(case, path)
        with edited(module, REWRITES[name], folder / f"{name}.py"):
            for dtype in dtypes:
                if not (result := goldens.check(case, path, dtype=dtype)):
                    sys.exit(f"The rewrites alone fail:\n{result}")
        for index, edit in enumerate(EDITS[name]):
            file, rewrites = folder / f"{name}_{index}.py", REWRITES[name] * (index % 2)
            with edited(module, [edit, *rewrites], file) as (line, *_):
                result = goldens.check(case, path, dtype=torch.float16 if edit.kind == HALF else torch.float64)
            mark = "not caught" if result.ok else grade(result.location, file, line)
            for group in ("all", edit.kind, *["with rewrites"] * bool(rewrites)):
                tallies[group][mark] += 1
            doubt = ", said to be uncertain" * bool(result.source and result.source.doubt)
            print(f"{name} {edit.function}: {edit.new}: {mark}{doubt} ({result.operation})", flush=True)
            if mark not in ("exact", "one off"):
                print(f"  The edit is on line {line}.", *str(result).splitlines()[:6], sep="\n  ")
    for group, tally in tallies.items():
        print(f"{group}: {tally['exact'] + tally['one off']} of {tally.total()} within one line; {dict(tally)}")
    return int(tallies["all"]["exact"] + tallies["all"]["one off"] < 0.9 * tallies["all"].total())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help=f"only these of {', '.join(EDITS)}")
    names = parser.parse_args().names or list(EDITS)
    if not set(names) <= set(EDITS):
        parser.error(f"the architectures are {', '.join(EDITS)}")
    with tempfile.TemporaryDirectory() as scratch:
        return score(names, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
