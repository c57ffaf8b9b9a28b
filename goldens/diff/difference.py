"""What changed between two goldens."""

import math
from dataclasses import dataclass, field, replace

import torch

from goldens.diff.segments import segment_facts, widened_segments
from goldens.judge.blame import blame, judged_layers
from goldens.judge.compare import Finding, finding
from goldens.judge.golden import Golden, Tolerances
from goldens.judge.new_names import module_names, renamed_like, weight_names
from goldens.loops.difference import in_shared_steps, loop_facts
from goldens.numerics.summary import Gap, Summary, summarise
from goldens.spec import keys
from goldens.spec.events import Call, Crossing, Event, parse_trace
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import FP64, Column
from goldens.upgrades.renames import likely_renames

# Growth below this is the rounding of the norms that tolerances are divided by.
_SAME = 1 + 1e-9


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
    dropped: list[str]
    """The lanes that can no longer be checked."""
    renames: list[dict[str, str]] = field(default_factory=list)
    """The renames that the new golden took in. All else is compared under the new names."""
    culprit: str | None = None
    """The first module whose recorded values changed."""
    undeclared: dict[str, str] = field(default_factory=dict)
    """A rename that seems to have been recorded without `renamed=`, and so gave the weights other values."""

    def __bool__(self) -> bool:
        return bool(self.facts or self.values or self.widened or self.dropped or self.renames)


def difference(old: Golden, new: Golden) -> Difference:
    """Compare two goldens of one case."""
    renames = new.renames[len(old.renames) :] if new.renames[: len(old.renames)] == old.renames else []
    for each in renames:
        old = renamed_like(old, each, weight_names(new), module_names(new))
    reseeded = new.options.weights != "keep" and not renames
    guesses = likely_renames(old, new.tensors, new.ties) if reseeded else []
    before, after = (in_shared_steps(old, new, golden.results | golden.of_kind(*keys.SETUP)) for golden in (old, new))
    facts = _headline_facts(old, new)
    facts += [f"{key} is gone" for key in before if key not in after]
    facts += [f"{key} is new" for key in after if key not in before]
    values, alike = [], []
    loosest = old.tolerances.get(Column(new.truth), old.truth_tolerances) if old.truth == FP64 else old.truth_tolerances
    for key in (key for key in before if key in after):
        was, now = before[key], after[key]
        if was.shape != now.shape or was.inexact != now.inexact or (not was.inexact and was.dtype != now.dtype):
            facts.append(f"{key}: {_form(was)} became {_form(now)}")
        if was.shape != now.shape or was.inexact != now.inexact or was.values is None or now.values is None:
            continue
        alike.append(key)
        if was.buckets != now.buckets:
            facts.append(f"{key} is now stored {'as a sketch' if now.buckets else 'whole'}")
        values.append(finding(key, _sketched(was, now.buckets), _sketched(now, was.buckets), loosest[key]))
    widened = [row for column in new.tolerances for row in _widened(old, new, column, alike)] + _slower(old, new)
    facts = loop_facts(old, new, loosest) + facts + segment_facts(old, new)
    widened += [Widened(*row) for row in widened_segments(old, new)]
    changed = [value for value in values if not value.ok]
    same_setup = not any(value.key.kind in keys.SETUP for value in changed) and old.options.seed == new.options.seed
    # A loop's traces change with its first batch too, so they cannot say that a module is at fault.
    blames = same_setup and not guesses and not new.options.loop
    return Difference(
        facts,
        changed,
        sorted(widened, key=lambda row: -row.factor),
        [
            column
            for column in (*map(Column, old.precisions), *old.calibrated)
            if column not in new.calibrated and column.precision not in new.precisions
        ],
        renames,
        _first_changed_module(old, new, loosest, changed) if changed and blames else None,
        guesses[0] if guesses else {},
    )


def _first_changed_module(old: Golden, new: Golden, tolerances: Tolerances, changed: list[Finding]) -> str | None:
    """Blame the new golden's traces as if they were those of a failing run."""
    events: dict[Event, Summary] = {}
    calls: dict[Call, Call] = {}
    running: list[Call] = []
    for key, summary in new.of_kind(Kind.TRACE).items():
        if (event := parse_trace(key)) is None:
            continue
        # The file does not name a call's caller, but the order of its traces does.
        if event.call not in calls:
            calls[event.call] = replace(event.call, caller=running[-1].module if running else "")
            running.append(event.call)
        if event.phase == Crossing.RETURNED and event.call in running:
            del running[running.index(event.call) :]
        events[replace(event, call=calls[event.call])] = summary
    return blame(judged_layers(old, tolerances, events, shapes=False), changed)


