"""The runtimes that a case can be held to. Each has a `name` and `run(model, inputs)`, and needs nothing else."""

import io
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from goldens.base.errors import Unavailable
from goldens.export.api import lower_case, optional_module, serialised_weights
from goldens.export.errors import ExportError
from goldens.export.node import RUNNER, find_node
from goldens.export.program import Program, View
from goldens.export.targets import TARGETS
from goldens.export.targets.c_kernels import c_type
from goldens.export.trace import example_inputs, quiet_torch, summary, trace


class TorchExport:
    """torch.export's program, saved and loaded again."""

    name = "torch_export"

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        exported = trace(model, inputs, decompose=False)
        archive = io.BytesIO()
        try:
            with quiet_torch(), torch.no_grad():
                torch.export.save(exported, archive)
                archive.seek(0)
                return _as_list(torch.export.load(archive).module()(*example_inputs(inputs)))
        except Exception as error:
            raise ExportError(f"torch.export could not save, load and run the program. {summary(error)}") from error


class OnnxRuntime:
    """torch.onnx's model, run by ONNX Runtime on the CPU."""

    name = "onnx"

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        packages = ("onnx", "onnxscript", "onnxruntime")
        *_, runtime = (optional_module(name, " ".join(packages)) for name in packages)
        exported = trace(model, inputs, decompose=False)
        feeds = {f"input{number}": value.numpy() for number, value in enumerate(example_inputs(inputs))}
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # Errors are raised as well as logged.
        try:
            with quiet_torch(), tempfile.TemporaryDirectory() as folder:
                path = os.path.join(folder, "net.onnx")
                torch.onnx.export(exported, (), path, input_names=list(feeds), dynamo=True, verbose=False)
                session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
                outputs = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise ExportError(f"The model could not be converted to ONNX and run. {summary(cause)}") from error
        return [torch.from_numpy(np.array(output)) for output in outputs]


class C:
    """The "clang" target, built by $CC (else cc, gcc or clang) with `flags`, and run as a process of its own."""

    name = "c"

    def __init__(self, flags: str | Sequence[str] = "-O2") -> None:
        self.flags = shlex.split(flags) if isinstance(flags, str) else list(flags)

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        compiler = find_compiler()
        program = lower_case(model, inputs, TARGETS["clang"])
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "net.c").write_text(TARGETS["clang"].render(program), encoding="ascii")
            (folder / "main.c").write_text(_main_source(program), encoding="ascii")
            _write_inputs(folder, inputs)
            build = [*compiler, "-std=c99", *self.flags, f"{folder}/main.c", "-o", f"{folder}/net", "-lm"]
            _check("Compiling the C program", subprocess.run(build, capture_output=True, errors="replace"))
            _check("The C program", subprocess.run([folder / "net"], cwd=folder, capture_output=True, errors="replace"))
            return [_read_output(folder, view, view.dtype) for view in program.outputs]


class WebGPU:
    """The "webgpu" target's module, run by Node with the npm package `webgpu`."""

    name = "webgpu"

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        node = find_node()
        program = lower_case(model, inputs, TARGETS["webgpu"])
        arrays = [{"bool": "Int8", "int64": "BigInt64"}.get(v.dtype, v.dtype.title()) + "Array" for v in program.inputs]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "net.safetensors").write_bytes(serialised_weights(program))
            (folder / "net.mjs").write_text(TARGETS["webgpu"].render(program), encoding="utf-8")
            _write_inputs(folder, inputs)
            _check("The WebGPU program", node.run(RUNNER, folder, *arrays))
            return [_read_output(folder, v, "int32" if v.dtype == "int64" else v.dtype) for v in program.outputs]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC names {chosen[0]!r}, which is not a program" if chosen else "There is no C compiler on PATH"
    raise Unavailable(f"{missing}. Set CC, or install one: apt-get install gcc libc6-dev")


def _as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _write_inputs(folder: Path, inputs: Sequence[Tensor]) -> None:
    for number, value in enumerate(example_inputs(inputs)):
        (folder / f"input{number}").write_bytes(value.cpu().numpy().tobytes())


def _read_output(folder: Path, view: View, stored: str) -> Tensor:
    return torch.from_numpy(np.fromfile(folder / view.buffer.name, stored).astype(view.dtype).reshape(view.shape))


def _check(what: str, process: subprocess.CompletedProcess[str]) -> None:
    if process.returncode:
        raise ExportError(f"{what} failed with status {process.returncode}:\n{process.stderr.strip()[:2000]}")


def _main_source(program: Program) -> str:
    """A main() that moves each tensor between its array and the file of the same name."""
    buffers = [view.buffer for view in program.inputs + program.outputs]
    arrays = "".join(f"static {c_type(each.dtype)} {each.name}[{max(each.count, 1)}];\n" for each in buffers)
    moves = [
        f'transfer("{b.name}", {b.name}, {b.size}, {int(n < len(program.inputs))});' for n, b in enumerate(buffers)
    ]
    return f"""\
#include "net.c"
#include <stdio.h>
#include <stdlib.h>
{arrays}
static void transfer(const char *name, void *data, size_t size, int reading) {{
  FILE *file = fopen(name, reading ? "rb" : "wb");
  if (!file || (reading ? fread(data, 1, size, file) : fwrite(data, 1, size, file)) != size || fclose(file)) {{
    perror(name);
    exit(1);
  }}
}}
int main(void) {{
  {" ".join(moves[: len(program.inputs)])}
  net({", ".join(each.name for each in buffers)});
  const char *error = net_error();
  if (error) {{
    fprintf(stderr, "The model has no result for these inputs: %s.", error);
    return 1;
  }}
  {" ".join(moves[len(program.inputs) :])}
  return 0;
}}
"""
