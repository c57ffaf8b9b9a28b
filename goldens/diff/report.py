"""What changed between two goldens, in words."""

import math

from goldens.base.wording import counted, module_label, printable, shortened
from goldens.diff.difference import Difference, Widened
from goldens.report.text import findings_table, renamed_keyword

_DRIFT = 1.1


def describe_difference(change: Difference, limit: int | None = None) -> list[str]:
    """What changed between two goldens, with at most `limit` rows of each kind."""
    lines = [f"DROPPED the {lane} lane" for lane in change.dropped]
    if change.renames:
        pairs = ", ".join(f"{old!r} to {new!r}" for renames in change.renames for old, new in renames.items())
        lines.append(f"renamed{'' if change.values else ', values unchanged'}: {pairs}")
    lines += shortened(change.facts, limit)
    if change.undeclared:
        lines.append(
            "This looks like a rename, which gave the weights other values. To see whether anything else changed, "
            f"restore the old golden and declare {renamed_keyword(change.undeclared)}"
        )
    if change.values:
        first = "" if change.culprit is None else f", first in {module_label(change.culprit)}"
        lines += [
            f"values changed in {counted(len(change.values), 'tensor')}{first}:",
            *(f"  {row}" for row in findings_table(change.values, limit)),
        ]
    # New values round differently, which moves every tolerance a little.
    drifted = [row for row in change.widened if change.values and row.factor < _DRIFT]
    if widened := change.widened[: len(change.widened) - len(drifted)]:
        rows = shortened([_widening(row) for row in widened], limit)
        lines += [f"{counted(len(widened), 'tolerance')} widened:", *(f"  {row}" for row in rows)]
    if drifted:
        most = math.ceil(100 * (drifted[0].factor - 1))
        lines.append(f"{counted(len(drifted), 'tolerance')} grew with the new values, by at most {most}%")
    return list(map(printable, lines))


def _widening(row: Widened) -> str:
    growth = f"{row.factor:.3g}x" if row.factor >= 1.01 else f"+{100 * (row.factor - 1):.2g}%"
    size = f" ({growth})" if row.factor < math.inf else ""
    return f"WIDENED {row.column} {row.key}: {row.before:.2e} to {row.after:.2e}{size}"
