"""Results as one HTML page, with no script and nothing to fetch. The markup is in page.html.jinja."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache

import jinja2

from goldens.base.wording import printable
from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked
from goldens.judge.outcome import Verdict
from goldens.report.causes import grouped, urgency
from goldens.report.curve import curve_plot
from goldens.report.data import counts
from goldens.report.plot import large_plot, small_plot, times
from goldens.spec.lanes import PRECISIONS, Column


def render_html(checks: Sequence[Checked]) -> str:
    """Return the page for a run's checks. It is ASCII, so it survives being written in any encoding."""
    groups = list(grouped(checks, _entry).values())
    anchors = {id(check): f"r{number}" for number, group in enumerate(groups) for check in group}
    tally = [
        f"{count} {'could not run' if status == ERROR else status}" for status, count in counts(checks).items() if count
    ]
    labels = dict.fromkeys(check.label for check in checks)
    lanes = _lanes(labels)
    page = _template().render(
        title=f"goldens: {', '.join(tally) or 'nothing was checked'}",
        lanes=lanes,
        has_other_runs=len(lanes) < len(labels),
        cases=grouped(checks, lambda check: check.case),
        failures=sorted((each for each in groups if each[0].is_fault), key=lambda g: urgency(g[0])),
        passes=grouped((check for check in checks if check.status == PASSED), lambda check: check.case),
        skips=[group for group in groups if group[0].status == SKIPPED],
        anchor=lambda check: anchors[id(check)],
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()


def page_environment() -> jinja2.Environment:
    """What every page is rendered in. It escapes users' text, and finds the style sheet and the plots' macros."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("goldens.report", "."),
        autoescape=True,
        finalize=_without_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


@cache
def _template() -> jinja2.Template:
    environment = page_environment()
    environment.filters["words"] = lambda text: printable(text).split(" ")
    helpers = {
        "word": _word,
        "places": _places,
        "caption": _caption,
        "curve_plot": curve_plot,
        "large_plot": large_plot,
        "small_plot": small_plot,
    }
    return environment.get_template("page.html.jinja", globals=helpers)


def _without_control_characters(value: object) -> object:
    """Spell out control characters in users' text. Markup, which only the templates make, keeps its line ends."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _entry(check: Checked) -> object:
    """Return equal values for checks that share an entry: skips for one reason, or lanes that fail on one finding."""
    result = check.result
    if check.status == SKIPPED:
        return check.status, check.message
    if result is not None and result.verdict in (Verdict.MATH, Verdict.STRUCTURE, Verdict.SETUP):
        evidence = (result.verdict, result.culprit, result.step, *_places(check), *result.changes, *result.findings)
        return check.status, check.case, evidence
    return check.status, check.case, check.label if check.status == PASSED else "", check.message


def _lanes(labels: Iterable[str]) -> list[Column]:
    """Return, in the grid's order, the labels that name a lane and nothing more."""
    lanes = []
    for label in labels:
        with suppress(ValueError):
            lanes.append(Column.parse(label))
    return sorted(lanes, key=lambda lane: (lane.device_type or "", PRECISIONS.index(lane.precision)))


def _word(check: Checked) -> str:
    """Return what a check's cell in the grid says."""
    if check.status == FAILED and check.result is not None:
        return check.result.stage or check.result.verdict
    return {PASSED: "ok", SKIPPED: "skip"}.get(check.status, check.status)


def _places(check: Checked) -> list[tuple[str, str]]:
    """Return a heading and a text for a failure's numbers, its source line and its operation."""
    if check.result is None:
        return []
    named = (
        ("Numbers", check.result.numbers),
        ("Location", check.result.location),
        ("Operation", check.result.operation),
    )
    return [(heading, text) for heading, text in named if text is not None]


def _caption(check: Checked) -> str:
    """Say how close a passed check came to failing."""
    outcome = check.result
    if outcome is None:
        return check.message
    worst = max(outcome.findings, key=lambda finding: finding.excess, default=None)
    closest = [f"worst {times(worst.excess)} in {worst.key}"] if worst and worst.excess else ["no error"]
    blind = [f"zeros would pass for {outcome.blind} of {outcome.judged} tensors"] if outcome.blind else []
    return "; ".join([*closest, *blind, *outcome.notes])
