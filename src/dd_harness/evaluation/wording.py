"""How a score reads, in the terminal and on the page alike."""

from collections.abc import Iterator

from dd_harness.evaluation.report import CaseResult, Report, Row, Score, Spend

ALL = "all"


def rows(report: Report) -> Iterator[tuple[str, Row]]:
    yield from report.scenarios.items()
    if report.total and len(report.scenarios) > 1:
        yield ALL, report.total


def sides(row: Row) -> Iterator[tuple[str, Score]]:
    yield "candidate", row.candidate
    if row.baseline:
        yield "baseline", row.baseline


def headings(report: Report) -> list[str]:
    compared = ["side"] if report.baseline else []
    counts = ["passed", "rate", "95% interval", "errors", "not measured"]
    return ["scenario", *compared, *counts, "median ms", "p95 ms", "cost"]


def table(report: Report) -> Iterator[list[str]]:
    for name, row in rows(report):
        for side, score in sides(row):
            first = [name if side == "candidate" else "", side] if report.baseline else [name]
            low, high = score.interval or (0, 0)
            yield [
                *first,
                f"{score.passed}/{score.measured}",
                rate(score),
                f"{low:.1%} to {high:.1%}" if score.interval else "",
                str(score.errors),
                str(score.not_measured),
                *("" if ms is None else f"{ms:.0f}" for ms in (score.median_ms, score.p95_ms)),
                cost(score.spend),
            ]


def rate(score: Score) -> str:
    return "NOT_MEASURED" if score.rate is None else f"{score.rate:.1%}"


def cost(spend: Spend) -> str:
    if not spend.model_calls:
        return "no model call"
    money = " + ".join(f"{amount} {currency}" for currency, amount in (spend.cost or {}).items())
    return (money or "unknown") + (f" ({spend.tokens} tokens)" if spend.tokens is not None else "")


def verdict(report: Report) -> str:
    if report.state != "finished":
        return report.state.upper()
    return "PASSED" if report.passed else "FAILED"


def facts(report: Report) -> Iterator[tuple[str, str]]:
    dataset = report.dataset
    yield "evaluation", f"{report.id}, by {report.by.name}, {report.started[:19]}Z"
    blind = ", blind" if dataset.blind else ""
    yield "dataset", f"{dataset.name}, {dataset.cases} cases{blind} ({dataset.hash[:12]})"
    for name, side in (("candidate", report.candidate), ("baseline", report.baseline)):
        if side:
            yield name, f"{side.label} ({side.configuration[:12]})"
    yield "scorers", report.scorers[:12]
    if report.baseline and report.total:
        yield "changes", f"{report.total.regressions} regressed, {report.total.mended} mended"


def failures(report: Report) -> list[CaseResult]:
    """Regressions first."""
    failed = (case for case in report.cases or () if case.candidate.failed)
    return sorted(failed, key=lambda case: not case.regressed)


def mark(case: CaseResult) -> str:
    return "REGRESSED" if case.regressed else case.candidate.verdict


def readable(text: str) -> str:
    """XML cannot hold a control character, and a page would hide it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
