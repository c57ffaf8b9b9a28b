"""A stand-in CUDA device for a CPU-only build of torch. Its memory is the host's, and its kernels are the CPU's.

    python -m suite.pretend_cuda python -m unittest suite.on_pretend_cuda.test_stand_in
    python -m suite.pretend_cuda goldens check --device cuda

It shows plumbing faults: a CPU tensor that meets a CUDA one, `.numpy()` on the device, a read of `torch.empty`, code
behind `is_cuda`. It also plays the known habits of torch's CUDA kernels: see startup/pretend_kernels.py. With
PRETEND_CUDA_NO_FP64=1 it has no fp64, and PRETEND_CUDA_BYTES limits its memory. It shows nothing of a GPU's speed, and
has no cuDNN, Triton, CUDA graphs or NCCL. A run on it is never a run on a GPU.

It changes the whole process, so the tests that need it are in suite/on_pretend_cuda/. They are ordinary TestCases,
which suite/test_stand_in_device.py runs in one child process.
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY_VARIABLE = "PRETEND_CUDA_LIBRARY"


def is_active():
    """Whether this process's CUDA device is the stand-in."""
    return LIBRARY_VARIABLE in os.environ


def why_unavailable():
    """The reason that the stand-in cannot be built here, or None."""
    if sys.platform != "linux":
        return "the stand-in CUDA device builds on Linux only"
    if any((_torch_folder() / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        return "the stand-in CUDA device needs a CPU-only build of torch"
    if not shutil.which("g++"):
        return "the stand-in CUDA device needs g++"
    return None


def environment():
    """The environment in which Python, and every Python that it starts, sees the device. Builds it on first use."""
    paths = [str(HERE / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {LIBRARY_VARIABLE: str(_library()), "PYTHONPATH": os.pathsep.join(paths)}


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _library():
    source, torch = HERE / "device.cpp", _torch_folder()
    digest = hashlib.sha256(source.read_bytes() + (torch / "version.py").read_bytes()).hexdigest()[:16]
    library = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pretend-cuda", f"{digest}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
        built = subprocess.run(["g++", source, *flags, "-o", partial], capture_output=True, text=True)
        if built.returncode:
            raise BuildFailed(f"the stand-in CUDA device does not build against this torch:\n{built.stderr[-2000:]}")
        partial.replace(library)
    return library


class BuildFailed(Exception):
    """The device is written against torch's C++ headers, which change between releases."""
