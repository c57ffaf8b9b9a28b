"""Installs the stand-in CUDA device. Python imports this file at start-up when its folder is on PYTHONPATH."""

import contextlib
import os
import unittest

import torch

_kernels = torch.library.Library("aten", "IMPL")


class _Event:
    def __init__(self, enable_timing=False, **_):
        if enable_timing:
            raise unittest.SkipTest("the stand-in CUDA device shows nothing of a GPU's speed")

    def record(self, stream=None):
        pass

    def synchronize(self):
        pass


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    a = (from_input + (0 if input_bias is None else input_bias)).chunk(3, 1)
    b = (from_hidden + (0 if hidden_bias is None else hidden_bias)).chunk(3, 1)
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return new + (a[1] + b[1]).sigmoid() * (hidden - new), from_input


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
        "is_current_stream_capturing": False,
        "get_rng_state": state,
        "get_rng_state_all": [state],
        "device": contextlib.nullcontext(),
    }
    quiet = "_lazy_init init synchronize set_device manual_seed manual_seed_all set_rng_state set_rng_state_all"
    for name, answer in (answers | dict.fromkeys([*quiet.split(), "current_stream", "empty_cache"])).items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Event = _Event
    _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")  # These have no CPU kernel to borrow.
    _kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
    for library in ("cudnn", "miopen"):
        for overload in ("", ".Tensor"):
            if hasattr(torch.ops.aten, f"_use_{library}_ctc_loss"):
                _kernels.impl(f"_use_{library}_ctc_loss{overload}", lambda *_: False, "CUDA")
    torch.Tensor.pin_memory = lambda self, *_, **__: self


_install()
