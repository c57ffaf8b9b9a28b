"""What the model received and returned in an optimiser step, and what the backward passes made of it.

None of it depends on how the step's batch was cut into micro-batches, or else its name says how it was cut.
"""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from goldens.base.wording import counted
from goldens.loops.watch import sketches
from goldens.loops.watch.calls import ModelCall
from goldens.numerics.summary import Summary
from goldens.run.trees import leaves, map_tensors
from goldens.spec.loop_keys import Part


class Clues:
    """Gathers the clues of one optimiser step at a time. `stack` removes its hooks."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._hooked: Any = WeakIdKeyDictionary()
        self._sums: dict[tuple[Part, str], Summary] = {}
        self._counts: Counter[tuple[Part, str]] = Counter()
        self._gradients: dict[str, Summary] = {}
        self.first_calls: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        """The arguments of each module's first call, in the first optimiser step."""

    def watch_gradients(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            if weight.requires_grad and type(weight) is nn.Parameter and weight not in self._hooked:
                self._hooked[weight] = True
                self._stack.enter_context(weight.register_hook(torch.compiler.disable(partial(self._made, name))))

    def called(self, call: ModelCall, is_first_step: bool) -> None:
        self._end_backward()
        inputs = _tensors(call.module, dict(enumerate(call.args)) | call.kwargs)
        if is_first_step and not self.first_calls:
            self._add(Part.FIRST_INPUT, sketches.sketched(inputs))
        if is_first_step and call.module not in self.first_calls:
            with sketches.unobserved():
                self.first_calls[call.module] = copied((call.args, call.kwargs))
        for part, tensors in ((Part.INPUT, inputs), (Part.OUTPUT, _tensors(call.module, call.output))):
            with sketches.unobserved():
                rows = {name: tensor.sum(0) if tensor.dim() > 1 else tensor.sum() for name, tensor in tensors.items()}
            self._add(part, sketches.sketched(rows))
            self._counts.update((part, name) for name, tensor in tensors.items() if not tensor.dim())

    def take(self) -> dict[tuple[Part, str], Summary]:
        """The clues since the last call of this method, in the order in which they arose."""
        self._end_backward()
        found = {}
        for (part, name), summary in self._sums.items():
            count = self._counts[part, name]
            found[part, f"{name} ({counted(count, 'time')})".lstrip() if count else name] = summary
        self._sums, self._counts = {}, Counter()
        return found

    def _add(self, part: Part, summaries: dict[str, Summary]) -> None:
        for name, summary in summaries.items():
            self._sums[part, name] = sketches.total(self._sums.get((part, name)), summary)

    def _made(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._gradients[name] = sketches.total(self._gradients.get(name), sketches.sketched({"": gradient})[""])

    def _end_backward(self) -> None:
        """Keep the direction alone. Its length depends on the loss scale and on how micro-batches are weighted."""
        made, self._gradients = sketches.pooled(self._gradients), {}
        if made.norm:
            self._add(Part.BACKWARD, {"": sketches.with_values(made, sketches.values_of(made) / made.norm)})
            self._counts[Part.BACKWARD, ""] += 1


def copied(tree: Any) -> Any:
    return map_tensors(lambda _, tensor: tensor.detach().clone(), tree)


def _tensors(module: str, tree: Any) -> dict[str, Tensor]:
    return {
        ":".join(filter(None, [module, path])): sketches.comparable(leaf)
        for path, leaf in leaves(tree)
        if isinstance(leaf, Tensor) and not leaf.is_nested
    }
