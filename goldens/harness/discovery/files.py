"""Finds and imports test files. Discovery and the ranks of a parallel run both import them here."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from goldens.store.paths import is_root, project_root

_NOT_SOURCE = frozenset({"__pycache__", "node_modules", "site-packages", "build", "dist"})
_DECLARES_TESTS = re.compile(rb"^(def load_tests\b|class \w+\([^)]*Case\b)", re.MULTILINE)


def import_file(file: Path, name: str) -> ModuleType:
    """Import a file as `name`. If that name does not lead to it, as for a script, load it under a private name."""
    if name != "__main__" and _file_of(name) == file.resolve():
        return importlib.import_module(name)
    private = f"goldens_case_{hashlib.sha256(os.fsencode(file)).hexdigest()[:16]}"
    if private not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(private, file)
        module = sys.modules[private] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[private]
            raise
    return sys.modules[private]


def import_test_file(file: Path, root: Path) -> ModuleType:
    """Import a file under the name that unittest and pytest give it, with the root importable as under `python -m`."""
    top = import_folder(file)
    for folder in (root, top):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    source = root / "src"
    if source.is_dir() and not (source / "__init__.py").exists() and str(source) not in sys.path:
        sys.path.append(str(source))  # Last, so that an installed copy wins, as it does under unittest.
    name = ".".join(file.relative_to(top).with_suffix("").parts).removesuffix(".__init__")
    if (taken := _file_of(name)) not in (None, file.resolve()):
        raise ImportError(f"the module name {name} is taken by {taken}. Rename one, or add __init__.py files")
    return import_file(file, name)


def import_folder(file: Path) -> Path:
    """The folder above the file's outermost package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def find_test_files(root: Path) -> Iterator[Path]:
    """The files that the commands import. As for unittest, a package's __init__.py may hold tests too."""
    for folder, names in _own_folders(root):
        files = [Path(folder, name) for name in sorted(names) if is_test_name(name)]
        yield from files
        package = Path(folder, "__init__.py")
        if package.name in names and (files or _DECLARES_TESTS.search(package.read_bytes())):
            yield package


def own_files(root: Path) -> Iterator[Path]:
    """Every file of the project, apart from environments, builds and other projects."""
    return (Path(folder, name) for folder, names in _own_folders(root) for name in sorted(names))


def _own_folders(root: Path) -> Iterator[tuple[str, list[str]]]:
    for folder, children, names in os.walk(root):
        children[:] = sorted(child for child in children if _holds_own_source(Path(folder, child)))
        yield folder, names


def is_found_by_commands(file: Path) -> bool:
    """Whether a command that runs in the working directory imports this file without being told to."""
    root = project_root(Path.cwd())
    folders = takewhile(lambda folder: folder != root, file.parents)
    return file.is_relative_to(root) and is_test_name(file.name) and all(map(_holds_own_source, folders))


def _file_of(name: str) -> Path | None:
    """The file that importing `name` gives."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        try:
            origin = getattr(importlib.util.find_spec(name), "origin", None)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # One of its packages failed to import something else.
                raise
            return None
    return Path(origin).resolve() if origin else None


def is_test_name(name: str) -> bool:
    return name.endswith("_test.py") or (name.startswith("test") and name.endswith(".py"))


def _holds_own_source(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return not (folder.name.startswith(".") or folder.name in _NOT_SOURCE or is_environment or is_root(folder))
