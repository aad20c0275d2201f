"""A report as tables, for a terminal, a spreadsheet, and an HTML page with charts."""

import codecs
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from dd_harness.audit.report import Totals
from dd_harness.audit.signed_rows import as_cell, csv_line
from dd_harness.base.html import bar_of, document, grid, tag
from dd_harness.base.problems import PROBLEMS
from dd_sdk.documents import Json

CHARTED = 12

Table = tuple[str, list[str], list[list[str]]]
"""A title, headings and rows."""

_COUNTS = ("runs", "refused", "withheld", "approved")
_HEADINGS = [*_COUNTS, "tokens in", "tokens out", "cost", "unmetered runs"]


def title(report: Json) -> str:
    since, until = (_moment(report[end]) for end in ("since", "until"))
    period = " ".join(filter(None, (since and f"from {since}", until and f"before {until}")))
    return f"Runs begun {period} (UTC)" if period else "All runs"


def tables(report: Json) -> Iterator[Table]:
    agents = [[_agent(row), *_cells(row)] for row in report["by_agent"]]
    yield "By agent", ["agent", *_HEADINGS], [*agents, ["all", *_cells(report["total"])]]
    if rows := [[_name(r), *_cells(r), _listed(r["agents"])] for r in report["by_principal"]]:
        yield "By principal", ["principal", *_HEADINGS, "agents"], rows
    for what in ("refused", "withheld"):
        if rows := [[_why(slug), f"{n:,}"] for slug, n in report[f"{what}_for"].items()]:
            yield what.capitalize(), ["why", "calls"], rows
    if rows := [[_name(row), _listed(row["agents"])] for row in report["by_approver"]]:
        yield "Approvals", ["approver", "approved"], rows


def as_csv(report: Json) -> bytes:
    """One table, with a column of cost for each currency. An empty cell is unknown."""
    counts = [name for name in Totals.model_fields if name != "cost"]
    currencies = list(report["total"]["cost"] or ())

    def amounts(row: Json) -> list[object]:
        costs = (None if row["cost"] is None else row["cost"].get(c, "0") for c in currencies)
        return [*(row[name] for name in counts), *costs]

    rows: list[list[object]] = [
        ["by", "agent_id", "principal_id", "name", *counts, *(f"cost_{c}" for c in currencies)],
        ["total", None, None, None, *amounts(report["total"])],
    ]
    rows += (["agent", row["agent_id"], None, None, *amounts(row)] for row in report["by_agent"])
    for row in report["by_principal"]:
        rows.append(["principal", None, row["principal_id"], _name(row), *amounts(row)])
    for row in report["by_approver"]:
        for agent, approved in row["agents"].items():
            only = dict.fromkeys(Totals.model_fields) | {"approved": approved}
            rows.append(["approver", agent, row["principal_id"], _name(row), *amounts(only)])
    return codecs.BOM_UTF8 + b"".join(csv_line(map(as_cell, row)) for row in rows)


def as_html(report: Json) -> bytes:
    charts = (
        _chart("Runs by agent", [(_agent(row), row["runs"]) for row in report["by_agent"]]),
        _chart("Runs by principal", [(_name(row), row["runs"]) for row in report["by_principal"]]),
    )
    listed = (
        (tag("h2", name), grid("totals", heads, rows)) for name, heads, rows in tables(report)
    )
    return document(
        title(report),
        tag("h1", title(report)),
        tag("p", "Tokens and cost are those that the harness metered.", class_="note"),
        tag("div", *charts, class_="charts"),
        *(element for pair in listed for element in pair),
    )


def _chart(heading: str, counts: list[tuple[str, int]]) -> Element:
    most = max((count for _, count in counts), default=0) or 1
    cells = (
        cell
        for name, count in counts[:CHARTED]
        if count
        for cell in (tag("div", name), bar_of("candidate", count / most, (0, 0), f"{count:,}"))
    )
    return tag("section", tag("h2", heading), tag("div", *cells, class_="chart"))


def _cells(row: Json) -> list[str]:
    least = "at least " if row["unmetered_runs"] else ""
    tokens = (row["input_tokens"], row["output_tokens"])
    cost = " + ".join(f"{amount} {currency}" for currency, amount in (row["cost"] or {}).items())
    if cost and (least or row["unpriced_runs"]):
        cost = f"at least {cost}"
    return [
        *(f"{row[name]:,}" for name in _COUNTS),
        *("unknown" if count is None else f"{least}{count:,}" for count in tokens),
        "unknown" if row["cost"] is None else cost or "0",
        f"{row['unmetered_runs']:,}",
    ]


def _agent(row: Json) -> str:
    return row["agent_id"] or "(no agent)"


def _name(person: Json) -> str:
    if (id := person["principal_id"]) is None:
        return f"(pseudonym {person['pseudonym'][:12]})" if person["pseudonym"] else "(not known)"
    named = id if person["name"] == id else f"{person['name']} ({id})"
    return f"{named} through {person['app']}" if person["app"] else str(named)


def _why(slug: str) -> str:
    return f"{PROBLEMS[slug].title} ({slug})" if slug in PROBLEMS else slug


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _moment(stamp: str | None) -> str:
    return (stamp or "")[:19].replace("T", " ").removesuffix(" 00:00:00")
