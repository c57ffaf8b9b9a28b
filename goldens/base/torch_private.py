"""Every use of torch's private names, in one place, so that a new release has one file to break."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

COMPILER = "torch._dynamo"

AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)


class UncompiledMode(TorchDispatchMode):
    """A dispatch mode whose `dispatch` is never compiled. torch's own guard against that would import the compiler."""

    lets_compile = False
    """Whether torch.compile works under it. It then sees only what compiled code leaves to torch's operators."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return cls.lets_compile

    @classmethod
    def is_infra_mode(cls) -> bool:
        # Before torch had the method above, it compiled only under its own modes, which answer this.
        return cls.lets_compile and not hasattr(TorchDispatchMode, "ignore_compile_internals")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        dispatch = _uncompiled(type(self).dispatch) if COMPILER in sys.modules else type(self).dispatch
        return dispatch(self, func, types, args, kwargs or {})

    def dispatch(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@cache
def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function)


class DispatchOnlyTensor(torch.Tensor):
    """A subclass that sees basic operations only, so that Python code takes the same path as for a plain tensor."""

    __torch_function__ = cast(Any, torch._C._disabled_torch_function_impl)


def wrapper_like(kind: type[AnyTensor], layout: torch.Tensor, device: torch.device) -> AnyTensor:
    """A tensor of a subclass with another's shape, strides, offset and dtype, and no memory."""
    return cast(Any, kind)._make_wrapper_subclass(
        kind, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
    )


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that runs its operations itself."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def holders_of(storage: torch.UntypedStorage) -> int:
    """How many tensors share this memory."""
    cast(Any, storage)._fix_weakref()  # Otherwise torch 2.6 does not count one that came from a weak reference.
    return torch._C._storage_Use_Count(storage._cdata) - 1  # The argument is one of its holders.


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def never_a_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Has torch.compile treat a function as it does torch's own wrappers: traced into, but never compiled alone."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def uncompiled_module(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile(module)` returned, or else the module itself."""
    return vars(module).get("_modules", {}).get("_orig_mod", module)


def addmm_relu(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`relu(bias + left @ right)`, which CUDA computes in the matmul's epilogue. It has no derivative."""
    return torch._addmm_activation(bias, left, right)


def cpu_half_matmul_dtypes() -> tuple[torch.dtype, ...]:
    """The half-precision dtypes that oneDNN multiplies with this CPU's own instructions."""
    if not torch.backends.mkldnn.is_available():
        return ()
    # oneDNN also accepts bf16 on AVX-512 without the bf16 extension, where it emulates it below fp32's speed.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    native = {
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated,
    }
    return tuple(dtype for dtype, supported in native.items() if supported)


@cache
def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


@cache
def is_composite(operator: Any) -> bool:
    """Whether an operator is only a composition of others, with no kernel of its own."""
    name, has_kernel = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name):
        return False
    own = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has_kernel(name, "CompositeImplicitAutograd") and not any(has_kernel(name, key) for key in own)


