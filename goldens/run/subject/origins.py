"""Knows where a model's tensors got their values: from a draw, a formula or a checkpoint.

That decides which weights are seeded. It is part of the file format, from version 3 of the rules.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Flag, auto
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from goldens.base.enums import TextEnum
from goldens.base.torch_private import own_buffers, own_parameters, version_of, without_modes
from goldens.run.dispatch.modes import OVERWRITING, Args, Kwargs, name_of, only_creates, tensors_in
from goldens.run.dispatch.poison import ALLOCATORS
from goldens.run.state.layouts import is_whole, storage_of


class Origin(Flag):
    """What went into a tensor's values. With none of these, it is all one number."""

    CONSTANT = 0
    UNSET = auto()
    """It has never been written to."""
    DRAWN = auto()
    INITIALISED = auto()
    """A draw filled it directly, as an initialiser does."""
    COMPUTED = auto()
    """A formula such as `arange`."""
    LITERAL = auto()
    """A list of numbers, or an array."""
    LOADED = auto()
    UNKNOWN = auto()
    """It was made before `model()` was called, or where no operation shows."""


class Kept(TextEnum):
    """Why a weight is not seeded. The text completes "kept ..."."""

    LOADED = "as model() loaded them"
    TABLE = "as model() computed them, since they are frozen"
    HELD = "as they were before model() was called, since they look trained"
    PACKED = "as model() quantised or packed them, and fp64 runs on the values that they stand for"
    OFFLOADED = "where device_map put them, so their values and gradients are not compared"


_NOT_INHERITED = Origin.UNSET | Origin.INITIALISED
_COPIES = frozenset({"clone", "_to_copy", "copy_"})
_FILLED = frozenset({"zeros", "ones", "full", "scalar_tensor"})
_GAINS_AND_SHIFTS = ("weight", "bias", "gamma", "beta")

# These outlive one call of model(), since a cached loader gives the same tensors to the next.
_origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
_versions: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def origin_of(tensor: Tensor) -> Origin:
    storage = storage_of(tensor)
    return Origin.UNKNOWN if storage is None else _origins.get(storage, Origin.UNKNOWN)


def _mark(tensor: Tensor, origin: Origin) -> None:
    if (storage := storage_of(tensor)) is not None:
        _origins[storage] = origin
        _versions.pop(storage, None)


def note_draw(target: Tensor) -> None:
    if storage_of(target) is not None:
        rest = Origin.INITIALISED if is_whole(target) else origin_of(target) & ~Origin.UNSET
        _mark(target, Origin.DRAWN | rest)


