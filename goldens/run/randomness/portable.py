"""Makes torch's own random functions draw from the portable stream."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from goldens.base.devices import computes_in_place
from goldens.base.torch_private import replaced_trunc_normal, without_modes
from goldens.numerics import stream
from goldens.numerics.draws import HostDraws, draw_into, float32, words_on_device
from goldens.run.dispatch.modes import Args, KernelMode, Kwargs, bind, name_of, tensors_in
from goldens.run.randomness import deferred_draws
from goldens.run.randomness.draw_ledger import DrawLedger
from goldens.run.subject import origins

Fill = Callable[[Tensor, int], object]

_OFFSET_STEP = 4
"""A CUDA generator's offset must be a multiple of this."""
_MOST_KEYS = 2**20


def _uniform(target: Tensor, key: int, given: Kwargs) -> None:
    low, high = float(given.get("from", 0)), float(given.get("to", 1))
    start, width = float32(low), float32(high - low)
    draw_into(target, key, lambda draws: draws.uniform() * width + start)
    if target.is_floating_point() and target.element_size() == 2 and high > low:
        # Rounding to half precision can reach the excluded upper end.
        ends = torch.tensor([high, low], dtype=target.dtype)
        target.detach().clamp_(max=torch.nextafter(ends[0], ends[1]).item())


def _normal(target: Tensor, key: int, given: Kwargs) -> None:
    mean, std = given.get("mean", 0.0), given.get("std", 1.0)
    shift = 0.0 if isinstance(mean, Tensor) or isinstance(std, Tensor) else mean
    scale = (1.0 if isinstance(std, Tensor) else std) * (math.sqrt(0.5) if target.is_complex() else 1.0)
    draw_into(target, key, lambda draws: draws.float32(draws.normal_quantile(draws.open_uniform()) * scale + shift))
    if isinstance(std, Tensor):
        target.detach().mul_(std.detach())
    if isinstance(mean, Tensor) or isinstance(std, Tensor):
        target.detach().add_(mean.detach() if isinstance(mean, Tensor) else mean)


def _bernoulli(target: Tensor, key: int, given: Kwargs) -> None:
    chance: Any = given["p"] if "p" in given else given["self"]
    if isinstance(chance, Tensor):
        drawn = torch.empty(target.shape, dtype=torch.float32, device=target.device)
        target.detach().copy_(draw_into(drawn, key, lambda draws: draws.uniform()) < chance)
    else:
        draw_into(target, key, lambda draws: draws.uniform() < float32(chance))


def _integers(target: Tensor, key: int, given: Kwargs) -> None:
    low: Any = given.get("low", given.get("from", 0))
    high: Any = given.get("high", given.get("to"))
    if high is None and target.is_floating_point():
        high = min(round(2 / torch.finfo(target.dtype).eps), 2**24) + 1
    elif high is None:
        high = 2 if target.dtype is torch.bool else torch.iinfo(target.dtype).max + 1
    draw_into(target, key, lambda draws: draws.integers(int(low), int(high)))


def _permutation(target: Tensor, key: int, given: Kwargs) -> None:
    if computes_in_place(target):
        # With the top bit flipped, int64 sorts the words as unsigned numbers.
        words = words_on_device(key, 0, target.numel(), target.device).bitwise_xor_(-(2**63))
        target.copy_(words.argsort(stable=True))
    else:
        target.copy_(torch.from_numpy(np.argsort(stream.words(key, 0, target.numel()), kind="stable")))


def _exponential(target: Tensor, key: int, given: Kwargs) -> None:
    rate = given.get("lambd", 1.0)
    # This one is always drawn on the host, since a GPU's logarithm has other last bits.
    stream.fill(target, lambda at, count: (-np.log(stream.open_uniform(key, at, count)) / rate).astype(np.float32))


def _multinomial(target: Tensor, key: int, given: Kwargs) -> None:
    weights = given["self"].detach().to(target.device if computes_in_place(target) else "cpu").double()
    if given["replacement"]:
        totals = weights.cumsum(-1)
        drawn = draw_into(weights.new_empty(target.shape), key, lambda draws: draws.open_uniform())
        target.copy_(torch.searchsorted(totals, drawn * totals[..., -1:]))
    else:
        waits = torch.empty_like(weights)
        _exponential(waits, key, {})
        target.copy_((weights / waits).topk(target.shape[-1]).indices)


_FILLERS: dict[str, Callable[[Tensor, int, Kwargs], None]] = {
    name: filler
    for filler, names in (
        (_uniform, "rand rand_like uniform uniform_"),
        (_normal, "randn randn_like normal normal_"),
        (_bernoulli, "bernoulli bernoulli_"),
        (_integers, "randint randint_like random_"),
        (_permutation, "randperm"),
        (_exponential, "exponential_"),
        (_multinomial, "multinomial"),
    )
    for name in names.split()
}


def _draw_key(generator: torch.Generator | None) -> int:
    """One int64 from torch's generator, so that `manual_seed` and checkpoint replay keep working."""
    source = generator or torch.default_generator
    if source.device.type == "cpu":
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=source))
    # A GPU's generator has other numbers than the CPU's. Its state is a seed and an offset, so the offset counts the
    # draws, and the key is the one that a CPU generator with that seed would give next.
    offset = source.get_offset()
    source.set_offset(offset + _OFFSET_STEP)
    index = offset // _OFFSET_STEP % _MOST_KEYS
    return _keys_of_seed(source.initial_seed(), 1 << index.bit_length())[index]


