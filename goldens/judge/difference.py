"""What changed between two goldens."""

import math
from dataclasses import dataclass

from goldens import keys
from goldens.judge.compare import Finding, finding
from goldens.judge.golden import Golden
from goldens.judge.summary import Gap


@dataclass(frozen=True)
class Widened:
    column: str
    key: str
    before: float
    after: float
    """Both relative to the tensor's norm, so that a tensor that merely grew is not listed."""

    @property
    def factor(self) -> float:
        return self.after / self.before if self.before else math.inf


@dataclass(frozen=True)
class Difference:
    facts: list[str]
    """Changes of options, lanes, names, shapes and timings, in words."""
    values: list[Finding]
    """The tensors whose new truth fails the old golden."""
    widened: list[Widened]

    def __bool__(self) -> bool:
        return bool(self.facts or self.values or self.widened)


def difference(old: Golden, new: Golden) -> Difference:
    before, after = (golden.of_kind(*keys.RESULTS, *keys.SETUP) for golden in (old, new))
    facts = _headline_facts(old, new)
    facts += [f"{key} is gone" for key in before if key not in after]
    facts += [f"{key} is new" for key in after if key not in before]
    values, alike = [], []
    loosest = old.bounds.get(new.truth, old.bounds[old.truth]) if old.truth == "fp64" else old.bounds[old.truth]
    for key in (key for key in before if key in after):
        if before[key].shape != after[key].shape:
            facts.append(f"{key}: shape {before[key].shape} became {after[key].shape}")
            continue
        alike.append(key)
        if before[key].buckets != after[key].buckets:
            facts.append(f"{key} is now stored {'as a sketch' if after[key].buckets else 'whole'}")
        elif before[key].values is not None or after[key].values is not None:
            values.append(finding(key, before[key], after[key], loosest[key]))
    widened = [row for column in new.bounds for row in _widened(old, new, column, alike)]
    return Difference(facts, [value for value in values if not value.ok], sorted(widened, key=lambda row: -row.factor))


def _headline_facts(old: Golden, new: Golden) -> list[str]:
    pairs = {f"option {name}": (old.options.get(name), value) for name, value in new.options.items()}
    pairs |= {
        "truth": (old.truth, new.truth),
        "lanes": (old.lanes, new.lanes),
        "calibrated lanes": ([c for c in old.bounds if " " in c], [c for c in new.bounds if " " in c]),
        "tied weights": (old.ties, new.ties),
        "random draws": (old.draws, new.draws),
        "recorded with torch": (old.torch_version, new.torch_version),
        "recorded on": (old.device, new.device),
    }
    for precision, dtypes in new.output_dtypes.items():
        known = old.output_dtypes.get(precision, {})
        pairs |= {f"{key} in {precision}": (known[key], dtype) for key, dtype in dtypes.items() if key in known}
    ratios = [
        {f"time of {what} on {kind}": f"{r[0]:.3g}x" for kind, rows in g.timings.items() for what, r in rows.items()}
        for g in (old, new)
    ]
    pairs |= {label: (ratios[0].get(label), ratios[1].get(label)) for label in ratios[0] | ratios[1]}
    facts = [f"{label}: {was} became {now}" for label, (was, now) in pairs.items() if was != now]
    if old.of_kind(keys.TRACE).keys() != new.of_kind(keys.TRACE).keys():
        facts.append("the module calls changed")
    return facts


def _widened(old: Golden, new: Golden, column: str, alike: list[str]) -> list[Widened]:
    previous = column if column in old.bounds else column.rpartition(" ")[2]
    if previous not in old.bounds:
        return []
    before, after = old.widened(previous), new.widened(column)
    rows = []
    for key in (key for key in alike if keys.kind_of(key) in keys.RESULTS):
        norms = [golden.tensors[key].norm for golden in (old, new)]
        signal = all(norm > g.bounds[g.truth][key].distance for norm, g in zip(norms, (old, new), strict=True))
        scales = norms if signal and old.tensors[key].inexact else (1.0, 1.0)
        was, now = (_effective(bounds[key], scale) for bounds, scale in zip((before, after), scales, strict=True))
        growth = [Widened(column, key, a, b) for a, b in zip(was, now, strict=True) if b > a * (1 + 1e-9)]
        rows += growth[:1]
    return rows


def _effective(bound: Gap, scale: float) -> Gap:
    return Gap(bound.distance / scale, min(bound) / scale)
