"""Take the graph of a module, an object with `forward` or a callable from torch.export."""

import contextlib
import io
import linecache
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from goldens.base.errors import ModelError
from goldens.export.errors import ExportError
from goldens.run.hooks.source_lines import is_model_code

DATA_DEPENDENT_ADVICE = (
    "An exported program has one path and fixed shapes: use torch.where or a mask instead of branching on, "
    "or selecting by, a tensor's values."
)
_DATA_DEPENDENT_ERRORS = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")


class Flat(nn.Module):
    """Any model as a module that returns a tuple of tensors, with its weights under the child `model`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        call = model if isinstance(model, nn.Module) else getattr(model, "forward", model)
        if not callable(call) or isinstance(model, type):
            raise ExportError(f"Cannot export {model!r}: pass an nn.Module, an object with forward() or a function.")
        # A closure keeps nn.Module from registering the model a second time.
        self.call = lambda *inputs: call(*inputs)
        self.model = _holder(getattr(model, "__self__", model))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = self.call(*inputs)
        outputs = tuple(result) if isinstance(result, (tuple, list)) else (result,)
        strays = [type(output).__name__ for output in outputs if not isinstance(output, Tensor)]
        if strays or not outputs:
            raise ExportError(
                f"The model returned {', '.join(strays) or 'nothing'} where a tensor belongs. "
                "Wrap it so that it returns a tensor or a flat sequence of tensors."
            )
        return outputs


def _holder(owner: Any) -> nn.Module:
    """A module that gives the modules of a plain object their attribute names."""
    if isinstance(owner, nn.Module):
        return owner
    holder = nn.Module()
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, nn.Module) and not hasattr(holder, name):
            holder.add_module(name, value)
    return holder


class _Aliased(nn.Module):
    """A module with its weights under other names."""

    def __init__(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.names = {f"alias{number}": name for number, name in enumerate(weights)}
        for alias, name in self.names.items():
            self.register_buffer(alias, weights[name].detach())
        self.call = lambda state, inputs: torch.func.functional_call(module, state, inputs)

    def forward(self, *inputs: Tensor) -> Any:
        return self.call({name: getattr(self, alias) for alias, name in self.names.items()}, inputs)


def with_plain_names(module: nn.Module) -> tuple[nn.Module, dict[str, str]]:
    """Torch pastes weights' names into Python source unescaped. Hide any that would break it, and map them back."""
    weights: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    if all(name.isprintable() and not set(name) & set("\"'\\") for name in weights):
        return module, {}
    aliased = _Aliased(module, weights)
    return aliased, aliased.names


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """Torch's exporters warn about their own internals, and print the whole graph when they fail."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def example_inputs(inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return dense copies, since torch.export merges a tensor that is passed twice, and a model may write to one."""
    for number, value in enumerate(inputs):
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            kind = value.layout if isinstance(value, Tensor) else type(value).__name__
            raise ExportError(
                f"input{number} is a {kind}, not a dense tensor. "
                "Pass each tensor as an argument of its own, and bind other arguments in a wrapper."
            )
    return tuple(value.detach().clone(memory_format=torch.contiguous_format) for value in inputs)


def trace(module: nn.Module, inputs: Sequence[Tensor], *, decompose: bool) -> ExportedProgram:
    examples = example_inputs(inputs)
    # Fused attention lays out its result unlike its decomposition, which breaks a later .contiguous().view().
    attention = sdpa_kernel(SDPBackend.MATH) if decompose else contextlib.nullcontext()
    try:
        with quiet_torch(), torch.no_grad(), attention:
            exported = torch.export.export(module, examples, strict=False)
            return exported.run_decompositions() if decompose else exported
    except ExportError:
        raise
    except Exception as error:
        # A case's model raises a ModelError, which holds torch's own.
        cause = (error.__cause__ or error) if isinstance(error, ModelError) else error
        if type(cause).__name__ in _DATA_DEPENDENT_ERRORS:
            message = f"The model has data-dependent control flow{_place(cause)}\n{DATA_DEPENDENT_ADVICE}"
        else:
            message = (
                f"torch.export could not trace the model{_place(cause)}\n{summary(cause)}\n"
                "Check that the model runs on these inputs, with torch operations only."
            )
        raise ExportError(message) from error


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _place(error: BaseException) -> str:
    """The innermost line of the user's code that the error passed through."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if is_model_code(str(frame.f_globals.get("__name__"))) and (line := linecache.getline(file, number).strip()):
            return f" at {file}:{number}\n    {line}"
    return "."
