"""Every recorded value has a key: its kind, a space, and its name. `grad blocks.0.weight` is one."""

import re

OUTPUT, GRAD, INPUT_GRAD, BUFFER = RESULTS = ("output", "grad", "input_grad", "buffer")
INPUT, WEIGHT = SETUP = ("input", "weight")
TRACE = "trace"
KINDS = (*RESULTS, *SETUP, TRACE)
GRADIENTS = (GRAD, INPUT_GRAD)

ENTERED, RETURNED, GRAD_ENTERED, GRAD_RETURNED = ("input", "output", "grad_output", "grad_input")


def join(kind: str, name: str) -> str:
    return f"{kind} {name}" if name else kind


def kind_of(key: str) -> str:
    return key.partition(" ")[0]


def name_of(key: str) -> str:
    return key.partition(" ")[2]


def matches(pattern: str, text: str) -> bool:
    """Only `*` is special, since names may hold brackets and question marks."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text, re.DOTALL) is not None
