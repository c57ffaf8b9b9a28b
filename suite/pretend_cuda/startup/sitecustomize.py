"""Installs the stand-in CUDA device. Python imports this file at start-up when its folder is on PYTHONPATH."""

import contextlib
import os
import unittest
from types import SimpleNamespace

import pretend_kernels
import torch

_kernels = torch.library.Library("aten", "IMPL")


class _Device(contextlib.nullcontext):
    """torch asks whether a value is one of these, so it must be a class."""


class _Event:
    def __init__(self, enable_timing=False, **_):
        if enable_timing:
            raise unittest.SkipTest("the stand-in CUDA device shows nothing of a GPU's speed")

    def record(self, stream=None):
        pass

    def synchronize(self):
        pass


def _install():
    torch.ops.load_library(os.environ["PRETEND_CUDA_LIBRARY"])
    state = torch.zeros(16, dtype=torch.uint8)
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "stand-in (not a GPU)",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(major=9, minor=0, memory_clock_rate=2_600_000, memory_bus_width=5120),
        "is_current_stream_capturing": False,
        "get_rng_state": state,
        "get_rng_state_all": [state],
    }
    quiet = "_lazy_init init set_device manual_seed manual_seed_all set_rng_state set_rng_state_all"
    for name, answer in (answers | dict.fromkeys([*quiet.split(), "current_stream", "empty_cache"])).items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Event, torch.cuda.device = _Event, _Device
    torch.cuda.synchronize = pretend_kernels.synchronize
    pretend_kernels.register(_kernels)
    torch.ops.pretend_cuda.set_fp64("PRETEND_CUDA_NO_FP64" not in os.environ)
    torch.ops.pretend_cuda.set_free_bytes(int(os.environ.get("PRETEND_CUDA_BYTES", -1)))
    for library in ("cudnn", "miopen"):
        for overload in ("", ".Tensor"):
            if hasattr(torch.ops.aten, f"_use_{library}_ctc_loss"):
                _kernels.impl(f"_use_{library}_ctc_loss{overload}", lambda *_: False, "CUDA")
    torch.Tensor.pin_memory = lambda self, *_, **__: self


_install()
