"""Results as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Sequence

from goldens.judge.checked import ERROR, FAILED, PASSED, SKIPPED, Checked
from goldens.judge.outcome import Outcome
from goldens.report.data import counts
from goldens.report.plot import escape, large_plot, small_plot, times
from goldens.spec.lanes import PRECISIONS

_STYLE = """
:root{color-scheme:light dark;--ink:#1c2128;--dim:#59636e;--line:#d5dae0;--page:#fff;--box:#f5f7f9;
--good:#17692f;--good-bg:#e2f5e7;--bad:#b81c28;--bad-bg:#fde4e4;--odd:#7a5200;--odd-bg:#fdf0c8;--bar:#6b9ac9}
@media(prefers-color-scheme:dark){:root{--ink:#e4e9ef;--dim:#9aa4af;--line:#39414b;--page:#10141a;--box:#1a2028;
--good:#7ddb93;--good-bg:#14301d;--bad:#ff8f8a;--bad-bg:#43191c;--odd:#edc55b;--odd-bg:#3a2e0e;--bar:#4f80b3}}
body{font:15px/1.45 system-ui,sans-serif;color:var(--ink);background:var(--page);max-width:78rem;margin:2rem auto;
padding:0 1rem}
h1{font-size:1.5rem}h2{font-size:1.2rem;margin:2.2rem 0 .3rem}h3{font-size:1rem;margin:1.2rem 0 .4rem}
h3,tbody th,li{overflow-wrap:anywhere}p,figcaption,h3 span{color:var(--dim);font-weight:400}
.grid{overflow-x:auto}table{border-spacing:2px;font-size:.8rem}th{font-weight:600;padding:.2rem .3rem}
thead th{vertical-align:bottom}tbody th{text-align:left;min-width:11rem}td{padding:0;text-align:center}
td a{display:block;padding:.2rem .4rem;min-width:1.8rem;border-radius:4px;text-decoration:none}
td a:hover{text-decoration:underline}.others{text-align:left;min-width:13rem}
.others a{display:inline-block;margin:1px 0;padding:0 .3rem;font-size:.72rem}
.passed{color:var(--good);background:var(--good-bg)}.failed{color:var(--bad);background:var(--bad-bg);font-weight:600}
.error{color:var(--odd);background:var(--odd-bg);font-weight:600}.skipped{color:var(--dim);background:var(--box)}
pre{background:var(--box);padding:.7rem;border-radius:4px;overflow-x:auto;font-size:.8rem;margin:.4rem 0}
pre.prose{white-space:pre-wrap;overflow-wrap:anywhere}
.lanes{display:grid;grid-template-columns:repeat(auto-fill,minmax(14rem,1fr));gap:.6rem}
figure{margin:0;padding:.5rem;border:1px solid var(--line);border-radius:4px;font-size:.8rem;overflow-wrap:anywhere}
:target{outline:2px solid var(--bar);outline-offset:3px;scroll-margin:3rem}
svg{display:block;width:100%;max-width:66rem}figure svg{max-width:16rem}svg text{font-size:12px;fill:var(--dim)}
.within{stroke:var(--bar)}.over{stroke:var(--bad)}.rule{stroke:var(--line);stroke-width:1}
.limit{stroke:var(--ink);stroke-width:1;stroke-dasharray:4 3}
.culprit{stroke:var(--ink);stroke-width:1.5;fill:var(--page)}.culprit text{stroke:none;fill:var(--ink);font-weight:700}
"""
_HEAD = (
    '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width,initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_Groups = Sequence[Sequence[Checked]]


def render_html(checks: Sequence[Checked]) -> str:
    """The page is ASCII, so it survives being written in any encoding."""
    groups = _grouped(checks)
    anchors = {id(check): f"r{number}" for number, group in enumerate(groups) for check in group}
    tally = [
        f"{count} {'could not run' if status == ERROR else status}" for status, count in counts(checks).items() if count
    ]
    title = f"goldens: {', '.join(tally) or 'nothing was checked'}"
    failures, passes, skips = (
        [group for group in groups if group[0].status in wanted] for wanted in ((FAILED, ERROR), (PASSED,), (SKIPPED,))
    )
    parts = [
        f"{_HEAD}<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>",
        _grid(checks, anchors),
        *_failures(failures, anchors),
        *_passes([check for group in passes for check in group], anchors),
        *_skips(skips, anchors),
        "</body></html>\n",
    ]
    return "\n".join(parts).encode("ascii", "xmlcharrefreplace").decode()


def _grouped(checks: Sequence[Checked]) -> _Groups:
    """Checks that tell one story: skips for one reason, and the lanes of a case that fail on the same evidence."""
    groups: dict[object, list[Checked]] = defaultdict(list)
    for check in checks:
        groups[check.status, _story(check)].append(check)
    return list(groups.values())


def _story(check: Checked) -> object:
    result = check.result
    if check.status == SKIPPED:
        return check.message
    if result is not None and result.verdict in ("math", "structure", "setup"):
        return (check.case, result.verdict, result.culprit, *result.changes, *result.findings)
    return (check.case, check.label if check.status == PASSED else "", check.message)


def _grid(checks: Sequence[Checked], anchors: dict[int, str]) -> str:
    """A column for each lane. Compiled, deployed and timed runs share the last: few cases have the same ones."""
    labels = dict.fromkeys(check.label for check in checks)
    lanes = sorted((label for label in labels if label.count(" ") == 1), key=_lane_order)
    has_others = len(lanes) < len(labels)
    cases: dict[str, list[Checked]] = defaultdict(list)
    for check in checks:
        cases[check.case].append(check)

    def link(check: Checked, prefix: str = "") -> str:
        word = {PASSED: "ok", SKIPPED: "skip"}.get(check.status, check.status)
        if check.status == FAILED and check.result is not None:
            word = check.result.verdict
        return f'<a class="{check.status}" href="#{anchors[id(check)]}">{escape(prefix)}{word}</a>'

    rows = []
    for case, own in cases.items():
        cells = ["".join(link(check) for check in own if check.label == lane) for lane in lanes]
        others = " ".join(link(check, f"{check.label}: ") for check in own if check.label not in lanes)
        last = f'<td class="others">{others}</td>' * has_others
        rows.append(f"<tr><th>{escape(case)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}{last}</tr>\n")
    titles = [escape(lane).replace("autocast_", "autocast ").replace(" ", "<br>") for lane in lanes]
    head = "".join(f"<th>{title}</th>" for title in titles + ["other runs"] * has_others)
    return f'<div class="grid"><table><thead><tr><td></td>{head}</tr></thead>{"".join(rows)}</table></div>'


def _lane_order(label: str) -> tuple[str, int]:
    device, _, precision = label.partition(" ")
    return device, PRECISIONS.index(precision) if precision in PRECISIONS else len(PRECISIONS)


def _failures(groups: _Groups, anchors: dict[int, str]) -> list[str]:
    parts = []
    for group in groups:
        first, lanes = group[0], ", ".join(check.label for check in group)
        message = "\n".join(map(escape, first.message.split("\n")))
        plot = "" if first.result is None else large_plot(first.result)
        parts.append(
            f'<section id="{anchors[id(first)]}"><h3><bdi>{escape(first.case)}</bdi> <span>{escape(lanes)}</span></h3>'
            f'<pre class="{"table" if plot else "prose"}">{message}</pre>{plot}</section>'
        )
    legend = "Each bar is a tensor's error over its tolerance, in the order of the run. Point at one for its name."
    return [f"<h2>Failures</h2><p>{legend}</p>", *parts] if parts else []


def _passes(checks: Sequence[Checked], anchors: dict[int, str]) -> list[str]:
    figures: dict[str, list[str]] = defaultdict(list)
    for check in checks:
        plot, caption = "", check.message
        if check.result is not None:
            plot, caption = small_plot(check.result), _margin(check.result)
        figures[check.case].append(
            f'<figure id="{anchors[id(check)]}"><b>{escape(check.label)}</b>{plot}'
            f"<figcaption>{escape(caption)}</figcaption></figure>"
        )
    parts = [f'<h3>{escape(case)}</h3><div class="lanes">{"".join(row)}</div>' for case, row in figures.items()]
    legend = "Outputs, then gradients in module order. The dashed line is the tolerance, and the base 1/1000 of it."
    return [f"<h2>Passed</h2><p>{legend}</p>", *parts] if parts else []


def _margin(outcome: Outcome) -> str:
    worst = max(outcome.findings, key=lambda finding: finding.excess, default=None)
    closest = [f"worst {times(worst.excess)} in {worst.key}"] if worst and worst.excess else ["no error"]
    blind = [f"zeros would pass for {outcome.blind} of {outcome.judged} tensors"] if outcome.blind else []
    return "; ".join([*closest, *blind, *outcome.notes])


def _skips(groups: _Groups, anchors: dict[int, str]) -> list[str]:
    items = [f'<li id="{anchors[id(group[0])]}">{len(group)} × {escape(group[0].message)}</li>' for group in groups]
    return ["<h2>Skipped</h2><ul>", *items, "</ul>"] if items else []
