"""A port's result as JSON, and as one HTML page."""

import json
from dataclasses import asdict
from importlib.resources import files

from goldens.foreign.result import PortResult, Row
from goldens.report.data import finite_or_none
from goldens.report.html import page_environment
from goldens.report.plot import Point, plot_of

FORMAT = 1
_COPIED = ("case", "precision", "ok", "verdict", "first_wrong", "culprit", "output_judged", "unpaired", "notes")


def as_json(result: PortResult) -> str:
    """Strict JSON in ASCII. An infinite error is null."""
    data = {"format": FORMAT, **{name: getattr(result, name) for name in _COPIED}, "rows": list(map(_row, result.rows))}
    return json.dumps(data, allow_nan=False) + "\n"


def render_html(result: PortResult) -> str:
    """The page is ASCII, and has no script and nothing to fetch."""
    first = next(iter(result.wrong), None)
    points = [Point(row.name, "backward" if row.gradient else "forward", row, row is first) for row in result.rows]
    template = page_environment().from_string((files("goldens.foreign") / "port.html.jinja").read_text("utf-8"))
    page = template.render(result=result, plot=plot_of(points, result.culprit))
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _row(row: Row) -> dict[str, object]:
    return asdict(row) | {"error": finite_or_none(row.error), "allowed": finite_or_none(row.allowed), "ok": row.ok}
