"""What the decoders of all formats share: reading the index and arrays, and refusing what is malformed."""

import json
import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from goldens.base.errors import DamagedGolden
from goldens.store import limits, seal

T = TypeVar("T")


def invalid(problem: str) -> DamagedGolden:
    return seal.Broken(f"is not a valid golden: {problem}.")


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise invalid(problem)


def refuse_unknown(what: str, names: set[Any]) -> None:
    if names:
        raise DamagedGolden(f"has the {what} {min(names)!a}, which this release does not know. Upgrade torch-goldens.")


def parsed(parse: Callable[[str], T], text: str) -> T:
    """Read a precision, a column or a key from its text."""
    try:
        return parse(text)
    except ValueError:
        raise invalid("it lists an unknown lane or kind of tensor") from None


def read_index(data: bytes, offset: int, length: int) -> dict[str, Any]:
    require(length <= limits.MAX_INDEX_BYTES, f"its index is over {limits.MAX_INDEX_BYTES:,} bytes")
    require(seal.SIZE <= offset <= len(data) - length, "its index lies outside the file")
    text = data[offset : offset + length]
    require(_depth(text) <= limits.MAX_INDEX_DEPTH, f"its index nests deeper than {limits.MAX_INDEX_DEPTH}")
    try:
        index = json.loads(text.decode("ascii"))
    except ValueError:
        index = None
    require(type(index) is dict, "its index is malformed")
    return index


def _depth(text: bytes) -> int:
    outside_strings = b"".join(re.sub(rb"\\.", b"", text).split(b'"')[::2])
    codes = np.frombuffer(outside_strings, dtype=np.uint8) | 0x20  # [ and ] become { and }.
    steps = (codes == ord("{")).astype(np.int8) - (codes == ord("}"))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def fits(value: Any, form: Any) -> bool:
    """Whether a JSON value has a form.

    A form is a type, a one-item list for "list of", a tuple for "one of", `{str: form}` for "dict of", or a dict of
    required fields.
    """
    if isinstance(form, type):
        return type(value) is form
    if isinstance(form, tuple):
        return type(value) in form
    if isinstance(form, list):
        return type(value) is list and all(fits(item, form[0]) for item in value)
    if type(value) is not dict:
        return False
    if str in form:
        return all(fits(item, form[str]) for item in value.values())
    return value.keys() == form.keys() and all(fits(value[name], form[name]) for name in form)


def read_array(data: bytes, offset: int, stored: str, shape: tuple[int, ...]) -> np.ndarray:
    dtype, count = _little_endian(stored), math.prod(shape)
    require((count or math.prod(size or 1 for size in shape)) < 2**56, "a tensor is too large")
    if not count:
        return np.empty(shape, dtype)
    require(seal.SIZE <= offset <= len(data) - count * dtype.itemsize, "a tensor lies outside the file")
    return np.ndarray(shape, dtype, data, offset)


@cache
def _little_endian(stored: str) -> np.dtype:
    return np.dtype("<" + stored)
