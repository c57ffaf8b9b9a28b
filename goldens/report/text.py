"""Results in words."""

import math
from collections.abc import Sequence

from goldens.base.wording import counted, module_label, printable, record_command
from goldens.judge.compare import Finding
from goldens.judge.difference import Difference, Widened
from goldens.judge.outcome import Outcome, Verdict
from goldens.report.steps import steps_table
from goldens.spec import keys
from goldens.spec.keys import Kind

_ROWS = 8
_MOST_LINES = 25
_HEADLINES = {
    Verdict.MATH: "the math changed",
    Verdict.PRECISION: "precision was lost",
    Verdict.CHANGED: "the numbers changed",
    Verdict.STRUCTURE: "the structure changed",
    Verdict.SETUP: "the set-up changed, so the results cannot be compared",
}


def describe(outcome: Outcome) -> str:
    """One line for a pass, and at most 25 for a failure."""
    head = f"{outcome.case} [{outcome.label}]: "
    blind = [f"zeros would pass for {outcome.blind} of {outcome.judged} tensors in this lane"] if outcome.blind else []
    if outcome.ok:
        return printable(head + "; ".join(["ok", *blind, *outcome.notes]))
    failed = [finding for finding in outcome.findings if not finding.ok]
    place = "" if outcome.culprit is None else f" in {module_label(outcome.culprit)}"
    lines = _shortened(outcome.changes, 2 * _ROWS)
    if failed:
        lines += [_tally(outcome), *findings_table(failed, _ROWS)]
    if outcome.failed_steps:
        lines += steps_table(outcome.failed_steps, _ROWS // 2)
    if outcome.verdict == Verdict.PRECISION:
        worst = max([finding.excess for finding in failed] + [step.excess for step in outcome.failed_steps])
        size = (
            f"the error is up to {worst:,.1f} times the tolerance" if worst < math.inf else "values are lost outright"
        )
        lines.append(f"fp64 still matches, so the fault is in this lane alone: {size}")
    lines += outcome.notes
    if outcome.recorded_with != outcome.checked_with:
        lines.append(f"recorded with torch {outcome.recorded_with}, now {outcome.checked_with}")
    lines = [*_shortened(lines, _MOST_LINES - 3), _next_step(outcome)]
    headline = f"{head}{_HEADLINES[outcome.verdict]}{place}{_scope(failed)}"
    return "\n".join(map(printable, [headline, *(f"  {line}" for line in lines)]))


def findings_table(findings: Sequence[Finding], limit: int | None) -> list[str]:
    """Outputs first, then the worst."""
    ordered = sorted(findings, key=lambda finding: (finding.key.kind != Kind.OUTPUT, -finding.excess))
    width = max(len("tensor"), *(len(printable(finding.key)) for finding in ordered[:limit]))
    rows = [
        f"{printable(f.key):{width}} {_number(f.error, f):>8} {_number(f.allowed, f):>8} {f.remark}".rstrip()
        for f in ordered
    ]
    return [f"{'tensor':{width}} {'error':>8} {'allowed':>8}", *_shortened(rows, limit)]


def describe_difference(change: Difference, limit: int | None = None) -> list[str]:
    lines = [f"DROPPED the {lane} lane" for lane in change.dropped] + _shortened(change.facts, limit)
    if change.values:
        lines += [
            f"values changed in {counted(len(change.values), 'tensor')}:",
            *(f"  {row}" for row in findings_table(change.values, limit)),
        ]
    if change.widened:
        rows = _shortened([_widening(row) for row in change.widened], limit)
        lines += [f"{counted(len(change.widened), 'tolerance')} widened:", *(f"  {row}" for row in rows)]
    return list(map(printable, lines))


def _widening(row: Widened) -> str:
    growth = f"{row.factor:.3g}x" if row.factor >= 1.01 else f"+{100 * (row.factor - 1):.2g}%"
    size = f" ({growth})" if row.factor < math.inf else ""
    return f"WIDENED {row.column} {row.key}: {row.before:.2e} to {row.after:.2e}{size}"


def _shortened(lines: Sequence[str], limit: int | None) -> list[str]:
    return list(lines) if limit is None or len(lines) <= limit else [*lines[:limit], f"... {len(lines) - limit} more"]


def _number(value: float, finding: Finding) -> str:
    return f"{value:.0f}" if finding.remark == "elements" else f"{value:.1e}"


def _scope(failed: Sequence[Finding]) -> str:
    kinds = {finding.key.kind for finding in failed}
    if kinds == {Kind.BUFFER}:
        return " (buffers only)"
    return " (backward only)" if kinds and kinds <= set(keys.GRADIENTS) else ""


def _tally(outcome: Outcome) -> str:
    parts = []
    for label, kinds in (("outputs", (Kind.OUTPUT,)), ("gradients", keys.GRADIENTS), ("buffers", (Kind.BUFFER,))):
        passed = [finding.ok for finding in outcome.findings if finding.key.kind in kinds]
        if passed:
            parts.append(f"{label} match" if all(passed) else f"{passed.count(False)} of {len(passed)} {label} differ")
    return "; ".join([*parts, "inputs and weights are unchanged"])


def _next_step(outcome: Outcome) -> str:
    device = outcome.lane.device_type
    if outcome.verdict == Verdict.PRECISION and outcome.via:
        return (
            f"If this error is acceptable, name the tensor in the case's widen=, then: {record_command(outcome.case)}"
        )
    if outcome.only_in_parallel:
        return "Check the sharding and the collective operations. Recording again would not help."
    if outcome.verdict == Verdict.PRECISION:
        if device == "cpu" and not outcome.has_reference:
            return f"If this is intended: {record_command(outcome.case, '--accept-precision')}"
        if any(f.beyond_rounding for f in outcome.findings) or any(s.beyond_rounding for s in outcome.failed_steps):
            command = record_command(outcome.case, "--calibrate", device, "--accept-precision")
            return f"That looks like a bug, not like rounding. If it is intended: {command}"
        return f"If this is the kernel's own rounding: {record_command(outcome.case, '--calibrate', device)}"
    if outcome.has_reference and outcome.verdict != Verdict.SETUP:
        return f"If this is intended, change the reference too, then: {record_command(outcome.case)}"
    return f"If this is intended: {record_command(outcome.case)}"
