"""Finds the scores that a model chooses its tokens from, and keeps a narrow lane on the tokens of a wider one."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from goldens.base.torch_private import has_compiled, without_modes
from goldens.decoding.keys import CHOICES, scores_key
from goldens.run.dispatch.modes import Args, Intercept, Kwargs, bind, name_of
from goldens.run.hooks.modules import hooked
from goldens.run.hooks.traceable import with_each_tensor
from goldens.run.probes import Probe
from goldens.run.subject.builder import Subject
from goldens.run.trees import leaves
from goldens.spec.keys import Key

ModuleCall = tuple[str, int]
"""A module's name, and the index of one of its calls."""


@dataclass(frozen=True)
class Choice:
    """One operation that ranked or sampled a module's scores, or numbers that were made from them."""

    after: ModuleCall
    operation: str
    among: Tensor
    picks: Tensor
    """Indices along the last dimension of `among`."""


@dataclass(frozen=True)
class Scores:
    """What the modules that tokens are chosen from returned before each choice."""

    by_call: dict[ModuleCall, Tensor]
    time: dict[str, int | None]
    """For each module whose scores have three dimensions, the one that counts positions, if that is known."""
    choices: Sequence[Choice] = ()

    def by_key(self) -> dict[Key, Tensor | None]:
        """Only the last position is chosen from, and only there do cached and uncached decoding have the same form."""
        last = (
            tensor if tensor.dim() != 3 or (time := self.time[module]) is None else tensor.select(time, -1)
            for (module, _), tensor in self.by_call.items()
        )
        return {scores_key(index): tensor for index, tensor in enumerate(last)}


