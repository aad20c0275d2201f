"""`dd-harness feedback`."""

import asyncio
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from dd_harness.base.errors import HarnessError
from dd_harness.cli import local
from dd_harness.cli.api_client import (
    Cursor,
    Limit,
    Reason,
    Remote,
    Run,
    ask_with,
    party,
    path_of,
    print_lines,
    print_page,
)
from dd_harness.cli.shared import AsJson, Config, Url, output_file, plain, settings_from
from dd_harness.ledger.store import Store
from dd_sdk.documents import DocumentError, Json, parse

Which = Annotated[str, typer.Argument(metavar="ID", help="The feedback's id.")]
Comment = Annotated[str | None, typer.Option(help="In your own words.")]
Agent = Annotated[str | None, typer.Option(help="Only about this agent.")]

commands = typer.Typer(help="Rate and correct runs, and verify corrections.", no_args_is_help=True)
app = typer.Typer()
app.add_typer(commands, name="feedback")


@commands.command()
def rate(
    run: Run,
    rating: Annotated[str, typer.Argument(metavar="up|down")],
    comment: Comment = None,
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Vote on a run. A vote never becomes a case."""
    body = {"rating": rating, "comment": comment}
    _show(ask_with(url, config, "POST", path_of("runs", run) + "/feedback", body), as_json)


@commands.command()
def correct(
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
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Say what a run should have answered."""
    expect = {"outcome": outcome, "problem": problem, "cited": cited or None}
    if not (field or any(expect.values())):
        raise HarnessError("nothing is corrected", "give --outcome, --field, --cited or --problem")
    body = {"expect": expect | {"payload": dict(map(_field, field or ()))}, "comment": comment}
    _show(ask_with(url, config, "POST", path_of("runs", run) + "/feedback", body), as_json)


@commands.command("list")
def list_feedback(
    state: Annotated[
        str | None, typer.Option(help="rated, open, verified, rejected, resolved or retired.")
    ] = None,
    agent: Agent = None,
    run: Annotated[str | None, typer.Option(help="Only about this run.")] = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """List feedback, oldest first."""
    search = {"state": state, "agent": agent, "run": run, "limit": limit, "cursor": cursor}
    print_page(
        ask_with(url, config, "GET", "/feedback", search),
        as_json,
        "no feedback matches",
        ("FEEDBACK", "AGENT", "STATE", "RATING", "BY", "COMMENT"),
        lambda one: (
            *(one["id"], one["agent_id"], one["state"], one["rating"], one["by"]["name"]),
            " ".join((one["comment"] or "").split())[:80],
        ),
    )


@commands.command()
def show(feedback: Which, url: Url = None, as_json: AsJson = False, config: Config = None) -> None:
    """Show a rating or a correction, and what became of it."""
    _show(ask_with(url, config, "GET", path_of("feedback", feedback), {}), as_json)


def _deciding(decision: str) -> Callable[..., None]:
    def decide(
        feedback: Which,
        reason: Reason,
        url: Url = None,
        as_json: AsJson = False,
        config: Config = None,
    ) -> None:
        body = {"decision": decision, "reason": reason}
        _show(ask_with(url, config, "POST", path_of("feedback", feedback), body), as_json)

    return decide


commands.command("verify", help="Confirm another's correction, which makes it a case.")(
    _deciding("verify")
)
commands.command("reject", help="Turn another's correction down.")(_deciding("reject"))
commands.command("retire", help="Stop using a verified correction as a case.")(_deciding("retire"))


@commands.command()
def resolve(
    feedback: Which,
    release: Annotated[str, typer.Option(help="The release that fixed it.")],
    evaluation: Annotated[str, typer.Option(help="The evaluation that shows it.")],
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Name the fix of a verified correction. The claim is checked."""
    body = {"release": release, "evaluation": evaluation}
    _show(ask_with(url, config, "POST", path_of("feedback", feedback) + "/resolve", body), as_json)


@commands.command()
def export(
    out: Annotated[Path | None, typer.Option(help="A file. Default: standard output.")] = None,
    agent: Agent = None,
    tenant: Annotated[str, typer.Option(help="Without a server: whose cases.")] = "",
    url: Url = None,
    config: Config = None,
) -> None:
    """Write the verified cases as JSONL, through the privacy gate. The ledger records who did."""
    from dd_harness.releases import feedback as cases
    from dd_harness.releases.feedback import HELD_BACK

    settings = settings_from(config)
    server = Remote.writing(url, settings)
    if server and tenant:
        raise HarnessError("a server exports the tenant of DD_TOKEN", "leave --tenant out")

    async def here(store: Store) -> tuple[bytes, int]:
        from dd_harness.build import live_snapshot

        snapshot = await asyncio.to_thread(live_snapshot, settings)
        await snapshot.close()
        return await cases.export(store, snapshot.profile, local.operator(settings, tenant), agent)

    with output_file(out) as file:
        held: object
        if server:
            with server.stream("POST", "/feedback/export", json={"agent": agent}) as reply:
                lines, held = reply.read(), reply.headers.get(HELD_BACK, 0)
        else:
            lines, held = local.writing(settings, here)
        file.write(lines)
    count = len(lines.splitlines())
    print(f"cases: {count} exported, {plain(held)} held back by the privacy gate", file=sys.stderr)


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


def _show(feedback: Json, as_json: bool) -> None:
    expect = {k: v for k, v in (feedback["expect"] or {}).items() if v not in (None, {})}
    lines = [
        ("feedback", f"{feedback['id']} ({feedback['state']})"),
        ("run", f"{feedback['invocation_id']} of {feedback['agent_id']}"),
        ("by", party(feedback["by"])),
        ("rating", feedback["rating"]),
        ("expect", expect and json.dumps(expect, ensure_ascii=False)),
        ("comment", feedback["comment"]),
        *((step["action"], _step(step)) for step in feedback["steps"]),
    ]
    print_lines(feedback, as_json, lines)


def _step(step: Json) -> str:
    why = step["reason"] or f"release {step['release']}, shown by evaluation {step['evaluation']}"
    return f"by {step['by']['name']}: {why}"
