"""Decodes format 3: format 2's fields, with the rules in a field of their own. See docs/methods/format.md."""

import math
from dataclasses import replace
from typing import Any

from goldens.judge.golden import Golden
from goldens.spec.renames import is_valid
from goldens.spec.rules import LATEST_RULES, Rules
from goldens.store import format_2
from goldens.store.index import fits, refuse_unknown, require

_RULES = {"version": int, "seed_names": {str: str}, "fills_padding": bool, "upstream": {str: float}, "kept": [str]}
_ADDED = {"rules": _RULES, "writes": [str], "excused": {str: str}}


def decode(data: bytes, index: dict[str, Any]) -> Golden:
    added = {name: index.get(name) for name in _ADDED}
    require(type(added["rules"]) is dict, "its index is malformed")
    refuse_unknown("rule", index["rules"].keys() - _RULES.keys())
    require(fits(added, _ADDED), "its index is malformed")
    rules = Rules(**index["rules"] | {"kept": frozenset(index["rules"]["kept"])})
    refuse_unknown("version of the rules", {rules.version} - set(range(1, LATEST_RULES + 1)))
    require(is_valid(rules.seed_names), "a rename is malformed")
    require(all(0 < factor < math.inf for factor in rules.upstream.values()), "an upstream factor is malformed")
    golden = format_2.decode(data, {name: value for name, value in index.items() if name not in _ADDED})
    return replace(golden, format=3, rules=rules, writes=index["writes"], excused=index["excused"])
