"""Turn a model into a program's text and files."""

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


def export_model(
    model: Any, target: str, *inputs: Tensor
) -> tuple[str, dict[str, int], dict[str, int], dict[str, Tensor]]:
    """Turn a model's forward pass into a C file, a WebGPU module or a JSON manifest.

    Args:
        model: An `nn.Module` in eval mode, an object with `forward`, or a callable. It takes tensors, and returns a
            tensor or a flat sequence of them.
        target: "clang", "webgpu", or "json" (also "").
        *inputs: Example inputs. They fix the program's shapes and dtypes.

    Returns:
        `(program, input_sizes, output_sizes, state)`. `program` is the source text. The sizes map `input0`, ... and
        `output0`, ... to bytes. `state` is a copy of the weights, ready for safetensors.

    Raises:
        ExportError: The target is unknown, or the model cannot be traced or uses an operator or a dtype that the
            target lacks. The message lists every obstacle and its module.

    Example:
        >>> program, input_sizes, output_sizes, state = export_model(nn.Linear(8, 2), "clang", torch.randn(1, 8))
        >>> input_sizes, output_sizes, sorted(state)
        ({'input0': 32}, {'output0': 8}, ['bias', 'weight'])
    """
    chosen = find_target(target)
    program = lower(model, inputs, chosen)
    input_sizes = {view.buffer.name: view.buffer.size for view in program.inputs}
    output_sizes = {view.buffer.name: view.buffer.size for view in program.outputs}
    return chosen.render(program), input_sizes, output_sizes, program.state


def lower_case(model: nn.Module, inputs: Sequence[Tensor], target: Target) -> Program:
    """Lower the module that a case hands to a back end. Weights keep the names that they have in its child `model`."""
    wraps = [name for name, _ in model.named_children()] == ["model"]
    return lower(model, inputs, target, prefix="model.model." if wraps else "model.")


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
