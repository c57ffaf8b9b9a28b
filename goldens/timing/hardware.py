"""Name a kind of hardware, so that a stored ratio is only applied where it means something."""

import platform
import subprocess
import sys
from pathlib import Path

import torch

from goldens.base.errors import Unavailable
from goldens.base.torch_private import cpu_half_matmul_dtypes
from goldens.base.wording import counted
from goldens.numerics.summary import dtype_name
from goldens.spec.lanes import has_device


def hardware_kind(device: str | torch.device) -> str:
    """Return a name that is equal on equal machines. It holds no host name or serial number."""
    device = torch.device(device)
    if device.type != "cpu":
        if device.type == "meta" or not has_device(str(device)):
            raise Unavailable(f"cannot describe {device}: torch sees no such device. Pass device='cpu'.")
        name = getattr(torch.get_device_module(device), "get_device_name", None)
        return name(device) if name else f"{device.type} of {_cpu_model()}"  # MPS is part of the processor.
    halves = cpu_half_matmul_dtypes() if torch.backends.mkldnn.enabled else ()
    instructions = [torch.backends.cpu.get_cpu_capability(), *map(dtype_name, halves)]
    return f"{_cpu_model()}, {'+'.join(instructions)}, {counted(torch.get_num_threads(), 'thread')}"


def _cpu_model() -> str:
    try:
        if sys.platform == "darwin":
            model = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            model = model_in_cpuinfo(Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace"))
    except (OSError, subprocess.CalledProcessError):
        model = platform.processor()
    return " ".join(model.split()) or platform.machine()


def model_in_cpuinfo(text: str) -> str:
    """Return the first processor's name and model numbers. The name alone is vague in a VM, and absent on Arm."""
    lines = (line.partition(":") for line in text.split("\n\n")[0].splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    numbers = "-".join(fields[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields)
    return f"{fields.get('model name', '')} {f'({numbers})' if numbers else ''}".strip()
