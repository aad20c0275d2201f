"""An evaluation's report in words, as JUnit XML, and as one HTML page that loads nothing."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from dd_harness.base.html import bar_of, document, grid, readable, tag
from dd_harness.releases.report import CaseResult, Report, Row, Score, Spend

ALL = "all"
MAX_LISTED = 500

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def rows(report: Report) -> Iterator[tuple[str, Row]]:
    yield from report.scenarios.items()
    if report.total and len(report.scenarios) > 1:
        yield ALL, report.total


def sides_of(row: Row) -> Iterator[tuple[str, Score]]:
    yield "candidate", row.candidate
    if row.baseline:
        yield "baseline", row.baseline


def table(report: Report) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. A column that says nothing in any row is left out."""
    lines = []
    for name, row in rows(report):
        for side, score in sides_of(row):
            first, (low, high) = side == "candidate", score.interval or (0, 0)
            judged = first and row is not report.total
            lines.append(
                {
                    "scenario": name if first else "",
                    "side": side if report.baseline else "",
                    "passed": f"{score.passed}/{score.measured}",
                    "rate": rate(score),
                    "needs": f"{report.dataset.least(name) * 100:g}%" if judged else "",
                    "95% interval": f"{low * 100:.1f}-{high:.1%}" if score.interval else "",
                    "errors": str(score.errors or ""),
                    "not measured": str(score.not_measured or ""),
                    "admission only": str(score.admission_only or ""),
                    "median ms": "" if score.median_ms is None else f"{score.median_ms:.0f}",
                    "p95 ms": "" if score.p95_ms is None else f"{score.p95_ms:.0f}",
                    "cost": cost(score.spend),
                }
            )
    headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
    return headings, [[line[heading] for heading in headings] for line in lines]


def rate(score: Score) -> str:
    return "NOT_MEASURED" if score.rate is None else f"{score.rate:.1%}"


def cost(spend: Spend) -> str:
    if not spend.model_calls:
        return "unknown" if spend.unmetered_runs else "no model call"
    money = " + ".join(f"{amount} {currency}" for currency, amount in (spend.cost or {}).items())
    if money and spend.unmetered_runs:
        money = f"at least {money}"
    return (money or "unknown") + (f" ({spend.tokens} tokens)" if spend.tokens is not None else "")


def verdict_line(report: Report) -> str:
    if report.state != "finished":
        return report.state.upper()
    return "PASSED" if report.passed else "FAILED"


def facts_of(report: Report) -> Iterator[tuple[str, str]]:
    dataset = report.dataset
    yield "evaluation", f"{report.id}, by {report.by.name}, {report.started[:19]}Z"
    blind = ", blind" if dataset.blind else ""
    yield "dataset", f"{dataset.name}, {dataset.cases} cases{blind} ({dataset.hash[:12]})"
    for name, side in (("candidate", report.candidate), ("baseline", report.baseline)):
        if side:
            yield name, f"{side.label} ({side.configuration[:12]})"
    if report.done is not None:
        yield "progress", f"{report.done} of {dataset.cases} cases"
    yield "scorers", report.scorers[:12]
    if report.baseline and report.total:
        yield "changes", f"{report.total.regressions} regressed, {report.total.mended} mended"


def failures(report: Report) -> list[CaseResult]:
    """Regressions first."""
    failed = (case for case in report.cases or () if case.candidate.failed)
    return sorted(failed, key=lambda case: not case.regressed)


def remarks(case: CaseResult) -> list[str]:
    """What is said beside the candidate's verdict."""
    return [str(said) for said in (*case.candidate.misses, case.candidate.admission) if said]


def ended_at_admission(report: Report) -> list[CaseResult]:
    """Those that are not among the failures. Calls that were allowed and not made come first."""
    ended = (c for c in report.cases or () if c.candidate.admission and not c.candidate.failed)
    return sorted(ended, key=lambda c: str(c.candidate.admission))


def mark(case: CaseResult) -> str:
    return "REGRESSED" if case.regressed else case.candidate.verdict


def junit(report: Report) -> bytes:
    root = Element("testsuites", name=readable(report.dataset.name))
    suite = _add(root, "testsuite", name=f"{report.dataset.name} (verdict)")
    properties = _add(suite, "properties")
    frozen = {"dataset": report.dataset.hash, "configuration": report.candidate.configuration}
    for name, value in {"evaluation": report.id, **frozen, "scorers": report.scorers}.items():
        _add(properties, "property", name=name, value=value)
    verdict = _add(suite, "testcase", classname=report.dataset.name, name="evaluation passed")
    if not report.passed:
        kind = "failure" if report.state == "finished" else "error"
        _add(verdict, kind, message="; ".join(report.reasons) or report.state)
    for scenario, row in report.scenarios.items():
        suite = _add(root, "testsuite", name=scenario)
        group, score = f"{report.dataset.name}.{scenario}", row.candidate
        if report.cases is None:
            told = _add(_add(suite, "testcase", classname=group, name="score"), "system-out")
            told.text = f"{score.passed} of {score.measured} passed: {rate(score)}"
            if score.admission_only:
                told.text += f"; {score.admission_only} ended at admission"
        for case in report.cases or ():
            if case.scenario == scenario:
                _add_case(suite, group, case)
    for holder in (root, *root):
        holder.set("tests", str(len(holder.findall(".//testcase"))))
        for attribute, kind in _COUNTED.items():
            holder.set(attribute, str(len(holder.findall(f".//{kind}"))))
    indent(root)
    written: bytes = tostring(root, "utf-8", xml_declaration=True)
    return written + b"\n"


