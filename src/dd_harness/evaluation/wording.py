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


def table(report: Report) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. A column that says nothing in any row is left out."""
    lines = []
    for name, row in rows(report):
        for side, score in sides(row):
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


def readable(text: str) -> str:
    """XML cannot hold a control character, and a page would hide it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
