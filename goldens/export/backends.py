"""The runtimes that a case can be held to.

A back end is any object with a `name` and `run(model, inputs)`. `model` is an fp32 CPU module in eval mode, `inputs`
are its positional tensors, and `run` returns the outputs as CPU tensors.
"""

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
    """A back end that runs the program of `torch.export`, after saving it and loading it again.

    Example:
        >>> class Net(goldens.GoldenCase, backends=[TorchExport()]):
        ...     def model(self):
        ...         return nn.Linear(8, 2)
        ...     def inputs(self):
        ...         return torch.randn(4, 8)
    """

    name = "torch_export"

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Export `model`, run it on the positional tensors `inputs`, and return its outputs.

        Raises:
            ExportError: The model cannot be traced, saved, loaded or run.
        """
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
    """A back end that converts the model with `torch.onnx`, and runs it in ONNX Runtime on the CPU.

    Its test skips unless `onnx`, `onnxscript` and `onnxruntime` are installed.

    Example:
        >>> class Net(goldens.GoldenCase, backends=[OnnxRuntime()]):
        ...     def model(self):
        ...         return nn.Linear(8, 2)
        ...     def inputs(self):
        ...         return torch.randn(4, 8)
    """

    name = "onnx"

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Export `model`, run it on the positional tensors `inputs`, and return its outputs.

        Raises:
            Unavailable: One of the ONNX packages is not installed.
            ExportError: The model cannot be converted or run.
        """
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
    """A back end that exports the model to C, compiles it, and runs it as a process of its own.

    The compiler is `$CC`, else `cc`, `gcc` or `clang`. Its test skips if there is none.

    Args:
        flags: The compiler's options, as one string or as a list.

    Example:
        >>> class Net(goldens.GoldenCase, backends=[C("-O3 -march=native")]):
        ...     def model(self):
        ...         return nn.Linear(8, 2)
        ...     def inputs(self):
        ...         return torch.randn(4, 8)
    """

    name = "c"

    def __init__(self, flags: str | Sequence[str] = "-O2") -> None:
        self.flags = shlex.split(flags) if isinstance(flags, str) else list(flags)

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Export `model`, run it on the positional tensors `inputs`, and return its outputs.

        Raises:
            Unavailable: There is no C compiler.
            ExportError: The model cannot be exported or compiled, or the program fails.
        """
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
    """A back end that exports the model to a WebGPU module, and runs it under Node.

    Its test skips without `safetensors`, Node, the npm package `webgpu`, and a GPU or a software driver.

    Example:
        >>> class Net(goldens.GoldenCase, backends=[WebGPU()]):
        ...     def model(self):
        ...         return nn.Linear(8, 2)
        ...     def inputs(self):
        ...         return torch.randn(4, 8)
    """

    name = "webgpu"

    def run(self, model: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Export `model`, run it on the positional tensors `inputs`, and return its outputs.

        Raises:
            Unavailable: safetensors, Node, its package or a device is missing.
            ExportError: The model cannot be exported, or the program fails.
        """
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
    """Return a C main() that reads each input from the file of its name, runs the net, and writes each output."""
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