def _add_case(suite: Element, group: str, case: CaseResult) -> None:
    result = case.candidate
    seconds = f"{(result.latency_ms or 0) / 1000:.3f}"
    test = _add(suite, "testcase", classname=group, name=case.id, time=seconds)
    if result.verdict == "NOT_MEASURED":
        cause = result.admission or "the case has no expectation"
        _add(test, "skipped", message=f"NOT_MEASURED: {cause}")
    elif result.failed:
        kind = "error" if result.verdict == "ERROR" else "failure"
        why = _add(test, kind, type=mark(case), message="; ".join(remarks(case)))
        why.text = readable(f"input: {case.input}") if case.input else None
    elif result.admission:
        _add(test, "system-out").text = readable(str(result.admission))


def _add(parent: Element, kind: str, /, **attributes: str) -> Element:
    return SubElement(parent, kind, {name: readable(text) for name, text in attributes.items()})


Bar = tuple[float, tuple[float, float], str]
"""A length and a range, as parts of the whole width, and the words beside them."""


def page(report: Report) -> bytes:
    verdict = verdict_line(report)
    facts = [t for name, said in facts_of(report) for t in (tag("dt", name), tag("dd", said))]
    return document(
        f"{report.dataset.name}: {verdict}",
        tag("h1", f"{report.dataset.name}: ", tag("span", verdict, class_=verdict)),
        *(tag("div", reason, class_="FAILED") for reason in report.reasons),
        tag("dl", *facts),
        *(_scores(report) if report.scenarios else ()),
        *_cases(report),
    )


def _scores(report: Report) -> Iterator[Element]:
    scores = [score for _, row in rows(report) for _, score in sides_of(row)]
    slowest = max(score.p95_ms or 0 for score in scores) or 1

    def passing(score: Score) -> Bar:
        words = f"{score.passed}/{score.measured}" if score.measured else "not measured"
        return score.rate or 0, score.interval or (0, 0), words

    def waiting(score: Score) -> Bar:
        median, p95 = score.median_ms or 0, score.p95_ms or 0
        words = "no call" if score.median_ms is None else f"{median:.0f} ms"
        return median / slowest, (median / slowest, p95 / slowest), words

    yield tag(
        "div",
        _chart(report, "Pass rate", "From 0 to 100%. The line is the 95% interval.", passing),
        _chart(report, "Latency", "The median. The line runs to the 95th percentile.", waiting),
        class_="charts",
    )
    yield tag("h2", "Scores")
    yield grid("scores", *table(report))


def _chart(report: Report, title: str, note: str, bar: Callable[[Score], Bar]) -> Element:
    cells = []
    for name, row in rows(report):
        lines = [bar_of(side, *bar(score)) for side, score in sides_of(row)]
        cells += [tag("div", name), tag("div", *lines)]
    sides = ("candidate", "baseline") if report.baseline else ()
    keys = [tag("span", side, class_=f"key {side}") for side in sides]
    return tag(
        "section",
        tag("h2", title),
        tag("p", note, tag("br"), *keys, class_="note"),
        tag("div", *cells, class_="chart"),
    )


def _cases(report: Report) -> Iterator[Element]:
    if report.dataset.blind and report.cases is None:
        yield tag("p", "The dataset is blind, so its cases are not shown.")
    yield from _listed("Failed cases", failures(report))
    yield from _listed("Other cases that ended at admission", ended_at_admission(report))


def _listed(title: str, cases: list[CaseResult]) -> Iterator[Element]:
    if not cases:
        return
    yield tag("h2", f"{title} ({len(cases)})")
    if len(cases) > MAX_LISTED:
        yield tag("p", f"The first {MAX_LISTED}. The JSON report has all.", class_="note")
    rows: Iterator[list[str | Element]] = (
        [
            tag("span", mark(case), class_=mark(case)),
            case.id,
            case.input or "",
            tag("div", *(tag("p", said) for said in remarks(case))),
        ]
        for case in cases[:MAX_LISTED]
    )
    yield grid("cases", ["result", "case", "input", "why"], rows)
