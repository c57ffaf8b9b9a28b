"""Tells whether a golden that no known case owns is an orphan, or may still be read by other code."""

import ast
import fnmatch
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from goldens.base.errors import GoldenError
from goldens.cli.definitions import may_define_elsewhere
from goldens.harness.declared_verbs import short_path
from goldens.harness.discovery.files import own_files
from goldens.store.files import load
from goldens.store.paths import file_stem, function_golden_name

_TEXT = (".py", ".ipynb", ".sh", ".toml", ".yaml", ".yml", ".json", ".cfg", ".ini")
_MOST_BYTES = 2**22
"""A larger file holds data."""
_MAY_HOLD_CASES = re.compile(r"golden|Case\b|def (inputs|loop)\b")
_PLAIN_CALL = re.compile(r"\bgoldens\.(check|record)\b|\bfrom goldens import (\([^)]*|.*)\b(check|record)\b|goldens as")


def reasons_to_keep(goldens: Collection[Path], root: Path, test_files: Collection[Path]) -> dict[Path, str]:
    """Why each of these goldens may be in use. Those that are left out are orphans."""
    names = {golden: _case_name(golden) for golden in goldens}
    reasons = {golden: "its name was not made by a test" for golden, name in names.items() if name is None}
    for source in _sources(root, set(test_files)) if len(reasons) < len(names) else ():
        for golden, name in names.items():
            if name is not None and golden not in reasons and source.may_use(golden, name):
                reasons[golden] = f"{short_path(source.file)} may use it"
    return reasons


def _case_name(golden: Path) -> str | None:
    """The name of the class or function that the file is named after. None if someone chose the file's name."""
    names = [golden.stem.rpartition("-")[0]]  # This serves for a file that cannot be read, such as an LFS pointer.
    with suppress(GoldenError):
        names.append(load(golden).name)
    return next((name for name in names if golden.name in (f"{file_stem(name)}.h5", function_golden_name(name))), None)


@dataclass(frozen=True)
class _Source:
    file: Path
    text: str
    is_test: bool

    def may_use(self, golden: Path, name: str) -> bool:
        if golden.name.partition(".")[0] in self.text:
            return True
        base = name.partition("[")[0]  # Without its variant.
        is_its_file = self.file.as_posix().endswith(f"/{name.partition('::')[0]}") if "::" in base else self.is_test
        if is_its_file and may_define_elsewhere(self._nodes[0], name):
            return True
        if base in self._classes and not self.is_test:
            return True
        if not _PLAIN_CALL.search(self.text):
            return False
        patterns = (text.rpartition("/")[2] for text in self._strings if text.endswith(".h5") or text.startswith(base))
        return name in self._strings or any(fnmatch.fnmatchcase(golden.name, pattern) for pattern in patterns)

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        """The whole module first."""
        with suppress(SyntaxError, ValueError):
            if self.file.suffix == ".py" and (self.is_test or _MAY_HOLD_CASES.search(self.text)):
                return list(ast.walk(ast.parse(self.text)))
        return [ast.parse("")]

    @cached_property
    def _strings(self) -> set[str]:
        return {node.value for node in self._nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}

    @cached_property
    def _classes(self) -> set[str]:
        """The names that its classes would have as cases."""
        classes = [node for node in self._nodes if isinstance(node, ast.ClassDef)]
        given = [word.value for node in classes for word in node.keywords if word.arg == "name"]
        return {node.name for node in classes} | {str(node.value) for node in given if isinstance(node, ast.Constant)}


def _sources(root: Path, test_files: set[Path]) -> Iterator[_Source]:
    for file in own_files(root):
        with suppress(OSError):
            if file.suffix in _TEXT and file.is_file() and file.stat().st_size <= _MOST_BYTES:
                yield _Source(file, file.read_text("utf-8-sig", "replace"), file in test_files)