@lru_cache(maxsize=16)
def _keys_of_seed(seed: int, count: int) -> list[int]:
    generator = torch.Generator("cpu").manual_seed(seed)
    with without_modes():
        return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator).tolist()


def _result_of(func: Any, args: Args, kwargs: Kwargs, generator: torch.Generator | None) -> Tensor:
    """Run the real operation for its checks, shape and dtype, without advancing the generator."""
    source = generator or torch.default_generator
    state = source.get_state()
    try:
        return func(*args, **kwargs)
    finally:
        source.set_state(state)


@cache
def may_draw(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags and func.namespace == "aten"


class PortableRandomness(KernelMode):
    """Replaces the values of torch's random operations with the stream's.

    It notes whether anything was drawn, and the operations that it cannot replace.
    """

    lets_compile = True

    def __init__(self, ledger: DrawLedger | None = None, defers: bool = False) -> None:
        """A model's build has a `ledger`, and the origins of its tensors are noted. It may defer its draws."""
        super().__init__()
        self.ledger, self.defers = ledger, defers
        self.drew = False
        self.uncovered: set[str] = set()

    def handle(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if deferred_draws.any_waiting():
            fills = may_draw(func) and name_of(func) in _FILLERS and name_of(func).endswith("_")
            deferred_draws.settle(tensors_in((args[1:] if fills else args, kwargs)))
        if not may_draw(func):
            result = self.call(func, args, kwargs)
            if self.ledger:
                self.ledger.follow(func, args, kwargs, result)
                origins.note_operation(func, args, kwargs, result)
            return result
        if any(isinstance(argument, Tensor) and argument.is_meta for argument in args):
            return func(*args, **kwargs)
        name, given = name_of(func), bind(func, args, kwargs)
        if any(given.get(flag) in (False, 0.0) for flag in ("train", "training", "dropout_p", "dropout")):
            return func(*args, **kwargs)
        self.drew = True
        if name == "native_dropout":
            return self._dropout(given["input"], given["p"])
        if name not in _FILLERS:
            if "backward" not in name:
                self.uncovered.add(name)
            result = func(*args, **kwargs)
            for tensor in tensors_in(result) if self.ledger else ():
                origins.note_draw(tensor)
            return result
        generator = given.get("generator")
        if name.endswith("_"):
            target = given.pop("self")  # A draw that waits must not keep its parameter alive.
            # An empty tensor has the arguments checked without paying for a second fill.
            if len(tensors_in(args)) == 1:
                _result_of(func, (target.new_empty(0), *args[1:]), kwargs, generator)
        else:
            target = _result_of(func, args, kwargs, generator)
        if not target.is_meta:
            self.draw(target, _draw_key(generator), generator, lambda into, key: _FILLERS[name](into, key, given))
            if self.defers and len(tensors_in(args)) > 1:  # Its other arguments may change meanwhile.
                deferred_draws.settle([target])
            if self.ledger and not name.endswith("_"):  # As in bernoulli(chances), where the chances were drawn too.
                self.ledger.follow(func, args, kwargs, target)
        return target

    def draw(self, target: Tensor, key: int, generator: torch.Generator | None, fill: Fill) -> None:
        """Call `fill(target, key)`, through the ledger. A user's own generator is free of the order of other draws."""

        def fill_with(key: int) -> None:
            if self.defers:
                deferred_draws.defer(target, lambda tensor: fill(tensor, key))
            else:
                fill(target, key)

        if self.ledger and generator is None:
            self.ledger.draw(target, key, fill_with)
        else:
            fill_with(key)
        if self.ledger:
            origins.note_draw(target)

    @staticmethod
    def _dropout(source: Tensor, rate: float) -> tuple[Tensor, Tensor]:
        """CUDA's fused dropout, with the mask that the CPU's `bernoulli_` gets."""
        mask = torch.empty_like(source, dtype=torch.bool)
        _bernoulli(mask, _draw_key(None), {"p": 1 - rate})
        return source * mask * (1 / (1 - rate) if rate < 1 else 0.0), mask


def _trunc_normal(
    mode: PortableRandomness,
    tensor: Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: torch.Generator | None = None,
) -> Tensor:
    if tensor.is_meta:
        return tensor
    # Rounding hides the last bits of erf(), which differ between C libraries.
    low, high = (round((1 + math.erf((end - mean) / (std or 1) / math.sqrt(2))) * 2**29) / 2**30 for end in (a, b))

    def values(draws: HostDraws) -> Any:
        normal = draws.normal_quantile(draws.open_uniform() * (high - low) + low)
        return draws.float32((normal * std + mean).clip(a, b))

    # This is called above the mode, so the key is itself a portable draw, and the mode learns that the model draws.
    device = generator.device if generator else "cpu"
    key = int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))
    with without_modes():
        mode.draw(tensor, key, generator, partial(draw_into, recipe=values))
    return tensor


@contextmanager
def portable_randomness(ledger: DrawLedger | None = None, defers: bool = False) -> Iterator[PortableRandomness]:
    """Make torch's random functions give the same values on every device, in every dtype and in every release."""
    mode = PortableRandomness(ledger, defers)
    with replaced_trunc_normal(partial(_trunc_normal, mode)), mode:
        yield mode


@contextmanager
def randomness_on_call() -> Iterator[PortableRandomness]:
    """As `portable_randomness`, for another mode that will hand it each operation that may draw.

    Every mode on the stack is a trip through Python for every operation, and few operations draw.
    """
    mode = PortableRandomness()
    with replaced_trunc_normal(partial(_trunc_normal, mode)):
        yield mode
