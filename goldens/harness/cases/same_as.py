"""What a class with `same_as=` takes from the class that it is held to."""

import inspect
from collections.abc import Mapping
from typing import Any

from goldens.base.errors import CaseError
from goldens.harness.cases.classes import declared_by
from goldens.spec.case import HOOKS

_SHARED_OPTIONS = (
    *("train", "weights", "gradients", "seed", "widen"),
    *("dtypes", "devices", "autocast", "own_autocast", "stepwise", "variants"),
)
_SHARED_METHODS = ("inputs", "outputs", "loss", "cast")
_OF_A_FILE = ("renamed", "timing")
"""The options that only a case with a golden of its own can have."""


def with_original(cls: type, inherited: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return a class's options. If it has `same_as=`, also give it the other class's methods that it lacks."""
    other = own.get("same_as")
    if other is None:
        return {**inherited, **own}
    if not declared_by(other):
        raise CaseError(f"{cls.__name__}: same_as={other!r} is not valid. It must be a GoldenCase that has a golden.")
    if not issubclass(cls, other):
        # Its own helpers come along, since those methods may call them.
        helpers = [name for base in other.__mro__ if not issubclass(cls, base) for name in vars(base)]
        for name in (*_SHARED_METHODS, *filter(_is_helper, helpers)):
            if hasattr(other, name) and not hasattr(cls, name):
                setattr(cls, name, inspect.getattr_static(other, name))
    shared = {name: value for name, value in other._golden_options.items() if name in _SHARED_OPTIONS}
    return shared | {name: value for name, value in inherited.items() if name not in _OF_A_FILE} | dict(own)


def _is_helper(name: str) -> bool:
    """Marks do not come along, so a port still runs where its original is skipped for want of a library."""
    return name not in HOOKS and not name.startswith(("test", "__", "_golden", "pytestmark"))
