"""The class keywords of a GoldenCase: their types, their typos, and the names of variants."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any, Literal, TypedDict

import torch

from goldens.base.errors import CaseError
from goldens.invariants.invariant import Invariant
from goldens.numerics.summary import dtype_name
from goldens.run.executors.deployed import Backend
from goldens.spec.case import HOOKS, Case, suggestion


class CaseOptions(TypedDict, total=False):
    """The fields of `Case` that are not functions, for editors and type checkers."""

    name: str
    train: bool
    weights: Literal["auto", "seeded", "keep"]
    gradients: Literal["all", "parameters", "none"]
    dtypes: Collection[torch.dtype] | None
    devices: Collection[str]
    autocast: bool
    compile: str | None
    timing: Mapping[str, float | None]
    widen: Mapping[str, float]
    allow: Collection[Literal["nan", "overflow", "zeros"]]
    budget: int | None
    seed: int
    stepwise: bool
    own_autocast: bool
    renamed: Mapping[str, str]


class ClassOptions(CaseOptions, total=False):
    """Every class keyword of a GoldenCase."""

    variants: Mapping[str, Any] | Sequence[Any] | None
    backends: Sequence[Backend]
    invariants: Sequence[Invariant]
    parallel: Sequence[Any]
    same_as: type


CASE_OPTIONS = tuple(field.name for field in dataclasses.fields(Case) if field.name not in (*HOOKS, "loop", "same_as"))
OPTIONS = tuple(dict.fromkeys([*CASE_OPTIONS, *ClassOptions.__annotations__]))


def reject_typos(cls: type, options: Mapping[str, Any]) -> None:
    """Raise CaseError for a keyword, attribute or method that would silently do nothing."""
    for name in options:
        if name in HOOKS:
            raise CaseError(f"{cls.__name__}: {name} is a method, not a class keyword. Write `def {name}(self...)`.")
        if name not in OPTIONS:
            hint = suggestion(name, OPTIONS) or f" The options are {', '.join(OPTIONS)}."
            raise CaseError(f"{cls.__name__}: there is no option {name!r}.{hint}")
    for name, value in vars(cls).items():
        if name in OPTIONS and not callable(value):
            raise CaseError(
                f"{cls.__name__}: options are class keywords, so the attribute {name} would do nothing. "
                f"Write `class {cls.__name__}(..., {name}=...)`."
            )
        if callable(value) and name not in HOOKS and not name.startswith("_"):
            undefined = [hook for hook in HOOKS if not hasattr(cls, hook)]
            if close := difflib.get_close_matches(name, undefined, n=1, cutoff=0.87):
                raise CaseError(
                    f"{cls.__name__}: did you mean {close[0]}() rather than {name}()? If not, name it _{name}()."
                )


def named_variants(case: str, variants: object) -> Mapping[str, Any]:
    """Each variant's value by its name. A class without variants has one, whose name is empty."""
    if variants is None:
        return {"": None}
    if isinstance(variants, Mapping) and variants and all(isinstance(name, str) and name for name in variants):
        return variants
    if not isinstance(variants, list | tuple | range) or not variants:
        raise CaseError(f"{case}: variants must be a list of the values that self.variant takes, or a dict of them.")
    named: dict[str, Any] = {}
    for value in variants:
        name = _name_of(case, value)
        if name in named:
            raise CaseError(
                f"{case}: the variants {named[name]!r} and {value!r} would both be named {name!r}. "
                "Remove one, or give variants a dict from a name to each value."
            )
        named[name] = value
    return named


def _name_of(case: str, value: object) -> str:
    """The name is part of the golden's name, so it must be the same in every process and release."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, str | int | float | torch.device | None):
        return str(value) or "empty"
    if isinstance(value, list | tuple):
        is_shape = all(type(item) is int for item in value)
        return ("x" if is_shape else "-").join(_name_of(case, item) for item in value) or "empty"
    if isinstance(value, Mapping):
        return ",".join(f"{_name_of(case, key)}={_name_of(case, item)}" for key, item in value.items()) or "empty"
    if callable(value) and (name := getattr(value, "__name__", "")).isidentifier():
        return name
    raise CaseError(
        f"{case}: a variant of type {type(value).__name__} has no name that lasts. "
        "Give variants a dict from a name to each value."
    )
