"""A report as one HTML page. It has no script and loads nothing."""

from collections.abc import Callable, Iterable, Iterator
from xml.etree.ElementTree import Element, tostring

from dd_harness.evaluation import wording
from dd_harness.evaluation.report import CaseResult, Report, Score

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
MAX_LISTED = 500

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5b6678; --line: #dde2ea; --paper: #fff;
  --candidate: #5b9bf0; --baseline: #c2c9d4; --good: #15703c; --bad: #b3261e }
@media (prefers-color-scheme: dark) { :root { --ink: #e8ecf3; --faint: #a0aabb; --line: #333b49;
  --paper: #14181f; --candidate: #2f6fca; --baseline: #586174; --good: #62d38f; --bad: #ff8f87 } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
.PASSED { color: var(--good) } .FAILED, .INTERRUPTED, .REGRESSED, .ERROR { color: var(--bad) }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem }
dt, th, .note { color: var(--faint) } dd { margin: 0; overflow-wrap: anywhere }
.note { margin: 0 0 .8rem; font-size: .9rem }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
  gap: 0 3rem }
.chart { display: grid; grid-template-columns: fit-content(30%) 1fr; gap: .6rem .8rem;
  align-items: center; overflow-wrap: anywhere }
.line { display: grid; grid-template-columns: 1fr 6.5rem; gap: .6rem; align-items: center;
  font-size: .85rem; font-variant-numeric: tabular-nums }
svg { width: 100%; height: 16px; overflow: visible } line { stroke: var(--ink) }
.track { fill: none; stroke: var(--line) }
.candidate { fill: var(--candidate); border-color: var(--candidate) }
.baseline { fill: var(--baseline); border-color: var(--baseline) }
.key { border-left-width: .9em; border-left-style: solid; padding: 0 1em 0 .4em }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0;
  border-bottom: 1px solid var(--line); font-variant-numeric: tabular-nums }
.scores td, th { white-space: nowrap } .cases td { font-size: .9rem }
.cases td + td { overflow-wrap: anywhere; min-width: 9rem } .cases p { margin: 0 }
"""

Bar = tuple[float, tuple[float, float], str]
"""A length and a range, as parts of the whole width, and the words beside them."""


def page(report: Report) -> bytes:
    verdict = wording.verdict(report)
    style = Element("style")
    style.text = _STYLE
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"{report.dataset.name}: {verdict}"),
        style,
    )
    facts = [
        t for name, said in wording.facts(report) for t in (_tag("dt", name), _tag("dd", said))
    ]
    body = _tag(
        "body",
        _tag("h1", f"{report.dataset.name}: ", _tag("span", verdict, class_=verdict)),
        *(_tag("div", reason, class_="FAILED") for reason in report.reasons),
        _tag("dl", *facts),
        *(_scores(report) if report.scenarios else ()),
        *_cases(report),
    )
    written = tostring(_tag("html", head, body, lang="en"), "unicode", method="html")
    return f"<!doctype html>\n{written}\n".encode()


def _scores(report: Report) -> Iterator[Element]:
    scores = [score for _, row in wording.rows(report) for _, score in wording.sides(row)]
    slowest = max(score.p95_ms or 0 for score in scores) or 1

    def passing(score: Score) -> Bar:
        words = f"{score.passed}/{score.measured}" if score.measured else "not measured"
        return score.rate or 0, score.interval or (0, 0), words

    def waiting(score: Score) -> Bar:
        median, p95 = score.median_ms or 0, score.p95_ms or 0
        words = "no call" if score.median_ms is None else f"{median:.0f} ms"
        return median / slowest, (median / slowest, p95 / slowest), words

    yield _tag(
        "div",
        _chart(report, "Pass rate", "From 0 to 100%. The line is the 95% interval.", passing),
        _chart(report, "Latency", "The median. The line runs to the 95th percentile.", waiting),
        class_="charts",
    )
    yield _tag("h2", "Scores")
    yield _table("scores", *wording.table(report))


def _chart(report: Report, title: str, note: str, bar: Callable[[Score], Bar]) -> Element:
    cells = []
    for name, row in wording.rows(report):
        lines = [_line(side, *bar(score)) for side, score in wording.sides(row)]
        cells += [_tag("div", name), _tag("div", *lines)]
    sides = ("candidate", "baseline") if report.baseline else ()
    keys = [_tag("span", side, class_=f"key {side}") for side in sides]
    return _tag(
        "section",
        _tag("h2", title),
        _tag("p", note, _tag("br"), *keys, class_="note"),
        _tag("div", *cells, class_="chart"),
    )


def _line(side: str, length: float, span: tuple[float, float], words: str) -> Element:
    low, high = (f"{end:.2%}" for end in span)
    shapes = [
        _tag("rect", class_="track", width="100%", height="16"),
        _tag("rect", class_=side, width=f"{length:.2%}", height="16"),
    ]
    if low != high:
        shapes.append(_tag("line", x1=low, x2=high, y1="8", y2="8"))
        shapes += [_tag("line", x1=end, x2=end, y1="4", y2="12") for end in (low, high)]
    drawn = _tag("svg", *shapes, role="img", aria_label=f"{side}: {words}")
    return _tag("div", drawn, _tag("span", words), class_="line")


def _cases(report: Report) -> Iterator[Element]:
    if report.dataset.blind and report.cases is None:
        yield _tag("p", "The dataset is blind, so its cases are not shown.")
    yield from _listed("Failed cases", wording.failures(report))
    yield from _listed("Other cases that ended at admission", wording.ended_at_admission(report))


def _listed(title: str, cases: list[CaseResult]) -> Iterator[Element]:
    if not cases:
        return
    yield _tag("h2", f"{title} ({len(cases)})")
    if len(cases) > MAX_LISTED:
        yield _tag("p", f"The first {MAX_LISTED}. The JSON report has all.", class_="note")
    rows: Iterator[list[str | Element]] = (
        [
            _tag("span", wording.mark(case), class_=wording.mark(case)),
            case.id,
            case.input or "",
            _tag("div", *(_tag("p", said) for said in wording.remarks(case))),
        ]
        for case in cases[:MAX_LISTED]
    )
    yield _table("cases", ["result", "case", "input", "why"], rows)


def _table(kind: str, headings: list[str], rows: Iterable[Iterable[str | Element]]) -> Element:
    head = _tag("tr", *(_tag("th", heading) for heading in headings))
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("div", _tag("table", head, *body, class_=kind), class_="wide")


def _tag(tag: str, /, *content: str | Element, **attributes: str) -> Element:
    """Text comes before any element. The serialiser escapes it, so it can never be markup."""
    named = {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()}
    element = Element(tag, named)
    element.text = "".join(wording.readable(part) for part in content if isinstance(part, str))
    element.extend([part for part in content if isinstance(part, Element)])
    return element
