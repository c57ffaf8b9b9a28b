"""Reads and writes named arrays: .safetensors, .npz, .npy and folders of .npy files. Reading runs no code."""

import importlib
import math
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from types import ModuleType
from typing import IO, Any

import numpy as np

from goldens.base.errors import GoldenError, Unavailable
from goldens.base.whole_files import replacing

MOST_BYTES = 8 << 30
"""The most that a port's file may hold, once it is unpacked."""
_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt")
_FORMATS = "Save the tensors as .safetensors, as .npz or as a folder of .npy files."
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, TokenError, SyntaxError, RuntimeError, OverflowError)


def read_arrays(path: Path) -> dict[str, Any]:
    """The arrays in a file or a folder, by name."""
    try:
        if path.is_dir():
            return _read_folder(path)
        with path.open("rb") as file:
            start = file.read(9)
        suffix = path.suffix.lower()
        if suffix in _PICKLES or (re.match(rb"\x80[\x02-\x05]", start) and not start.endswith(b"{")):
            raise _pickle(path)
        _check_size(path, path.stat().st_size)
        if suffix == ".safetensors":
            return _read_safetensors(path)
        if suffix == ".npz":
            return _read_archive(path)
        if suffix == ".npy":
            return {path.stem: _read_file(path)}
    except OSError as error:
        raise GoldenError(f"{path} could not be read: {error.strerror or error}. Check the path.") from None
    except _DAMAGE as error:
        raise _damaged(path, error) from None
    raise GoldenError(f"{path} is not a kind of file that goldens reads. {_FORMATS}")


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in (".safetensors", ".npz"):
        raise GoldenError(f"{path} is not a kind of file that goldens writes. End its name in .safetensors or .npz.")


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write the whole file or none of it."""
    check_writable(path)
    library = _safetensors("safetensors.numpy") if path.suffix.lower() == ".safetensors" else None
    with replacing(path) as file:
        if library:
            file.write(library.save(dict(arrays)))
        else:
            np.savez(file, **arrays)  # type: ignore[arg-type]


def _read_safetensors(path: Path) -> dict[str, Any]:
    library = _safetensors("safetensors")
    try:
        with library.safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in sorted(file.keys(), key=_by_number)}
    except library.SafetensorError as error:
        raise _damaged(path, error) from None


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        _check_size(path, sum(member.file_size for member in members))
        if any(member.filename.endswith(".pkl") for member in members):
            raise _pickle(path)
        found = {}
        for member in members:
            with archive.open(member) as file:
                found[member.filename.removesuffix(".npy")] = _read_array(path, file, member.file_size)
        return found


def _read_folder(path: Path) -> dict[str, np.ndarray]:
    files = {file.relative_to(path).as_posix().removesuffix(".npy"): file for file in path.rglob("*.npy")}
    if not files:
        raise GoldenError(f"{path} holds no .npy file. {_FORMATS}")
    _check_size(path, sum(file.stat().st_size for file in files.values()))
    return {name: _read_file(files[name]) for name in sorted(files, key=_by_number)}


def _read_file(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return _read_array(path, file, path.stat().st_size)
    except _DAMAGE as error:
        raise _damaged(path, error) from None


def _read_array(path: Path, file: IO[bytes], size: int) -> np.ndarray:
    """Read one .npy. Its header is checked first, since NumPy would allocate whatever it claims."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (
        np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    )(file)
    if dtype.hasobject:
        raise _pickle(path)
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"an array of the shape {list(shape)} does not fit in its {size:,} bytes")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _by_number(name: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise GoldenError(
            f"{path} holds {size:,} bytes, and the limit is {MOST_BYTES >> 30} GiB. "
            "Save fewer tensors, or give the case a smaller input."
        )


def _safetensors(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Unavailable("A .safetensors file needs a library: pip install safetensors. Or use .npz.") from None


def _pickle(path: Path) -> GoldenError:
    return GoldenError(f"{path} looks like a pickle, which could run code, so it is not loaded. {_FORMATS}")


def _damaged(path: Path, error: Exception) -> GoldenError:
    return GoldenError(f"{path} is truncated or damaged: {error}. Save it again, and let the port close the file.")
