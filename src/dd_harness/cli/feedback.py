"""`dd-harness feedback`."""

import asyncio
import io
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dd_harness.base.errors import HarnessError
from dd_harness.cli.access import Access, path_of
from dd_harness.cli.shared import (
    Agent,
    AsJson,
    Commands,
    Cursor,
    Limit,
    Lines,
    Out,
    Reason,
    Run,
    output_file,
    party,
    print_lines,
    print_page,
    warn,
)
from dd_harness.ledger.store import Store
from dd_sdk.documents import DocumentError, Json, parse

Which = Annotated[str, typer.Argument(metavar="ID", help="The feedback's id.")]
Comment = Annotated[str | None, typer.Option(help="In your own words.")]

app = Commands()
commands = app.group("feedback")


@commands.command()
def rate(
    at: Access,
    run: Run,
    rating: Annotated[str, typer.Argument(metavar="up|down")],
    comment: Comment = None,
    as_json: AsJson = False,
) -> None:
    """Vote on a run. A vote never becomes a case."""
    body = {"rating": rating, "comment": comment}
    _show(at.post(path_of("runs", run, "feedback"), body), as_json)


@commands.command()
def correct(
    at: Access,
    run: Run,
    outcome: Annotated[str | None, typer.Option(help="Such as succeeded or abstained.")] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(help="PATH=TEXT, or PATH:=JSON, in the payload. Repeat for more."),
    ] = None,
    cited: Annotated[
        list[str] | None, typer.Option(help="An id that it should cite. Give them all.")
    ] = None,
    problem: Annotated[str | None, typer.Option(help="The slug it should fail with.")] = None,
    comment: Comment = None,
    as_json: AsJson = False,
) -> None:
    """Say what a run should have answered."""
    expect = {"outcome": outcome, "problem": problem, "cited": cited or None}
    if not (field or any(expect.values())):
        raise HarnessError("nothing is corrected", "give --outcome, --field, --cited or --problem")
    body = {"expect": expect | {"payload": dict(map(_field, field or ()))}, "comment": comment}
    _show(at.post(path_of("runs", run, "feedback"), body), as_json)


@commands.command("list")
def list_feedback(
    at: Access,
    state: Annotated[
        str | None, typer.Option(help="rated, open, verified, rejected, resolved or retired.")
    ] = None,
    agent: Agent = None,
    run: Annotated[str | None, typer.Option(help="Only about this run.")] = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
) -> None:
    """List feedback, oldest first."""
    search = {"state": state, "agent": agent, "run": run, "limit": limit, "cursor": cursor}
    print_page(
        at.get("/feedback", search),
        as_json,
        "no feedback matches",
        ("FEEDBACK", "AGENT", "STATE", "RATING", "BY", "COMMENT"),
        lambda one: (
            *(one["id"], one["agent_id"], one["state"], one["rating"], one["by"]["name"]),
            " ".join((one["comment"] or "").split())[:80],
        ),
    )


@commands.command()
def show(at: Access, feedback: Which, as_json: AsJson = False) -> None:
    """Show a rating or a correction, with its run's question and answer."""
    found = at.get(path_of("feedback", feedback))
    _show(
        found,
        as_json,
        [] if as_json else _exchange(at.get(path_of("runs", found["invocation_id"]))),
    )


def _deciding(decision: str) -> Callable[..., None]:
    def decide(at: Access, feedback: Which, reason: Reason, as_json: AsJson = False) -> None:
        body = {"decision": decision, "reason": reason}
        _show(at.post(path_of("feedback", feedback), body), as_json)

    return decide


commands.command("verify", help="Confirm another's correction, which makes it a case.")(
    _deciding("verify")
)
commands.command("reject", help="Turn another's correction down.")(_deciding("reject"))
commands.command("retire", help="Stop using a verified correction as a case.")(_deciding("retire"))


@commands.command()
def resolve(
    at: Access,
    feedback: Which,
    release: Annotated[str, typer.Option(help="The release that fixed it.")],
    evaluation: Annotated[str, typer.Option(help="The evaluation that shows it.")],
    as_json: AsJson = False,
) -> None:
    """Name the fix of a verified correction. The claim is checked."""
    body = {"release": release, "evaluation": evaluation}
    _show(at.post(path_of("feedback", feedback, "resolve"), body), as_json)


@commands.command()
def export(
    at: Access,
    out: Out = None,
    agent: Agent = None,
    tenant: Annotated[str, typer.Option(help="Without a server: whose cases.")] = "",
) -> None:
    """Write the verified cases as JSONL, through the privacy gate. The ledger records who did."""
    from dd_harness.releases import feedback as cases
    from dd_harness.releases.feedback import HELD_BACK

    at.check_tenant(tenant)

    async def here(store: Store) -> tuple[bytes, int]:
        from dd_harness.build import live_snapshot

        snapshot = await asyncio.to_thread(live_snapshot, at.settings)
        await snapshot.close()
        return await cases.export(store, snapshot.profile, at.operator(tenant), agent)

    with output_file(out) as file:
        held: object
        if at.server:
            headers = at.server.download("/feedback/export", {"agent": agent}, got := io.BytesIO())
            lines, held = got.getvalue(), headers.get(HELD_BACK, 0)
        else:
            lines, held = at.write(here)
        file.write(lines)
    count = len(lines.splitlines())
    warn(f"cases: {count} exported, {held} held back by the privacy gate")


def _field(given: str) -> tuple[str, Any]:
    path, equals, value = given.partition("=")
    if not (equals and path.removesuffix(":")):
        raise HarnessError(f"--field {given[:60]!r} has no path or value", "write PATH=TEXT")
    if not path.endswith(":"):
        return path, value
    try:
        return path[:-1], parse(value.encode(errors="replace"))
    except DocumentError as error:
        raise HarnessError(f"--field {path[:60]}= takes JSON: {error}") from None


def _exchange(run: Json) -> Lines:
    envelope = run["envelope"]
    said = envelope.get("payload") or envelope.get("problem", {}).get("detail")
    said = said or envelope["outcome"].get("statement")
    yield "question", json.dumps(run["request"]["input"], ensure_ascii=False)
    yield "answer", f"{envelope['outcome']['status']}: {json.dumps(said, ensure_ascii=False)}"


def _show(feedback: Json, as_json: bool, exchange: Lines = ()) -> None:
    expect = {k: v for k, v in (feedback["expect"] or {}).items() if v not in (None, {})}
    lines = [
        ("feedback", f"{feedback['id']} ({feedback['state']})"),
        ("run", f"{feedback['invocation_id']} of {feedback['agent_id']}"),
        *exchange,
        ("by", party(feedback["by"])),
        ("rating", feedback["rating"]),
        ("expect", expect and json.dumps(expect, ensure_ascii=False)),
        ("comment", feedback["comment"]),
        ("left out", feedback["left_out"]),
        ("against", ", ".join(f"{other} (verified)" for other in feedback["contradicts"])),
        *((step["action"], _step(step)) for step in feedback["steps"]),
    ]
    print_lines(feedback, as_json, lines)


def _step(step: Json) -> str:
    why = step["reason"] or f"release {step['release']}, shown by evaluation {step['evaluation']}"
    return f"by {step['by']['name']}: {why}"
