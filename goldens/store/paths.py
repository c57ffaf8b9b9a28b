"""Where goldens live."""

import hashlib
import re
import unicodedata
from pathlib import Path

ROOT_MARKERS = ("setup.py", "pyproject.toml", ".git")
FUNCTION_SUFFIX = ".pytest.h5"
"""Ends the name of a golden that belongs to a pytest function."""


def is_root(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in ROOT_MARKERS)


def project_root(folder: Path) -> Path:
    folder = folder.resolve()
    return next((candidate for candidate in (folder, *folder.parents) if is_root(candidate)), folder)


def goldens_folder(root: Path) -> Path:
    return root / "data" / "goldens"


def file_stem(name: str, shown: str | None = None) -> str:
    """A file name for a case: readable, safe on every file system, and different for names that merely look alike.

    The readable part comes from `shown`, by default the whole name.
    """
    name = unicodedata.normalize("NFC", name)
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", unicodedata.normalize("NFC", shown or name)).strip("-")[:60] or "case"
    return f"{readable}-{hashlib.sha256(name.encode('utf-8', 'surrogatepass')).hexdigest()[:8]}"


def golden_path(name: str, test_file: Path) -> Path:
    return goldens_folder(project_root(test_file.resolve().parent)) / f"{file_stem(name)}.h5"


def function_golden_name(node_id: str) -> str:
    """The file name of a pytest function's golden, from a name such as "tests/test_net.py::test_wide[16]"."""
    return f"{file_stem(node_id, node_id.partition('::')[2])}{FUNCTION_SUFFIX}"


def function_golden_path(node_id: str, test_file: Path) -> Path:
    return golden_path(node_id, test_file).with_name(function_golden_name(node_id))
