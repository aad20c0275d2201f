"""`dd-harness review`."""

from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from dd_harness.base.errors import HarnessError
from dd_harness.cli.access import Access, path_of
from dd_harness.cli.run_lines import claim_lines, decision_lines
from dd_harness.cli.shared import (
    Agent,
    AsJson,
    Commands,
    Cursor,
    Limit,
    Lines,
    Reason,
    Run,
    Since,
    Until,
    as_text,
    counted,
    party,
    print_lines,
    print_page,
    when,
)
from dd_harness.domain.answer import is_aside
from dd_sdk.documents import Json

Which = Annotated[str, typer.Argument(metavar="ID", help="The exception's id.")]

_CHANGES = {"agent_version": "agent", "policy_digest": "profile"}

app = Commands()
commands = app.group("review")
exceptions = commands.group("exception", "Propose and decide exceptions to rules.")


@commands.command("list")
def list_reviews(
    at: Access,
    state: Annotated[str, typer.Option(help="waiting, closed or all.")] = "waiting",
    agent: Agent = None,
    principal: Annotated[str | None, typer.Option(help="Asked by this id or name.")] = None,
    since: Since = None,
    until: Until = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
) -> None:
    """List reviews: by default those that wait, oldest first."""
    search = {"state": state, "agent": agent, "principal": principal, "since": since}
    paging = {"until": until, "limit": limit, "cursor": cursor}
    page = at.get("/reviews", search | paging)
    headings = ("RUN", "AGENT", "FOR", "STAGE", "REVIEW", "EXPIRES (UTC)", "NOTE")
    print_page(page, as_json, "no reviews match", headings, _review_row)


@commands.command()
def show(at: Access, run: Run, as_json: AsJson = False) -> None:
    """Show what is asked, by whom, and why it waits."""
    review = at.get(path_of("reviews", run))
    print_lines(review, as_json, _review_lines(review))


@commands.command()
def claim(at: Access, run: Run, as_json: AsJson = False) -> None:
    """Reserve a review for 30 minutes, so that no other steward decides it."""
    review = at.post(path_of("reviews", run, "claim"))
    print_lines(review, as_json, [("claimed", review["invocation_id"])])


@commands.command()
def release(at: Access, run: Run, as_json: AsJson = False) -> None:
    """Give up your claim on a review."""
    review = at.post(path_of("reviews", run, "release"))
    print_lines(review, as_json, [("released", review["invocation_id"])])


def _deciding_review(decision: str) -> Callable[..., None]:
    def decide(
        at: Access,
        run: Run,
        reason: Reason,
        asked_at: Annotated[
            str | None, typer.Option(help="From `show`: refuse if it was referred again since.")
        ] = None,
        accept: Annotated[
            str | None, typer.Option(help="From `show`: approve despite the changes that it lists.")
        ] = None,
        as_json: AsJson = False,
    ) -> None:
        body = {"decision": decision, "reason": reason, "asked_at": asked_at, "accept": accept}
        # An approved step stays "working" for as long as its workflow cannot go on.
        review = at.post(path_of("reviews", run), body, until=lambda r: r["state"] != "working")
        done = "approved" if decision == "approve" else "rejected"
        sure = review["decisions"][-1]["second_person"]
        lines = (done, review["invocation_id"]), ("identities", sure), ("run", _fate(review))
        print_lines(review, as_json, lines)
        went_wrong = review["problem"] or review["state"] == "waiting"
        raise typer.Exit(int(decision == "approve" and bool(went_wrong)))

    return decide


commands.command("approve", help="Let a run go on. Exits 1 if it then fails or waits again.")(
    _deciding_review("approve")
)
commands.command("reject", help="End a run. The requester is told the reason.")(
    _deciding_review("reject")
)


@commands.command()
def circuits(at: Access, as_json: AsJson = False) -> None:
    """List the callers whom the denial circuit has stopped."""
    print_page(
        at.get("/circuits"),
        as_json,
        "no circuit is open",
        ("RUN", "AGENT", "FOR", "UNTIL (UTC)"),
        lambda one: (
            one["id"],
            one["agent_id"],
            party(one["acting_for"]),
            _when(one["open_until"]),
        ),
    )


@commands.command()
def reset(at: Access, run: Run, reason: Reason, as_json: AsJson = False) -> None:
    """Close the denial circuit of a run's principal and agent."""
    done = at.post(path_of("circuits", run, "reset"), {"reason": reason})
    print_lines(done, as_json, [("reset", f"{done['agent_id']} for {party(done['acting_for'])}")])


@exceptions.command()
def propose(
    at: Access,
    rule: Annotated[str, typer.Argument(help="The rule's id.")],
    principal: Annotated[str, typer.Option(help="The id of the one principal whom it is for.")],
    days: Annotated[float, typer.Option(help="How long it lasts, from now.")],
    uses: Annotated[int, typer.Option(help="How many runs may use it.")],
    reason: Reason,
    evidence: Annotated[list[str], typer.Option(help="A link or a reference. Repeat for more.")],
    agent: Agent = None,
    as_json: AsJson = False,
) -> None:
    """Propose an exception to a rule, for another steward to approve."""
    if not days < float("inf"):
        raise HarnessError(f"--days is {days}", "give a number of days, such as 14")
    bounds = {"rule": rule, "principal": principal, "agent": agent, "days": days, "uses": uses}
    one = at.post("/exceptions", bounds | {"reason": reason, "evidence": evidence})
    print_lines(one, as_json, _exception_lines(one))


