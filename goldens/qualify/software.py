"""Names the driver and the libraries that a device's numbers come from."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata

import torch

from goldens import __version__

_PACKAGES = ("triton", "nvidia-cublas", "nvidia-cublas-cu12")


def software_versions(device: str) -> dict[str, str]:
    """Each version by its name. What this machine lacks is left out, except that a GPU's driver may be "unknown"."""
    found = {"torch": str(torch.__version__), "Python": platform.python_version(), "system": platform.platform()}
    if torch.device(device).type == "cuda":
        found["driver"] = _driver()
        libraries = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip, "cuDNN": torch.backends.cudnn.version()}
        found |= {name: str(version) for name, version in libraries.items() if version}
    found["goldens"] = __version__
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _driver() -> str:
    """torch does not tell the driver's version, so NVIDIA's own tool is asked."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()[0]
    return "unknown"
