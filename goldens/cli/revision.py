"""A copy of a git revision, and a process that imports the project from one tree only."""

import importlib.util
import io
import os
import sys
import sysconfig
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from goldens.base.errors import GoldenError
from goldens.cli.git import git

_SOURCE_FOLDERS = ("", "src", "lib", "python")
_PACKAGE = Path(__file__).resolve().parents[1]


def extract(root: Path, commit: str, folder: Path) -> None:
    """Write the project as it was at `commit`. Git only reads."""
    with tarfile.open(fileobj=io.BytesIO(git(root, "archive", "--format=tar", commit))) as archive:
        safely: dict[str, Any] = {"filter": "tar"} if hasattr(tarfile, "tar_filter") else {}
        archive.extractall(folder, **safely)
    # An archive omits what is marked export-ignore, as tests often are.
    for line in filter(None, git(root, "ls-tree", "-r", "-z", commit).split(b"\0")):
        description, _, name = os.fsdecode(line).partition("\t")
        mode, _, blob = description.split()
        file = folder / name
        if mode.startswith("100") and not os.path.lexists(file) and file.resolve().is_relative_to(folder):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(git(root, "cat-file", "blob", blob))
    (folder / ".git").mkdir(exist_ok=True)  # Marks the root, as it did in the checkout.


@dataclass(frozen=True)
class Tree:
    """The folder that stands in for the project at `root`: a revision's copy, or the work tree itself."""

    root: Path
    folder: Path

    def search_path(self) -> list[str]:
        """Our sys.path with the project's entries moved here. The project may hold this very package."""
        holder = [str(_PACKAGE.parent)] if self._in_work_tree(_PACKAGE) else []
        return [str(self._moved(Path(entry).resolve())) for entry in [*holder, *sys.path]]

    def enter(self) -> None:
        """In a worker: from now on, take the project's modules and relative paths from this tree."""
        sys.dont_write_bytecode = True
        here = self._moved(Path.cwd().resolve())
        here.mkdir(parents=True, exist_ok=True)
        os.chdir(here)
        if not (self.folder / "src" / "__init__.py").exists():
            sys.path.insert(0, str(self.folder / "src"))
        if self.folder != self.root:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """An editable install may point at the work tree by a finder of its own, which sys.path does not reach."""
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or not (spec.has_location and spec.origin and self._in_work_tree(Path(spec.origin).resolve())):
            return spec
        file = self._moved(Path(spec.origin).resolve())
        if not file.exists():
            raise ModuleNotFoundError(f"{name} is in the work tree, but not in the revision", name=name)
        return importlib.util.spec_from_file_location(name, file)

    def require_own_modules(self) -> None:
        """In a worker: timing other code than this tree's would give a ratio of 1 whatever had changed."""
        for name, module in list(sys.modules.items()):
            origin = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(origin, str) or not os.path.isabs(origin) or name in ("__main__", "__mp_main__"):
                continue
            file = Path(origin).resolve()
            if file.is_relative_to(self.folder) and not _is_installed(file):
                continue
            if self._in_work_tree(file) or ("." not in name and _is_installed(file) and self._holds(name)):
                side = "the work tree" if self.folder == self.root else "the revision"
                raise GoldenError(
                    f"{name} was imported from {file} rather than from {side}, so the timing would mean nothing. "
                    "Install the project with `pip install -e`, and import it without absolute paths."
                )

    def _holds(self, package: str) -> bool:
        return any((self.folder / source / package / "__init__.py").exists() for source in _SOURCE_FOLDERS)

    def _in_work_tree(self, path: Path) -> bool:
        in_copy = self.folder != self.root and path.is_relative_to(self.folder)
        return path.is_relative_to(self.root) and not in_copy and not _is_installed(path)

    def _moved(self, path: Path) -> Path:
        return self.folder / path.relative_to(self.root) if self._in_work_tree(path) else path


def _is_installed(path: Path) -> bool:
    """An environment often sits inside the project."""
    in_library = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