def _form(summary: Summary) -> str:
    return "None" if summary.shape is None else f"{summary.dtype} {list(summary.shape)}"


def _sketched(summary: Summary, buckets: int) -> Summary:
    """A tensor that is stored whole, in the form of a counterpart that is not."""
    if summary.buckets or not buckets or summary.values is None:
        return summary
    return replace(summary, values=summarise(torch.from_numpy(summary.values.copy()), buckets).values, buckets=buckets)


def _ratios(golden: Golden) -> dict[tuple[str, str], float]:
    return {(what, kind): ratio[0] for kind, rows in golden.timings.items() for what, ratio in rows.items()}


def _headline_facts(old: Golden, new: Golden) -> list[str]:
    pairs = {f"option {name}": (getattr(old.options, name), value) for name, value in vars(new.options).items()}
    pairs |= {
        "format": (old.format, new.format),
        "version of the rules": (old.rules.version, new.rules.version),
        "padding rows are seeded": (old.rules.fills_padding, new.rules.fills_padding),
        "upstream factors": (old.rules.upstream, new.rules.upstream),
        "inputs that are written to": (old.writes, new.writes),
        "name": (old.name, new.name),
        "truth": (old.truth, new.truth),
        "tied weights": (old.ties, new.ties),
        "random draws": (old.draws, new.draws),
        "recorded with torch": (old.torch_version, new.torch_version),
        "recorded on": (old.device, new.device),
    }
    shared = (name for name in new.libraries if name in old.libraries)
    pairs |= {f"recorded with {name}": (old.libraries[name], new.libraries[name]) for name in shared}
    for precision, dtypes in new.output_dtypes.items():
        known = old.output_dtypes.get(precision, {})
        pairs |= {f"{key} in {precision}": (known[key], dtype) for key, dtype in dtypes.items() if key in known}
    for column in (column for column in new.tolerances if column in old.tolerances):
        blind = [len(golden.blind_tensors(column)[0]) for golden in (old, new)]
        pairs[f"tensors that {column} cannot judge"] = (blind[0], blind[1])
    ratios = [{f"time of {what} on {kind}": f"{r:.3g}x" for (what, kind), r in _ratios(g).items()} for g in (old, new)]
    pairs |= {label: (ratios[0].get(label), ratios[1].get(label)) for label in ratios[0] | ratios[1]}
    facts = [f"{label}: {was} became {now}" for label, (was, now) in pairs.items() if was != now]
    facts += [f"the {lane} lane is new" for lane in new.precisions if lane not in old.precisions]
    facts += [f"{lane} is now calibrated" for lane in new.calibrated if lane not in old.tolerances]
    facts += [f"{lane} is no longer calibrated" for lane in old.calibrated if lane not in new.tolerances]
    facts += [f"no {lane} lane: {why}" for lane, why in new.impossible.items() if lane not in old.impossible]
    facts += [f"no longer checked: {what}, since {why}" for what, why in new.excused.items() if what not in old.excused]
    facts += [f"new note: {note}" for note in new.notes if note not in old.notes]
    if old.of_kind(Kind.TRACE).keys() != new.of_kind(Kind.TRACE).keys():
        facts.append("the module calls changed")
    return facts


def _slower(old: Golden, new: Golden) -> list[Widened]:
    """A stored ratio of times is the tolerance of a timing test."""
    before = _ratios(old)
    return [
        Widened(what, f"time on {kind}", before[what, kind], ratio)
        for (what, kind), ratio in _ratios(new).items()
        if ratio > before.get((what, kind), math.inf)
    ]


def _widened(old: Golden, new: Golden, column: Column, alike: list[Key]) -> list[Widened]:
    previous = column if column in old.tolerances else column.general
    if previous not in old.tolerances:
        return []
    before, after = old.widened(previous), new.widened(column)
    rows = []
    for key in alike:
        norms = [golden.tensors[key].norm for golden in (old, new)]
        signal = all(norm > g.truth_tolerances[key].distance for norm, g in zip(norms, (old, new), strict=True))
        scales = norms if signal and old.tensors[key].inexact else (1.0, 1.0)
        was, now = (
            _effective(tolerances[key], scale) for tolerances, scale in zip((before, after), scales, strict=True)
        )
        growth = [Widened(column, key, a, b) for a, b in zip(was, now, strict=True) if b > a * _SAME]
        rows += growth[:1]
    return rows


def _effective(tolerance: Gap, scale: float) -> Gap:
    return Gap(tolerance.distance / scale, min(tolerance) / scale)
