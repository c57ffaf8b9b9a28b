"""Decodes format 4: format 3's fields, and the versions of libraries. docs/methods/format.md describes it."""

from dataclasses import replace
from typing import Any

from goldens.judge.golden import Golden
from goldens.spec.keys import Key, Kind
from goldens.store import format_3
from goldens.store.index import fits, parsed, require


def decode(data: bytes, index: dict[str, Any]) -> Golden:
    require(fits(index.get("libraries"), {str: str}), "its index is malformed")
    golden = format_3.decode(data, {name: value for name, value in index.items() if name != "libraries"})
    for key in golden.of_kind(Kind.MAIN_GRAD):
        require(parsed(Key.parse, key.name) in golden.tensors, "a gradient of its main output is malformed")
    return replace(golden, format=4, libraries=index["libraries"])
