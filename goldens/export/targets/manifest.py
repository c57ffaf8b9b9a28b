"""A program as JSON: C functions, the buffers, and the order of the calls."""

import json
from typing import Any

from goldens.export.program import Program, View
from goldens.export.targets.c_kernels import HELPERS, INCLUDES, kernel_source
from goldens.export.targets.emitter import STATUS, helpers_for, launches


def render(program: Program) -> str:
    functions, calls = launches(program, kernel_source)
    status = [STATUS] if any(STATUS in call.buffers for call in calls) else []
    manifest = {
        "backend": "clang",
        "inputs": [_tensor(view) for view in program.inputs],
        "outputs": [_tensor(view) for view in program.outputs],
        "functions": {name: _standalone(name, source) for name, source in functions.items()},
        # A C function holds its own loops, so it is launched once.
        "statements": [
            {
                "kernel": call.function,
                "args": [buffer.name for buffer in call.buffers],
                "global_size": [1, 1, 1],
                "local_size": [1, 1, 1],
            }
            for call in calls
        ],
        "buffers": {
            buffer.name: {"size": buffer.size, "dtype": buffer.dtype, "id": buffer.weight or ""}
            for buffer in program.buffers + status
        },
    }
    return json.dumps(manifest, indent=1) + "\n"


def _tensor(view: View) -> dict[str, Any]:
    return {"size": view.buffer.size, "dtype": view.dtype, "shape": list(view.shape)}


def _standalone(name: str, source: str) -> str:
    """A source that compiles alone, and also when joined with the others."""
    helpers = "".join(
        f"#ifndef HAVE_{helper.upper()}\n#define HAVE_{helper.upper()}\n{text}\n#endif\n"
        for helper, text in helpers_for(source, HELPERS).items()
    )
    return f"{INCLUDES}{helpers}void {name}{source}\n"
