"""From a model to a program's text and files."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from goldens.base.errors import Unavailable
from goldens.export.errors import ExportError
from goldens.export.lower import lower
from goldens.export.program import Program
from goldens.export.targets import Target, find_target
from goldens.export.trace import Flat


def export_model(
    model: Any, target: str, *inputs: Tensor
) -> tuple[str, dict[str, int], dict[str, int], dict[str, Tensor]]:
    """Return `(program, input_sizes, output_sizes, state)` for inputs of these shapes and dtypes.

    `model` is an nn.Module, an object with `forward` or a callable, and returns a tensor or a sequence of them.
    `target` is "json" (or ""), "clang" or "webgpu". The sizes map input0, ... and output0, ... to bytes, and `state`
    holds a copy of the weights, ready for safetensors. Raises ExportError rather than return a wrong program.
    """
    chosen = find_target(target)
    program = lower(Flat(model), inputs, chosen.name, chosen.dtypes, prefix="model.")
    input_sizes = {view.buffer.name: view.buffer.size for view in program.inputs}
    output_sizes = {view.buffer.name: view.buffer.size for view in program.outputs}
    return chosen.render(program), input_sizes, output_sizes, program.state


def lower_case(model: nn.Module, inputs: Sequence[Tensor], target: Target) -> Program:
    """Lower what a case hands to a back end: a wrapper whose child `model` is the user's, and so gives the names."""
    wraps = [name for name, _ in model.named_children()] == ["model"]
    return lower(Flat(model), inputs, target.name, target.dtypes, prefix="model.model." if wraps else "model.")


def optional_module(name: str, packages: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"{name} is not installed ({error}). Run: pip install {packages}") from error


def serialised_weights(program: Program) -> bytes:
    return optional_module("safetensors.torch", "safetensors").save(program.state)


def write_program(model: nn.Module, inputs: Sequence[Tensor], target: str, folder: Path, stem: str) -> list[Path]:
    """Write a case's program and its weights into `folder`, and return the two paths in that order."""
    chosen = find_target(target)
    if not stem or any(sign in stem for sign in ("/", os.sep, "\0")):
        raise ExportError(f"{stem!r} cannot name a file. Choose a name without path separators.")
    program = lower_case(model, inputs, chosen)
    # Both are made first, so that a failed export leaves the previous pair as it was.
    files = {
        Path(folder, stem + chosen.suffix): chosen.render(program).encode(),
        Path(folder, stem + ".safetensors"): serialised_weights(program),
    }
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            path.write_bytes(content)
    except OSError as error:
        raise ExportError(f"Cannot write the program: {error}. Choose another folder.") from error
    return list(files)