def call_composite(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_kernel(operator: Any, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an operator's kernel past the active modes, which then see the operations inside it."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


@contextmanager
def replaced_trunc_normal(replacement: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Patches the helper behind `trunc_normal_`, which also reaches code that imported the function by name."""
    init: Any = nn.init
    original, init._no_grad_trunc_normal_ = init._no_grad_trunc_normal_, replacement
    try:
        yield
    finally:
        init._no_grad_trunc_normal_ = original


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def spectral_norm_hooks(module: nn.Module) -> list[SpectralNorm]:
    """What the older `torch.nn.utils.spectral_norm` has attached to a module."""
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]


def uses_householder(parametrization: nn.Module) -> bool:
    """Whether it is the `orthogonal` parametrization, with the map that it picks for a matrix that is not square."""
    return getattr(parametrization, "orthogonal_map", None) is nn.utils.parametrizations._OrthMaps.householder


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def version_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    """A function that takes back the writes to a tensor in autograd's eyes, once its values have been put back."""
    if tensor.is_inference():
        return lambda: None
    return torch.autograd._unsafe_preserve_version_counter(tensor).__exit__


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def transform_layers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A tensor and, if `torch.func` has wrapped it, each of those inside it. The last one holds the values."""
    layers, functorch = [tensor], torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(functorch.get_unwrapped(layers[-1]))
    return layers


def without_transforms() -> AbstractContextManager[Any]:
    """Leaves the `torch.func` transforms that are running."""
    return cast(Any, torch._C)._DisableFuncTorch() if in_transform() else nullcontext()


def in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def tangent_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The derivative that forward-mode differentiation carries along with a tensor, if it does."""
    forward_ad = torch.autograd.forward_ad
    return forward_ad.unpack_dual(tensor).tangent if forward_ad._current_level >= 0 else None


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is autograd's stand-in for zeros, which has no memory."""
    return tensor._is_zerotensor()


def next_node_number() -> int:
    """The number that autograd will give the next node that this thread makes."""
    return torch._C._autograd._get_sequence_nr()


def running_node() -> tuple[str, int] | None:
    """The name and the number of the node that the backward pass is running, if there is one."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


def in_custom_function() -> bool:
    """Whether the forward pass of an autograd.Function is running. Unlike no_grad(), it turns forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled()


def inductor_backend(mode: str) -> Callable[..., Callable[..., Any]]:
    """What `torch.compile(mode=mode)` compiles each graph with."""
    return cast(Any, torch)._TorchCompileInductorWrapper(mode, None, None)


def has_compiled() -> bool:
    """Whether torch.compile has met any code since it was last reset."""
    return COMPILER in sys.modules and bool(torch._dynamo.convert_frame.input_codes.seen)


@contextmanager
def compiling_everything(draws: bool) -> Iterator[None]:
    """Keep torch.compile from running code eagerly after many shapes or an error. The compiler must be imported.

    With `draws`, compiled code leaves its random numbers to torch's own operators.
    """
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
    from torch._dynamo import config, convert_frame
    from torch._inductor import config as inductor_config

    for function in (UncompiledMode.__torch_dispatch__, _uncompiled.__wrapped__):
        never_a_frame(function)
    limit = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    for code in filter(None, (reference() for reference in convert_frame.input_codes.seen)):
        # Code that has once hit the limit stays eager, and earlier graphs have their own draws built in.
        if draws or len(_debug_get_cache_entry_list(code)) >= getattr(config, limit):
            reset_code(code)
    settings = {limit: 2**20, f"accumulated_{limit}": 2**20, "suppress_errors": False}
    with config.patch(settings), inductor_config.patch(fallback_random=True) if draws else nullcontext():
        yield


def let_higher_order_operators_pass(mode: type[TorchDispatchMode]) -> None:
    """Make operators such as `torch.cond` and flex attention run past a mode, where they would refuse to."""
    for operator in torch._ops._higher_order_ops.values():
        operator.python_key_table.setdefault(mode, partial(_past_mode, operator))


def _past_mode(operator: Any, mode: TorchDispatchMode, *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


def unfrozen_flags() -> AbstractContextManager[Any]:
    """Allows setting torch.backends' flags, which importing torch's own test utilities forbids."""
    return getattr(torch.backends, "__allow_nonbracketed_mutation")()


def has_triton() -> bool:
    """Whether Triton is installed and supports the GPU."""
    from torch.utils._triton import has_triton

    return has_triton()


def without_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def without_python_dispatch() -> AbstractContextManager[Any]:
    """A far cheaper `without_modes`, for plain tensors only: it turns tensor subclasses off too."""
    return cast(Any, torch._C)._DisableTorchDispatch()


def forget_redistributions() -> None:
    """DTensor caches how it moved a sharded embedding's indices, with a mask that belongs to one dtype of weights."""
    plans = getattr(sys.modules.get("torch.distributed.tensor._redistribute"), "_gen_transform_infos", None)
    getattr(plans, "cache_clear", lambda: None)()
