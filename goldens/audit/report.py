"""An audit in words."""

from goldens.audit.result import GRADIENT, OUTPUT, ROUNDING, WEIGHTS, Audit, Caught
from goldens.base.wording import counted, module_label, printable

LEGEND = (
    "The table gives the smallest fault caught. out, grad: the relative error in a module's output or its gradient\n"
    "(w: in its weights; all: only zeroing it). half: a round trip through that dtype. miss: not caught. -: not tried."
)


def describe_audit(audit: Audit) -> str:
    lanes = list(audit.caught.values())
    names = list(dict.fromkeys(name for lane in lanes for name in lane))
    rows = [
        [*audit.caught, ""],
        [*(_cells("out", "grad", "half") for _ in lanes), "module"],
        *(
            [*(_row(lane.get(name, {})) for lane in lanes), module_label(name)]
            for name in names
            if any(lane.get(name) for lane in lanes)
        ),
    ]
    lines = [
        *("".join(f"{cell:21}" for cell in row[:-1]) + row[-1] for row in rows),
        *(f"UNREACHED {module_label(name)}: {why}" for name, why in audit.unreached.items()),
        *(f"not audited {module_label(name)}: {why}" for name, why in audit.unknown.items()),
    ]
    headline = f"{audit.case}: {counted(len(names), 'module')}, {len(audit.unreached) or 'none'} unreached"
    return "\n".join(printable(line).rstrip(" ") for line in (headline, *(f"  {line}" for line in lines)))


def _cells(output: str, gradient: str, rounding: str) -> str:
    return f"{output:7}{gradient:7}{rounding}"


def _row(caught: Caught) -> str:
    def cell(kind: str) -> str:
        size = caught.get(kind, "-")
        return "miss" if size is None else size if isinstance(size, str) else "all" if size == 1 else f"{size:.0e}"

    if WEIGHTS in caught:
        return _cells(cell(WEIGHTS) + "w" * isinstance(caught[WEIGHTS], float), "-", "-")
    return _cells(cell(OUTPUT), cell(GRADIENT), cell(ROUNDING))
