"""`goldens.dump` and `goldens.compare`. docs/ports.md describes the method."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from goldens.base.errors import GoldenError
from goldens.foreign.arrays import as_tensors
from goldens.foreign.comparison import compared
from goldens.foreign.dtypes import stored_dtype
from goldens.foreign.files import read_arrays, write_arrays
from goldens.foreign.given import UPSTREAM, given_tensors, with_original
from goldens.foreign.result import PortResult
from goldens.run.executors.eager import EAGER
from goldens.run.subject.builder import Subject
from goldens.spec.case import Case
from goldens.spec.lanes import precision_of


def dump(case: Case, path: str | os.PathLike[str] | None = None, *, upstream: bool = False) -> dict[str, np.ndarray]:
    """Give the weights and inputs that a port of a case must run on.

    Args:
        case: The torch original. It needs no golden.
        path: A .safetensors or .npz file to write them to as well.
        upstream: Add "upstream NAME", the gradient that each output starts the backward pass with.

    Returns:
        NumPy arrays, named "weight NAME" and "input NAME". Floating ones are fp32, for the port to round.

    Raises:
        GoldenError: The model could not be built, or the file could not be written.

    Example:
        >>> sorted(goldens.dump(case))
        ['input 0', 'weight bias', 'weight weight']
    """

    def arrays(subject: Subject) -> dict[str, np.ndarray]:
        found = {str(key): _as_array(tensor) for key, tensor in given_tensors(subject).items()}
        roots = EAGER.forward(subject).roots if upstream else {}
        for name, gradient in zip(roots, EAGER.upstream(subject, roots), strict=True):
            found[f"{UPSTREAM} {name}".rstrip()] = _as_array(gradient)
        return found

    given = with_original(case, torch.float32, arrays)
    if path is not None:
        write_arrays(Path(path), given)
    return given


def compare(
    case: Case, tensors: Mapping[str, Any] | str | os.PathLike[str], dtype: torch.dtype | None = None
) -> PortResult:
    """Compare the tensors that a port saved with the case's fp64 run, and find the first wrong one.

    Args:
        case: The torch original, whose `dump` the port ran on. It needs no golden.
        tensors: Arrays under the port's own names, in any order: from NumPy, JAX or anything with DLPack. Or the path
            of a .safetensors or .npz file, or of a folder of .npy files.
        dtype: What the port computes in. By default, it is what most of its tensors are stored in.

    Returns:
        A result with `ok`, `first_wrong` and `culprit`, whose `str()` is the report. A mismatch does not raise.

    Raises:
        GoldenError: Nothing could be compared. The file cannot be read, no tensor has a counterpart, or the port ran
            in another dtype or on other inputs.

    Example:
        >>> given = goldens.dump(case)
        >>> y = given["input 0"] @ given["weight weight"].T + given["weight bias"]
        >>> goldens.compare(case, {"y": y}).ok
        True
    """
    if dtype is not None:
        precision_of(dtype)
    if isinstance(tensors, str | os.PathLike):
        tensors = read_arrays(Path(tensors))
    if not isinstance(tensors, Mapping):
        raise GoldenError(
            f"The port's tensors are a {type(tensors).__name__}. Give a dict from names to arrays, or a file's path."
        )
    found = as_tensors(tensors)
    if not found:
        raise GoldenError("The port saved no tensors. Save its output, and any of its layers' outputs.")
    return compared(case, found, dtype or stored_dtype(found.values()))


def _as_array(tensor: Tensor) -> np.ndarray:
    dense = tensor.detach().cpu()
    dense = dense.dequantize() if dense.is_quantized else dense.to_dense()
    # NumPy has no bf16 and no fp8, and fp32 holds both exactly.
    is_narrow = dense.is_floating_point() and dense.element_size() < 4
    return np.array((dense.float() if is_narrow else dense).numpy(force=True), order="C")
