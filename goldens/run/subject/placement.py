"""Models whose weights are not simply in memory: those that `device_map=` has placed, and those on the meta device."""

import sys

import torch
from torch import Tensor, nn

from goldens.run.lean.large_weights import replace_parameters
from goldens.run.subject.weights import parameters_of


def is_placed(model: nn.Module) -> bool:
    """Whether accelerate's hooks move its tensors, as they do for a `device_map` with several places."""
    return "accelerate.hooks" in sys.modules and any("_hf_hook" in vars(module) for module in model.modules())


def offloaded_weights(model: nn.Module) -> set[str]:
    """The weights that the model's own hooks load for the time of each call. They load them in any lane's dtype."""
    return {name for name, weight in parameters_of(model).items() if weight.is_meta} if is_placed(model) else set()


def give_addresses(model: nn.Module) -> None:
    """Move the meta parameters of a model that is about to be seeded to the CPU. No page of theirs is touched."""
    on_meta: list[Tensor] = [weight for weight in model.parameters() if weight.is_meta]
    replace_parameters(model, {weight: torch.empty_like(weight, device="cpu") for weight in on_meta})