class ScoreWatch(Probe):
    """Finds the outermost module whose result is chosen from again and again, by argmax, sampling or a beam."""

    @property
    def scores(self) -> Scores | None:
        counts = Counter(name for name, _ in self._chosen)
        names = [name for name, count in counts.items() if count >= self._fewest_choices]
        first = min(names, key=_depth, default=None)
        if first is None:
            return None
        widths = {name: scores.shape[-1] for (name, _), scores in self._chosen.items()}
        # A draft model stands beside the main one, and has its vocabulary.
        peers = [name for name in names if (_depth(name), widths[name]) == (_depth(first), widths[first])]
        time: dict[str, int | None] = {name: self._time_of(name) for name in peers} if self._as_written else {first: 1}
        by_call = {call: scores for call, scores in self._chosen.items() if call[0] in time}
        return Scores(by_call, time, [choice for choice in self._choices if choice.after in by_call])

    def extra_outputs(self) -> dict[Key, Tensor | None]:
        return self.scores.by_key() if self.scores else {}

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        self._chosen: dict[ModuleCall, Tensor] = {}
        self._rows: dict[ModuleCall, int] = {}
        self._choices: list[Choice] = []
        self._calls: Counter[str] = Counter()
        self._latest: tuple[ModuleCall, Tensor] | None = None
        self._as_written = subject.case.rules.as_written
        # A classifier chooses once too, so one choice is decoding only where the model says so.
        self._fewest_choices = 1 if getattr(subject.call, "__name__", "") == "generate" else 2
        with hooked(dict(subject.module.named_modules()), lambda name: partial(self._returned, name)):
            yield subject

    @contextmanager
    def during_forward(self) -> Iterator[None]:
        with Intercept(self._handle), ExitStack() as stack:
            if self._as_written:
                stack.enter_context(_Exits(self._note))
            yield

    def _returned(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if (scores := _scores_in(output)) is not None:
            self._latest = (name, self._calls[name]), _copy(scores)  # A decoder may divide them in place.
        self._calls[name] += 1

    def _note(self, among: Tensor) -> ModuleCall | None:
        """If these numbers may come from the latest scores, note that those are chosen from, and give their call."""
        if not self._latest or among.shape[-1] % self._latest[1].shape[-1]:  # Beams are chosen among all at once.
            return None
        call, scores = self._latest
        self._chosen[call] = scores
        self._rows.setdefault(call, among.numel() // scores.shape[-1])
        return call

    def _handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        result, name = func(*args, **kwargs), name_of(func)
        if name in CHOICES and args[0].is_floating_point() and args[0].dim():
            picks = result[1] if isinstance(result, tuple) else None if name == "max" else result
            dim = bind(func, args, kwargs).get("dim", -1)
            self._chose(name, args[0], 0 if args[0].dim() == 1 else dim, picks)
        return result

    def _chose(self, operation: str, among: Tensor, dim: int | None, picks: Tensor | None) -> None:
        if (call := self._note(among)) and picks is not None and dim is not None and among.numel():
            with without_modes():
                ranked = picks if picks.dim() == among.dim() else picks.unsqueeze(dim)
                self._choices.append(Choice(call, operation, *(_copy(t).movedim(dim, -1) for t in (among, ranked))))

    def _time_of(self, name: str) -> int | None:
        """Positions grow in number from call to call, or fall to one with a cache. Each row is chosen from once."""
        calls = [call for call, scores in self._chosen.items() if call[0] == name and scores.dim() == 3]
        sizes = [[self._chosen[call].shape[dim] for call in calls] for dim in (0, 1)]
        by_sizes = [dim for dim in (0, 1) if _counts_positions(sizes[dim])]
        by_rows = [dim for dim in (0, 1) if sizes[1 - dim] == [self._rows[call] for call in calls]]
        if len(by_sizes) == 1 or len(by_rows) == 1:
            return by_sizes[0] if len(by_sizes) == 1 else by_rows[0]
        return 1 if {*sizes[0], *sizes[1]} == {1} else None


@dataclass
class _Turn:
    """One call of a guided module. The turns form a chain, so that compiled code needs no new graph for each."""

    wide: Tensor | None
    own: Tensor | None = None
    following: "_Turn | None" = None


class ScoreGuide(Probe):
    """Keeps the model's own scores, and hands the decoder those of a wider run in their place.

    The decoder then makes the wider run's choices, so a near-tie flips no token, and every position can be judged.
    With `rounds`, it gets them in the dtype of the model's own, as it does outside a test.
    """

    needs_eager = False

    def __init__(self, guide: Scores, rounds: bool = False) -> None:
        self.guide, self._rounds = guide, rounds

    @property
    def own(self) -> Scores:
        turns = {call: self._turns[call].own for call in self.guide.by_call}
        return Scores({call: own for call, own in turns.items() if own is not None}, self.guide.time)

    def extra_outputs(self) -> dict[Key, Tensor | None]:
        return self.own.by_key()

    @contextmanager
    def attached(self, subject: Subject) -> Iterator[Subject]:
        if has_compiled():  # A graph that was compiled without the hooks would be run without them.
            torch.compiler.reset()
        self._turns: dict[ModuleCall, _Turn] = {}
        modules = {name: subject.module.get_submodule(name) for name in self.guide.time}
        with hooked(modules, lambda name: _guiding(self._chain(name), self._rounds)):
            yield subject

    def _chain(self, name: str) -> _Turn:
        chain = _Turn(None)
        for index in reversed(range(1 + max(index for module, index in self.guide.by_call if module == name))):
            turn = self._turns[name, index] = _Turn(self.guide.by_call.get((name, index)))
            turn.following, chain.following = chain.following, turn
        return chain


def _guiding(chain: _Turn, rounds: bool) -> Callable[[nn.Module, Any, Any], Any]:
    """A forward hook that takes one turn after another. torch.compile can trace it."""

    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        turn = chain.following
        if turn is None:
            return None
        chain.following = turn.following
        own = _scores_in(output)
        if own is None or turn.wide is None:
            return None
        turn.own = _copy(own)
        if own.shape != turn.wide.shape:
            return None
        # Half precision would round near-ties into exact ones.
        guided = turn.wide.to(own.device, own.dtype if rounds else torch.float32, copy=True)
        if own.requires_grad:
            guided = guided + (own - own.detach()).nan_to_num()
        return with_each_tensor(lambda tensor: guided if tensor is own else tensor, output)

    return hook


class _Exits(TorchFunctionMode):
    """Tells of floating tensors that are handed to NumPy or to Python, where a token may be chosen unseen."""

    def __init__(self, left: Callable[[Tensor], object]) -> None:
        super().__init__()
        self._left = left

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__) and args[0].is_floating_point() and args[0].dim():
            self._left(args[0])
        return func(*args, **kwargs or {})


def _depth(name: str) -> tuple[bool, int]:
    return bool(name), name.count(".")


def _counts_positions(sizes: list[int]) -> bool:
    grows = all(earlier < later for earlier, later in pairwise(sizes))
    return len(sizes) > 1 and (grows or (sizes[0] > 1 and set(sizes[1:]) == {1}))


def _scores_in(output: Any) -> Tensor | None:
    """The tensor named "logits", or else the first floating one."""
    # torch.compile can follow the usual forms without the general walk.
    usual = output[0] if isinstance(output, (tuple, list)) and len(output) and not hasattr(output, "logits") else output
    usual = output.get("logits") if isinstance(output, dict) else usual
    if _may_be_scores(usual):
        return usual
    found = {path: leaf for path, leaf in leaves(output) if _may_be_scores(leaf)}
    return found.get("logits", next(iter(found.values()), None))


def _may_be_scores(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and not value.is_nested
    return is_dense and value.is_floating_point() and value.dim() > 0 and value.numel() > 0


def _copy(tensor: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return tensor.detach().clone()
    with without_modes():
        return tensor.detach().clone()
