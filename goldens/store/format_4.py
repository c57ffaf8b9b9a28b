"""Decodes format 4: format 3's fields, the versions of libraries, and two more rules. See docs/methods/format.md."""

from dataclasses import replace
from typing import Any

from goldens.judge.golden import Golden
from goldens.spec.keys import Key, Kind
from goldens.store import format_3
from goldens.store.index import fits, parsed, require

OPTIONAL_RULES = ("checkpoint", "quantised")
"""A file leaves them out while they are false."""


def decode(data: bytes, index: dict[str, Any]) -> Golden:
    require(fits(index.get("libraries"), {str: str}), "its index is malformed")
    require(type(index.get("rules")) is dict, "its index is malformed")
    rules = dict(index["rules"])
    flags = {name: rules.pop(name, False) for name in OPTIONAL_RULES}
    require(all(type(flag) is bool for flag in flags.values()), "its index is malformed")
    older = {name: value for name, value in index.items() if name != "libraries"}
    golden = format_3.decode(data, older | {"rules": rules})
    for key in golden.of_kind(Kind.MAIN_GRAD):
        require(parsed(Key.parse, key.name) in golden.tensors, "a gradient of its main output is malformed")
    return replace(golden, format=4, libraries=index["libraries"], rules=replace(golden.rules, **flags))