def note_operation(func: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
    """Note that an operation's results come from whatever its arguments came from."""
    name = name_of(func)
    if name == "lift_fresh":
        with without_modes():
            varies = storage_of(result) is not None and not result.is_meta and not _is_constant(result)
        _mark(result, Origin.LITERAL if varies else Origin.CONSTANT)
    elif name == "set_":  # As unpickling points a tensor at the bytes of a file.
        if origin_of(result) == Origin.UNKNOWN:
            _mark(result, Origin.LOADED)
    elif not func.is_view:
        overwrites = name in OVERWRITING and storage_of(args[0]) is not None and is_whole(args[0])
        origin = _origin_of_result(name, tensors_in((args[1:] if overwrites else args, kwargs)))
        for tensor in tensors_in(result):
            in_place = not overwrites and bool(args) and tensor is args[0]
            _mark(tensor, origin | (origin_of(tensor) & Origin.INITIALISED) if in_place else origin)


def _origin_of_result(name: str, read: list[Tensor]) -> Origin:
    if name in ALLOCATORS:
        return Origin.UNSET
    if only_creates(name):
        return Origin.CONSTANT
    if not read:
        return Origin.CONSTANT if name in _FILLED or name in OVERWRITING else Origin.COMPUTED
    origin = Origin.CONSTANT
    for tensor in read:
        origin |= origin_of(tensor)
    return origin if name in _COPIES and len(read) == 1 else origin & ~_NOT_INHERITED


def _is_constant(tensor: Tensor) -> bool:
    flat = tensor.detach().reshape(-1)
    return bool((flat == flat[:1]).all())


class LoadWatch:
    """Watches one call of `model()` for the loading that no operation shows."""

    def __init__(self) -> None:
        self._constructed: set[int] = set()
        self._copied_versions: dict[int, int] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        load, deepcopy = nn.Module.load_state_dict, nn.Parameter.__deepcopy__

        def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            report = load(module, *args, **kwargs)
            for name, tensor in module.state_dict(keep_vars=True).items():
                if name not in report.missing_keys and isinstance(tensor, Tensor):
                    _mark(tensor, origin_of(tensor) | Origin.LOADED)
            return report

        def copy(parameter: nn.Parameter, memo: Any) -> nn.Parameter:
            made = deepcopy(parameter, memo)
            self._copied_versions[id(made)] = self._version(parameter)
            return made

        def registered(module: nn.Module, name: str, tensor: Tensor | None) -> None:
            self._constructed.add(id(module))

        with (
            mock.patch.object(nn.Module, "load_state_dict", load_state_dict),
            mock.patch.object(nn.Parameter, "__deepcopy__", copy),
            register_module_parameter_registration_hook(registered),
            register_module_buffer_registration_hook(registered),
        ):
            yield

    def conclude(self, model: nn.Module) -> None:
        """Settle the origins of the finished model's tensors."""
        for module in model.modules():
            for _, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
                if tensor is None or (storage := storage_of(tensor)) is None or tensor.is_inference():
                    continue
                if _versions.get(storage, version_of(tensor)) != version_of(tensor):
                    _mark(tensor, Origin.UNKNOWN)  # The user has trained it or loaded it since the last call.
                elif id(module) in self._constructed and Origin.UNKNOWN in origin_of(tensor):
                    _mark(tensor, origin_of(tensor) | Origin.LOADED)
                _versions[storage] = version_of(tensor)

    def kept(self, model: nn.Module, weights: Mapping[str, Tensor], held: set[str] | None) -> dict[str, Kept]:
        """Which of `weights` are not to be seeded. `held` says so for those of unknown origin, once that is decided."""
        kept = {name: why for name, tensor in weights.items() if (why := _why_kept(name, tensor))}
        unknown = {name: t for name, t in weights.items() if name not in kept and Origin.UNKNOWN in origin_of(t)}
        if held is None:
            held = set(unknown) if unknown and self._look_trained(model, unknown) else set()
        return kept | {name: Kept.HELD for name in unknown if name in held}

    def _look_trained(self, model: nn.Module, weights: Mapping[str, Tensor]) -> bool:
        """A fixture's model may be pretrained, or hold random values that the next process will not have."""
        paths = [module.name_or_path for module in model.modules() if hasattr(module, "name_or_path")]
        if paths:  # transformers says where a model came from.
            return any(paths)
        # torch's initialisers write to a weight once, and most others zero the biases of linear layers.
        biases = (own_parameters(m).get("bias") for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d))
        zeroed = any(bias is not None and Origin.UNKNOWN in origin_of(bias) and not bias.any() for bias in biases)
        return not zeroed and all(self._version(t) != 1 for t in weights.values() if isinstance(t, nn.Parameter))

    def _version(self, parameter: Tensor) -> int:
        return self._copied_versions.get(id(parameter), 0 if parameter.is_inference() else version_of(parameter))


def _why_kept(name: str, weight: Tensor) -> Kept | None:
    origin = origin_of(weight)
    if Origin.LOADED in origin or origin == Origin.LITERAL:
        return Kept.LOADED
    if weight.requires_grad or not isinstance(weight, nn.Parameter) or origin == Origin.UNSET:
        return None
    if origin == Origin.DRAWN | Origin.INITIALISED or Origin.UNKNOWN in origin:
        return None
    if origin == Origin.CONSTANT and name.endswith(_GAINS_AND_SHIFTS) and bool(((weight == 0) | (weight == 1)).all()):
        return None
    return Kept.TABLE


def stays_its_own(tensor: Tensor, theirs: Origin) -> bool:
    """Whether a model's tensor keeps its values, where its reference's is not seeded and has the origin `theirs`."""
    own = origin_of(tensor)
    if Origin.DRAWN in theirs and Origin.LOADED not in theirs:
        return False
    if Origin.LOADED in own:
        return True
    if tensor.requires_grad or own in (Origin.UNSET, Origin.DRAWN | Origin.INITIALISED):
        return False
    return own != Origin.CONSTANT or Origin.LOADED not in theirs  # Zeros are a place for the reference's checkpoint.
