"""Hold Liger's Triton kernels to plain torch with assert_matches, as they are and with bugs planted in their source.

It runs on the CPU, under Triton's interpreter, in fp32 and fp16. The interpreter has no arithmetic in bf16. It needs

  pip install triton packaging && pip install --no-deps liger-kernel==0.8.7

Exits 1 if a correct kernel fails, if one with a known fault passes, or if fewer than 95% of the bugs are caught.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import goldens
from benchmarks.accuracy.liger_kernels import KERNELS, Kernel

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
LEAST_CAUGHT = 0.95


def start_interpreter() -> None:
    """Turn on Triton's interpreter, and give it what Liger uses of the compiler that it lacks."""
    os.environ["TRITON_INTERPRET"] = "1"
    if not all(map(importlib.util.find_spec, ("triton", "liger_kernel"))):
        sys.exit(
            "This needs Triton and Liger: pip install triton packaging && pip install --no-deps liger-kernel==0.8.7"
        )
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.tanh = lambda x: tl.tensor(interpreter.TensorHandle(np.tanh(x.handle.data), x.handle.dtype), x.type)
    convert = interpreter._implicit_cvt

    def as_compiled(argument: Any) -> Any:  # The compiler makes a float argument an fp32 scalar.
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = as_compiled


def loaded(kernel: Kernel, edits: Sequence[tuple[str, str]], folder: Path) -> Callable[..., Any]:
    """The kernel's function, from an edited copy of its module. Triton reads a kernel's source from its file."""
    installed = importlib.import_module(f"liger_kernel.ops.{kernel.module}")
    source = Path(str(installed.__file__)).read_text(encoding="utf-8")
    for old, new in edits:
        if old not in source:
            sys.exit(f"{kernel.module} has no {old!r} to replace. Install liger-kernel==0.8.7.")
        source = source.replace(old, new)
    path = Path(tempfile.mkdtemp(dir=folder), f"{kernel.module.rpartition('.')[2]}.py")
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, kernel.function)
    launcher = vars(importlib.import_module(f"liger_kernel.ops.{kernel.launcher}") if kernel.launcher else module)
    launched = [name for name in vars(module) if name.endswith("_kernel") and name in launcher]

    def call(*inputs: Any) -> Any:
        launcher.update({name: vars(module)[name] for name in launched})
        result = function.apply(*inputs, *kernel.arguments)
        # The losses also return statistics that were not asked for.
        return result[0] if isinstance(result, tuple) and result[-1] is None else result

    call.__name__ = kernel.function
    return call


def failure(function: Callable[..., Any], kernel: Kernel, dtype: torch.dtype, seed: int, stress: bool) -> str | None:
    """The report, if the function does not match the kernel's plain form."""
    torch.manual_seed(seed)
    try:
        goldens.assert_matches(function, kernel.plain, kernel.inputs(dtype), scratch=kernel.scratch, stress=stress)
    except AssertionError as error:
        return str(error)
    return None


def score(name: str, args: argparse.Namespace, folder: Path) -> Counter[str]:
    """Print one kernel's rows, and give its counts."""
    kernel, counts = KERNELS[name], Counter[str]()
    mends = [kernel.fault.mend] if kernel.fault else []

    def show(label: str, report: str | None, otherwise: str, whole: bool = False) -> None:
        shown = report if whole or args.verbose or not report else report.partition("\n")[0].partition("]: ")[2]
        print(f"{name}, {label}: {shown or otherwise}", flush=True)

    if kernel.fault:
        report = failure(loaded(kernel, [], folder), kernel, kernel.fault.dtype, 0, stress=True)
        counts.update({"real faults": 1, "real faults found": int(report is not None)})
        show(f"REAL FAULT: {kernel.fault.what}", report, "MISSED")
    correct = loaded(kernel, mends, folder)
    for label, dtype in DTYPES.items():
        reports = list(filter(None, (failure(correct, kernel, dtype, seed, args.stress) for seed in range(args.seeds))))
        counts.update({"checks": args.seeds, "false alarms": len(reports)})
        show(f"{label}: correct", reports[0] if reports else None, "passes", whole=True)
    for bug, edit in kernel.bugs.items():
        buggy = loaded(kernel, [*mends, edit], folder)
        for label, dtype in DTYPES.items():
            report = failure(buggy, kernel, dtype, 0, args.stress)
            counts.update({"bugs": 1, "caught": int(report is not None)})
            show(f"{label}: {bug}", report, "MISSED")
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS), metavar="NAME")
    parser.add_argument("--seeds", type=int, choices=range(1, 101), metavar="N", default=3, help="of correct kernels")
    parser.add_argument("--stress", action="store_true", help="pass stress=True")
    parser.add_argument("--verbose", action="store_true", help="print every report")
    args = parser.parse_args()
    start_interpreter()
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, on the masked lanes of a block.
    with tempfile.TemporaryDirectory() as folder:
        counts = sum((score(name, args, Path(folder)) for name in args.kernels), Counter[str]())
    print(f"torch {torch.__version__}; {len(args.kernels)} kernels")
    print(f"false alarms: {counts['false alarms']} of {counts['checks']}")
    print(f"planted bugs caught: {counts['caught']} of {counts['bugs']}")
    print(f"real faults found: {counts['real faults found']} of {counts['real faults']}")
    missed = counts["caught"] < LEAST_CAUGHT * counts["bugs"] or counts["real faults found"] < counts["real faults"]
    return int(missed or counts["false alarms"] > 0)


if __name__ == "__main__":
    sys.exit(main())
