"""Gradient scalers: the steps that they skip, and their kernels in an fp64 run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import Optimizer

from goldens.base.torch_private import never_a_frame, tree_map_only, without_modes
from goldens.run.dispatch.modes import Args, KernelMode, Kwargs, bind, name_of, tensors_in

_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_COUNTERS = {
    "_amp_foreach_non_finite_check_and_unscale_": ("found_inf", "inv_scale"),
    "_amp_update_scale_": ("self", "found_inf"),
    **dict.fromkeys(_FUSED, ("state_steps", "grad_scale", "found_inf")),
}
"""The arguments that each kernel reads as fp32, whatever the weights' dtype."""


@contextmanager
def watching_scalers(
    steps_taken: Callable[[], int], stepped: Callable[[Optimizer, float, bool], None], limit: float
) -> Iterator[None]:
    """Tell `stepped` of each step of a scaler: the optimiser, the scale, and whether it was skipped.

    Every scale is held to at most `limit`.

    torch has no hook for either, so two of GradScaler's methods are wrapped while the loop runs.
    """
    step, scale = GradScaler.step, GradScaler.scale

    @never_a_frame
    def watched_step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = steps_taken()
        result = step(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled():
            stepped(optimizer, scaler.get_scale(), steps_taken() == before)
        return result

    def limited_scale(scaler: GradScaler, outputs: Any) -> Any:
        if limit < float("inf") and scaler.is_enabled() and scaler.get_scale() > limit:
            scaler.load_state_dict(scaler.state_dict() | {"scale": limit})
        return scale(scaler, outputs)

    with mock.patch.multiple(GradScaler, step=watched_step, scale=limited_scale):
        yield


class Fp32Counters(KernelMode):
    """Hands scales, flags and step counts to their kernels in fp32, since an fp64 run has promoted them too."""

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        names = _COUNTERS.get(name_of(func))
        if names is None or any(hasattr(tensor, "full_tensor") for tensor in tensors_in(args)):
            return func(*args, **kwargs)
        given = bind(func, args, kwargs)
        if isinstance(given.get("lr"), Tensor) and given["lr"].is_cuda:
            names = (*names, "lr")
        wide = {name: given[name] for name in names if name in given}
        with without_modes(), torch.no_grad():
            narrow = tree_map_only(Tensor, Tensor.float, wide)
            arguments = given | narrow
            result = func(arguments.pop("self"), **arguments)
            for name in wide.keys() & {"self", "found_inf"}:
                if wide[name] is not None:
                    wide[name].copy_(narrow[name])
        return result if result is None else given["self"]
