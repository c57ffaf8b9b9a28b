"""A golden in words. Columns have fixed widths and names come last, so that one change is one line of a diff."""

import hashlib
import math
from collections.abc import Iterable, Mapping

from goldens.base.wording import counted, printable
from goldens.judge.compare import finding
from goldens.judge.golden import Golden
from goldens.loops.report import loop_remarks, loop_table
from goldens.numerics.summary import Gap, Summary
from goldens.report.segments import segment_remarks
from goldens.report.text import older_rules
from goldens.spec import keys
from goldens.spec.keys import Key, Kind
from goldens.spec.lanes import Column

_LEGEND = (
    "Tolerances are relative to the norm, unless marked: a absolute, n a count of elements.",
    "Other marks: * widened by the case, ! zeros would pass.",
)


def describe_golden(golden: Golden) -> str:
    options = ", ".join(f"{name}={value!r}" for name, value in sorted(vars(golden.options).items()))
    traces = golden.of_kind(Kind.TRACE)
    lines = [
        f"case: {golden.name}",
        f"format {golden.format}",
        f"recorded with torch {golden.torch_version} on {golden.device}; the truth is the {golden.truth} run",
        *(f"recorded with {name} {version}" for name, version in golden.libraries.items()),
        f"options: {options}",
        f"rules: version {golden.rules.version}",
        *(f"{new} is seeded as {old or 'the top module'}" for new, old in golden.rules.seed_names.items()),
        *(["the model draws random numbers"] if golden.draws else []),
        *(f"tied: {', '.join(group)}" for group in golden.ties),
        *(f"note: {note}" for note in (*golden.notes, *older_rules(golden.name, golden))),
        *(f"not checked: {what}, since {why}" for what, why in golden.excused.items()),
        f"layer traces: {len(traces)}, digest {_digest(traces.items())}",
        f"value fingerprints: {len(golden.fingerprints)}",
        "",
        *(_lane(golden, column) for column in golden.tolerances),
        *(loop_remarks(golden) + loop_table(golden) if golden.options.loop else segment_remarks(golden)),
        *(f"no {lane} lane: {why}" for lane, why in golden.impossible.items()),
        *(
            f"time of {what} on {kind}: {ratio:.3f}x ({low:.3f} to {high:.3f})"
            for kind, rows in sorted(golden.timings.items())
            for what, (ratio, low, high) in sorted(rows.items())
        ),
        "",
        *_table(golden),
        "",
        *_LEGEND,
    ]
    return "\n".join(map(printable, lines))


def _lane(golden: Golden, column: Column) -> str:
    blind, judged = golden.blind_tensors(column)
    role = " (calibrated)" if column.device_type else "" if column.precision in golden.precisions else " (not checked)"
    dtypes = [] if column.device_type else sorted(set(golden.output_dtypes.get(column.precision, {}).values()))
    counts = f"zeros would pass for {len(blind)} of {counted(judged, 'tensor')}"
    segments = golden.segments.get(column)
    counts += "; judged segment by segment too" if segments and not segments.unavailable else ""
    return f"lane {column}{role}: {counts}" + (f"; outputs are {', '.join(dtypes)}" if dtypes else "")


def _table(golden: Golden) -> list[str]:
    tolerances = {column: golden.widened(column) for column in golden.tolerances}
    blind = {column: set(golden.blind_tensors(column)[0]) for column in tolerances}

    def row(digest: str, stored: str, norm: str, cells: Mapping[Column, str], name: str) -> str:
        joined = " ".join(cells.get(column, "").ljust(max(10, len(column))) for column in tolerances)
        return f"{digest:8}  {stored:6}  {norm:9}  {joined} {name}"

    rows = [row("digest", "stored", "norm", {column: column for column in tolerances}, "tensor")]
    for key, summary in (golden.results | golden.of_kind(*keys.SETUP)).items():
        if summary.values is None:
            form = "is None" if summary.shape is None else list(summary.shape)
            rows.append(row("", "" if summary.shape is None else "shape", "", {}, f"{key} {form}"))
            continue
        cells = {
            column: _tolerance(summary, tolerances[column][key])
            + "*" * (tolerances[column][key] != golden.tolerances[column][key])
            + "!" * (key in blind[column])
            for column in tolerances
        }
        stored = "sketch" if summary.buckets else "whole"
        rows.append(row(_digest([(key, summary)]), stored, f"{summary.norm:.3e}", cells, f"{key} {_form(summary)}"))
    return rows


def _form(summary: Summary) -> str:
    nan, positive, negative, _ = summary.non_finite
    odd = f" with {nan} NaN, {positive + negative} inf" if nan + positive + negative else ""
    return f"{list(summary.shape or ())}{'' if summary.dtype == 'float64' else ' ' + summary.dtype}{odd}"


def _tolerance(summary: Summary, tolerance: Gap) -> str:
    if tolerance.distance == math.inf:
        return "any"
    if not summary.inexact:
        return f"{tolerance.distance:.0f}n" if tolerance.distance else "exact"
    # Held against itself, a tensor gives its tolerance in the units that a failure would show.
    own = finding(Key(Kind.OUTPUT), summary, summary, tolerance)
    return f"{own.allowed:.1e}{'a' * (own.remark == 'absolute')}"


def _digest(summaries: Iterable[tuple[str, Summary]]) -> str:
    digest = hashlib.sha256()
    for key, summary in summaries:
        digest.update(ascii((key, summary.shape, summary.dtype, summary.norm, tuple(summary.non_finite))).encode())
        if summary.values is not None:
            digest.update(summary.values.tobytes())
    return digest.hexdigest()[:8]