@exceptions.command("list")
def list_exceptions(
    at: Access,
    state: Annotated[str | None, typer.Option(help="Such as proposed or approved.")] = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
) -> None:
    """List exceptions, oldest first."""
    search = {"state": state, "limit": limit, "cursor": cursor}
    page = at.get("/exceptions", search)
    headings = ("ID", "RULE", "FOR", "STATE", "USED", "EXPIRES (UTC)")
    print_page(page, as_json, "no exceptions match", headings, _exception_row)


@exceptions.command("show")
def show_exception(at: Access, which: Which, as_json: AsJson = False) -> None:
    """Show an exception, with its evidence and decisions."""
    one = at.get(path_of("exceptions", which))
    print_lines(one, as_json, _exception_lines(one))


def _deciding_exception(decision: str) -> Callable[..., None]:
    def decide(at: Access, which: Which, reason: Reason, as_json: AsJson = False) -> None:
        body = {"decision": decision, "reason": reason}
        one = at.post(path_of("exceptions", which), body)
        print_lines(one, as_json, _exception_lines(one))

    return decide


for _decision, _help in {
    "approve": "Put another steward's proposal into effect.",
    "reject": "Turn down another steward's proposal.",
    "revoke": "End an exception, or withdraw a proposal.",
}.items():
    exceptions.command(_decision, help=_help)(_deciding_exception(_decision))


def _review_row(review: Json) -> Sequence[object]:
    name = review["acting_for"]["name"] if review["acting_for"] else "(erased)"
    note = review["why_not"] or _news(review) or review["reason"]
    return (
        *(review["invocation_id"], review["agent_id"], name, review["stage"], review["review"]),
        _when(review["expires_at"]),
        note if review["review"] == "waiting" else f"the run is {_fate(review)}",
    )


def _review_lines(review: Json) -> Lines:
    waits = review["review"] == "waiting"
    yield "run", f"{review['invocation_id']} ({_fate(review)})"
    version, of_tool = (review["binds"] or {}).get("agent_version") or "", review.get("tool_of")
    yield "tool" if of_tool else "agent", f"{review['agent_id']} {version}"
    yield "called by", of_tool
    yield "for", party(review["acting_for"])
    yield "project", review["project"]
    if project := review["project_as_asked"]:
        from dd_harness.cli.project import field_lines, inventory_lines  # slow to import

        yield "  as asked", f"head {project['head']}; the agent gets this, and no later change"
        yield from field_lines(project["fields"])
        for inventory in project["inventories"]:
            yield from inventory_lines(inventory)
        yield "repository", project["repository"] and project["repository"]["name"]
        yield "ready", "yes" if project["ready"] else "no"
    yield "review", review["review"] + f" until {_when(review['expires_at'])} UTC" * waits
    yield "referred", review["reason"] and f"its {review['stage']}: {review['reason']}"
    yield "asked at", review["asked_at"][:19] + "Z"
    yield "note", waits and not review["changes"] and _news(review)
    yield "changed", "\n".join(review["changes"])
    yield "to approve", review["accept"] and f"add --accept {review['accept']}"
    yield "claimed", review["claimed_by"] and party(review["claimed_by"])
    yield from _earlier_lines(review)
    if of_tool:
        yield "arguments", review["input"] or ("none" if review["input"] == {} else None)
        if " removed]" in str(review["input"]):
            yield "", "where the ledger removed personal data, the tool may get the real value"
    else:
        yield "input", review["input"]
    yield from ((name, review[name]) for name in ("parts", "metadata"))
    held = review["held"] or {}
    yield "held", {name: part for name, part in held.items() if name != "claims"}
    yield from claim_lines(held.get("claims") or ())
    yield "assessment", review["assessment"]
    if first := review.get("led_by"):
        yield "led by", f"this request to {first['agent_id']}, in run {first['invocation_id']}:"
        yield "", first["input"]
    yield from decision_lines(review["decisions"])
    yield "not yours", waits and review["why_not"]


def _earlier_lines(review: Json) -> Lines:
    if omitted := review["earlier_omitted"]:
        yield "earlier", f"{counted(omitted, 'turn')} before these, which `runs list` has"
    for number, turn in enumerate(review["earlier"], omitted + 1):
        yield f"turn {number}", f"run {turn['invocation_id']}" + " (erased)" * (not turn["asked"])
        yield "  asked", _said(turn["asked"])
        yield "  answered", _said(turn["answered"])


def _said(said: Json | list[Json] | None) -> str | None:
    if not isinstance(said, list):
        return as_text(said, None) if said else None
    text = "".join(part.get("text", "") for part in said if not is_aside(part))
    others = [as_text(part, None) for part in said if "text" not in part and not is_aside(part)]
    return "\n".join(filter(None, [text, *others]))


def _news(review: Json) -> str | None:
    if review["profile_changed"]:
        return "what governs this call has changed since it was referred"
    changed = " and the ".join(_CHANGES[name] for name in review["changed"])
    return f"referred again: the {changed} changed" if changed else None


def _fate(review: Json) -> str:
    if review["state"] == "waiting" and review["changed"]:
        return f"waiting, {_news(review)}"
    return str(review["state"]) + (f": {review['problem']}" if review["problem"] else "")


def _exception_row(one: Json) -> Sequence[object]:
    used = f"{one['used']} of {one['uses']}"
    return one["id"], one["rule"], one["principal"], one["state"], used, _when(one["expires_at"])


def _exception_lines(one: Json) -> Lines:
    labels = ("exception", "rule", "for", "state", "used", "expires")
    yield from zip(labels, _exception_row(one), strict=True)
    yield "name", one["principal_name"] or "unknown: nobody has called with this id"
    yield "agent", one["agent"]
    yield "proposed", f"by {party(one['proposed_by'])}: {one['reason']}"
    yield "evidence", "\n".join(one["evidence"])
    yield from decision_lines(one["decisions"])


def _when(stamp: str) -> str:
    return when(stamp)[:16]
