"""Find the random generators that a dataset can reach, and tell whether two of them follow one sequence."""

import collections
import functools
import itertools
import pickle
import random
import types
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 64
_HORIZON_BYTES = 1 << 23
_GENERATORS = (random.Random, torch.Generator, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_CLOSED = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic, types.ModuleType)


class GeneratorState(NamedTuple):
    """A generator at one moment, in a form that can leave a worker process."""

    library: str
    state: bytes

    def upcoming(self, size: int) -> bytes:
        """Return the raw words that the generator would draw next."""
        if self.library == "torch":
            generator = torch.Generator().set_state(torch.frombuffer(bytearray(self.state), dtype=torch.uint8))
            return torch.empty(size // 4, dtype=torch.int32).random_(generator=generator).numpy().tobytes()
        state = pickle.loads(self.state)
        if self.library == "random":
            python = random.Random()
            python.setstate(state)
            return python.randbytes(size)
        bits = getattr(np.random, state["bit_generator"])()
        bits.state = state
        return bits.random_raw(size // 8).tobytes()


def on_one_sequence(first: GeneratorState, second: GeneratorState) -> bool:
    """Whether the two are equal, or one is the other after up to a million further draws."""
    return first == second or any(
        ahead.upcoming(32) in behind.upcoming(_HORIZON_BYTES) for behind, ahead in ((first, second), (second, first))
    )


def generator_states(roots: dict[str, Any]) -> dict[str, GeneratorState]:
    """The state of each generator that `generators_in` finds."""
    return {name: state for name, generator in generators_in(roots).items() if (state := state_of(generator))}


def generators_in(roots: dict[str, Any]) -> dict[str, Any]:
    """Each library's global generator, and each generator within `roots` by its path."""
    found = {
        "Python's global generator": cast(types.MethodType, random.seed).__self__,
        "NumPy's global generator": cast(types.MethodType, np.random.rand).__self__,
        "torch's global generator": torch.default_generator,
    }
    queue = collections.deque(roots.items())
    seen: dict[int, Any] = {}  # Holding each object keeps its id from being reused.
    while queue and len(seen) < _MAX_OBJECTS:
        path, node = queue.popleft()
        if isinstance(node, _CLOSED) or id(node) in seen:
            continue
        seen[id(node)] = node
        if state_of(node) is not None:
            found[f"the random generator {path}"] = node
        else:
            queue.extend(_children(path, node))
    return found


def reseed(generator: Any, seed: int) -> None:
    """Seed any generator that has a `state_of`, in place."""
    if isinstance(generator, random.Random):
        random.Random.seed(generator, seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.RandomState):
        bits = getattr(np.random, cast(Any, generator.get_state(legacy=False))["bit_generator"])
        generator.set_state(np.random.RandomState(bits(seed)).get_state(legacy=False))
    else:
        bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
        bits.state = type(bits)(seed).state


def state_of(node: Any) -> GeneratorState | None:
    """The state of a generator, or None for any other object."""
    if not issubclass(type(node), _GENERATORS):  # isinstance() would ask a proxy for its class.
        return None
    if isinstance(node, random.SystemRandom):
        return None
    if isinstance(node, random.Random):
        return GeneratorState("random", pickle.dumps(random.Random.getstate(node)))
    if isinstance(node, torch.Generator):
        return GeneratorState("torch", node.get_state().numpy().tobytes()) if node.device.type == "cpu" else None
    if isinstance(node, np.random.RandomState):
        state: Any = node.get_state(legacy=False)
    else:
        state = (node.bit_generator if isinstance(node, np.random.Generator) else node).state
    return GeneratorState("numpy", pickle.dumps(state)) if hasattr(np.random, state["bit_generator"]) else None


def _children(path: str, node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        yield from ((f"{path}[{key!r}]", value) for key, value in itertools.islice(node.items(), _MAX_ITEMS))
    elif isinstance(node, list | tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(itertools.islice(node, _MAX_ITEMS)))
    elif isinstance(node, functools.partial):
        yield from ((f"{path}.{name}", getattr(node, name)) for name in ("func", "args", "keywords"))
    elif isinstance(node, types.MethodType | types.BuiltinMethodType):
        yield f"{path}.__self__", node.__self__
    elif isinstance(node, types.FunctionType):
        yield from ((f"{name} (used by {node.__qualname__})", value) for name, value in _variables(node))
        return
    for name, value in getattr(node, "__dict__", {}).items():
        yield f"{path}.{name}", value
    if isinstance(node, type):
        return
    for owner in type(node).__mro__:
        # The __module__ of some types that Cython makes is no string.
        if str(owner.__module__).partition(".")[0] not in ("builtins", "typing", "torch", "numpy"):
            for name, value in vars(owner).items():
                is_slot = isinstance(value, types.MemberDescriptorType)
                yield f"{path}.{name}", getattr(node, name, None) if is_slot else value


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable is not assigned yet.
            continue
    yield "defaults", function.__defaults__
    # Following every global would walk whole libraries.
    for name in _names_in(code):
        value = function.__globals__.get(name)
        if state_of(value) is not None or getattr(value, "__module__", None) == function.__module__:
            yield name, value


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The global names of a function, with those of its generator expressions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
