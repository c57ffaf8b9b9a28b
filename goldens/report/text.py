"""Results in words."""

import json
import math
from collections.abc import Mapping, Sequence

from goldens.base.wording import advising, printable, record_command, shortened
from goldens.judge.compare import Finding
from goldens.judge.golden import Golden
from goldens.judge.outcome import Numbers, Outcome, Verdict
from goldens.report.places import culprit_words, describe_elements, source_lines
from goldens.report.segments import segments_table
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
    # Beside changed numbers, what changed in the structure matters less.
    is_aside = outcome.verdict != Verdict.STRUCTURE and failed and not outcome.stage
    lines = source_lines(outcome) + shortened(outcome.changes, 2 if is_aside else 2 * _ROWS)
    if failed:
        rows = _ROWS // 2 if outcome.failed_segments or outcome.stage else _ROWS
        tally = [] if outcome.headline else [_tally(outcome)]
        lines += [*tally, *findings_table(failed, rows), *_worst_element(outcome, failed)]
    if outcome.renamed:
        lines.append(f"This looks like a rename. With {renamed_keyword(outcome.renamed)}, the numbers match")
    if outcome.failed_segments:
        lines += segments_table(outcome.failed_segments, _ROWS // 2)
    if outcome.verdict == Verdict.PRECISION and (outcome.stage or not outcome.headline):
        excesses = [finding.excess for finding in failed] + [step.excess for step in outcome.failed_segments]
        worst = max(excesses, default=math.inf)
        size = (
            f"the error is up to {worst:,.1f} times the tolerance" if worst < math.inf else "values are lost outright"
        )
        lines.append(f"fp64 still matches, so the fault is in this lane alone: {size}")
    if outcome.eager_passes:
        lines.append(f"eager passes in this lane, so the fault is in the {outcome.via or 'compiled'} run alone")
    lines += outcome.notes
    versions = describe_versions(outcome)
    with advising(outcome.advice):
        lines = [
            *shortened(lines, _MOST_LINES - 3 - len(versions)),
            *versions,
            outcome.next_step or _next_step(outcome),
        ]
    what = outcome.headline or _HEADLINES[outcome.verdict]
    headline = f"{head}{what}{culprit_words(outcome)}{_scope(failed)}"
    if outcome.verdict == Verdict.STRUCTURE and not (outcome.stage or outcome.next_step):
        headline += ", but the numbers are the same" if outcome.compared else ", and the numbers were not compared"
    return "\n".join(map(printable, [headline, *(f"  {line}" for line in lines)]))


def describe_versions(outcome: Outcome) -> list[str]:
    """A line on the libraries whose versions are not the recorded ones, if there are any."""
    versions = {"torch": (outcome.recorded_with, outcome.checked_with)} | outcome.libraries
    others = [f"{name} {was}, now {now}" for name, (was, now) in versions.items() if was != now]
    return [f"recorded with {'; '.join(others)}"] if others else []


def older_rules(name: str, golden: Golden) -> list[str]:
    """A remark on what recording again would add, if the golden has older rules than a new one."""
    if not golden.rules.as_written:
        more = "copies of the model" if golden.options.loop else "the no_grad path, writes to inputs, model.half()"
        left_out = f"loaded weights, frozen tables, uninitialised memory, {more} and more"
    elif golden.options.loop and not golden.rules.finds_loose_copies:
        left_out = "copies of the weights that are kept in NumPy or as loose tensors"
    else:
        return []
    return [f"its golden has older rules, which leave out {left_out}. To add them: {record_command(name, '--force')}"]


def _by_importance(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.key.kind != Kind.OUTPUT, -finding.excess))


def _worst_element(outcome: Outcome, failed: Sequence[Finding]) -> list[str]:
    elements = {wrong.key: wrong for wrong in outcome.elements}
    return [describe_elements(elements[f.key]) for f in _by_importance(failed) if f.key in elements][:1]


def renamed_keyword(renames: Mapping[str, str]) -> str:
    return f"renamed={json.dumps(renames, ensure_ascii=False)}"


def findings_table(findings: Sequence[Finding], limit: int | None) -> list[str]:
    """A table of errors and tolerances: the outputs first, and then the worst."""
    ordered = _by_importance(findings)
    width = max(len("tensor"), *(len(printable(finding.key)) for finding in ordered[:limit]))
    rows = [
        f"{printable(f.key):{width}} {_number(f.error, f):>8} {_number(f.allowed, f):>8} {f.remark}".rstrip()
        for f in ordered
    ]
    return [f"{'tensor':{width}} {'error':>8} {'allowed':>8}", *shortened(rows, limit)]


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
    return "; ".join(parts if outcome.next_step else [*parts, "inputs and weights are unchanged"])


def _next_step_without_golden(outcome: Outcome) -> str:
    held = f"It is held to the golden of {outcome.same_as}"
    if outcome.verdict == Verdict.STRUCTURE and not outcome.stage:
        return f"{held}. Where names or forms differ, define weight_map() or outputs()."
    if outcome.verdict == Verdict.PRECISION and not any(finding.far_beyond_rounding for finding in outcome.findings):
        return f"{held}. If this error is acceptable, name the tensor in this case's widen=."
    return f"{held}. If that case fails too, start there."


def _next_step(outcome: Outcome) -> str:
    device = outcome.lane.device_type
    if outcome.renamed:
        return f"Add that keyword to the case. Once it passes, {record_command(outcome.case)} stores the new names."
    if outcome.numbers == Numbers.SAME:
        return f"To accept the new structure: {record_command(outcome.case, '--same-numbers')}"
    if outcome.eager_passes and outcome.verdict != Verdict.PRECISION:
        cause = "That is a bug, not rounding. " * (outcome.verdict == Verdict.MATH)
        return f"{cause}Recording again would not help, since goldens are recorded eagerly."
    if outcome.same_as and not outcome.only_in_parallel:
        return _next_step_without_golden(outcome)
    if outcome.stage and outcome.verdict in (Verdict.STRUCTURE, Verdict.CHANGED) and not outcome.via:
        return f"If this is intended: {record_command(outcome.case, '--accept-precision')}"
    far = any(finding.far_beyond_rounding for finding in outcome.findings)
    if outcome.verdict == Verdict.PRECISION and outcome.via and not far:
        return (
            f"If this error is acceptable, name the tensor in the case's widen=, then: {record_command(outcome.case)}"
        )
    if outcome.only_in_parallel:
        return "Check the sharding and the collective operations. Recording again would not help."
    if outcome.verdict == Verdict.PRECISION:
        if device == "cpu" and not outcome.has_reference:
            return f"If this is intended: {record_command(outcome.case, '--accept-precision')}"
        if any(f.beyond_rounding for f in outcome.findings) or any(s.beyond_rounding for s in outcome.failed_segments):
            command = record_command(outcome.case, "--calibrate", device, "--accept-precision")
            return f"That looks like a bug, not like rounding. If it is intended: {command}"
        return f"If this is the kernel's own rounding: {record_command(outcome.case, '--calibrate', device)}"
    if outcome.has_reference and outcome.verdict != Verdict.SETUP:
        return f"If this is intended, change the reference too, then: {record_command(outcome.case)}"
    return f"If this is intended: {record_command(outcome.case)}"
