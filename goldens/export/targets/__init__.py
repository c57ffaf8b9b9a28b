"""One renderer for each kind of program."""

from collections.abc import Callable
from dataclasses import dataclass

from goldens.export.errors import ExportError
from goldens.export.expr import INTEGERS
from goldens.export.program import Program
from goldens.export.targets import c, manifest, webgpu


@dataclass(frozen=True)
class Target:
    name: str
    suffix: str
    dtypes: tuple[str, ...]
    render: Callable[[Program], str]


_COMMON_DTYPES = ("bool", *INTEGERS, "float32")
TARGETS = {
    "json": Target("json", ".json", (*_COMMON_DTYPES, "float64"), manifest.render),
    "clang": Target("clang", ".c", (*_COMMON_DTYPES, "float64"), c.render),
    "webgpu": Target("webgpu", ".mjs", _COMMON_DTYPES, webgpu.render),
}


def find_target(name: str) -> Target:
    found = TARGETS.get(name or "json") if isinstance(name, str) else None
    if found is None:
        shown = repr(name) if isinstance(name, str) else f"of type {type(name).__name__}"
        raise ExportError(f'Unknown target {shown}. Choose "json" (or ""), "clang" for C, or "webgpu".')
    return found
