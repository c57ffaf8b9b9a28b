"""Finds the scores that a model chooses its tokens from, and keeps a narrow lane on the tokens of a wider one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from goldens.base.torch_private import without_modes
from goldens.capture.modes import Args, KernelMode, Kwargs, name_of
from goldens.capture.probes import Probe
from goldens.capture.subject import Subject
from goldens.capture.trees import children_of, leaves, map_children
from goldens.spec.decoding import CHOICES, scores_key
from goldens.spec.keys import Key


@dataclass(frozen=True)
class Scores:
    """What one module returned before each choice."""

    module: str
    by_call: dict[int, Tensor]
    """By the index of the module's call."""

    def by_key(self) -> dict[Key, Tensor | None]:
        """Only the last position is chosen from, and only there do cached and uncached decoding have the same form."""
        last = (tensor[:, -1] if tensor.dim() == 3 else tensor for tensor in self.by_call.values())
        return {scores_key(index): tensor for index, tensor in enumerate(last)}


class ScoreWatch(Probe):
    """Finds the outermost module whose result is chosen from again and again, by argmax, sampling or a beam."""

    @property
    def scores(self) -> Scores | None:
        names = [name for name, calls in self._chosen.items() if len(calls) >= self._fewest_choices]
        name = min(names, key=lambda name: (bool(name), name.count(".")), default=None)
        return None if name is None else Scores(name, self._chosen[name])

    def extra_outputs(self) -> dict[Key, Tensor | None]:
        return self.scores.by_key() if self.scores else {}

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self._chosen: dict[str, dict[int, Tensor]] = defaultdict(dict)
        self._calls: Counter[str] = Counter()
        self._latest: tuple[str, int, Tensor] | None = None
        # A classifier chooses once too, so one choice is decoding only where the model says so.
        self._fewest_choices = 1 if getattr(subject.call, "__name__", "") == "generate" else 2
        with ExitStack() as stack:
            for name, module in subject.module.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(partial(self._returned, name)))
            yield subject

    def during_forward(self) -> AbstractContextManager[Any]:
        return _Choices(self._chose)

    def _returned(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if (scores := _scores_in(output)) is not None:
            self._latest = name, self._calls[name], _copy(scores)  # A decoder may divide them in place.
        self._calls[name] += 1

    def _chose(self, among: Tensor) -> None:
        if self._latest:
            name, index, scores = self._latest
            if among.shape[-1] % scores.shape[-1] == 0:  # A beam search chooses among several beams' scores.
                self._chosen[name][index] = scores


class ScoreGuide(Probe):
    """Keeps the model's own scores, and hands the decoder those of a wider run in their place.

    The decoder then makes the wider run's choices, so a near-tie flips no token, and every position can be judged.
    """

    def __init__(self, guide: Scores) -> None:
        self._guide = guide

    def extra_outputs(self) -> dict[Key, Tensor | None]:
        return self._own.by_key()

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self._own, self._calls = Scores(self._guide.module, {}), 0
        with subject.module.get_submodule(self._guide.module).register_forward_hook(self._returned):
            yield subject

    def _returned(self, module: nn.Module, args: Any, output: Any) -> Any:
        index, self._calls = self._calls, self._calls + 1
        own, wide = _scores_in(output), self._guide.by_call.get(index)
        if own is None or wide is None:
            return None
        self._own.by_call[index] = _copy(own)
        if own.shape != wide.shape:
            return None
        # Half precision would round near-ties into exact ones.
        guided = wide.to(own.device, torch.float32, copy=True)
        if own.requires_grad:
            guided = guided + (own - own.detach()).nan_to_num()
        return _replaced(output, own, guided)


class _Choices(KernelMode):
    def __init__(self, chose: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._chose = chose

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if name_of(func) in CHOICES and args[0].is_floating_point() and args[0].dim():
            self._chose(args[0])
        return func(*args, **kwargs)


def _scores_in(output: Any) -> Tensor | None:
    """The tensor named "logits", or else the first floating one."""
    found = {
        path: leaf
        for path, leaf in leaves(output)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim() and leaf.numel() and not leaf.is_nested
    }
    return found.get("logits", next(iter(found.values()), None))


def _copy(tensor: Tensor) -> Tensor:
    with without_modes():
        return tensor.detach().clone()


def _replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    if value is old:
        return new
    children = children_of(value)
    return value if children is None else map_children(lambda _, child: _replaced(child, old, new), value, children)
