"""`dd-harness call`."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from dd_harness.base.errors import HarnessError
from dd_harness.base.text import read_text, text_of
from dd_harness.checks.redaction import screen_request
from dd_harness.cli import run_lines
from dd_harness.cli.access import SIGN_IN, Access, Remote, RemoteRefusal, path_of
from dd_harness.cli.run_lines import Row
from dd_harness.cli.shared import AsJson, Commands, as_text, counted, plain, print_result
from dd_harness.domain.card import BadCard, Card
from dd_harness.domain.events import AgentFailed
from dd_harness.domain.request import Request
from dd_harness.settings import Settings
from dd_sdk.client import CallError, Client
from dd_sdk.contract import Envelope
from dd_sdk.documents import DocumentError, Json, check_contract, parse

MAX_INPUT_BYTES = 4 * 2**20

Key = Annotated[str | None, typer.Option("--idempotency-key", help="A repeat gives the same run.")]

app = Commands()


@app.command()
def call(
    at: Access,
    agent: Annotated[str, typer.Argument(help="The agent's name.")],
    source: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="A JSON object, @FILE, or - for stdin.")
    ] = None,
    text: Annotated[
        str | None, typer.Option(help="Instead of INPUT, for an agent that needs only a text.")
    ] = None,
    key: Key = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what the privacy gate would send and store.")
    ] = False,
    project: Annotated[
        str | None, typer.Option(help="A project of yours, whose summary the agent gets.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make one governed call, through the running server if there is one. Exits 1 if it fails."""
    given = given_input(source, text)
    if dry_run:
        if at.url:
            raise HarnessError("--dry-run works on local settings only", "leave out --url")
        preview = asyncio.run(_preview(at.settings, agent, given))
        print_result(preview, as_json, _previewed(preview))
        raise typer.Exit(int(preview["refused"] is not None))
    if at.server:
        document = through(at.server, agent, given, key, project)
        spans = [] if as_json else spans_at(at.server, document)
    else:
        document, spans = asyncio.run(here(at, at.settings, agent, given, key, project))
    print_result(document, as_json, in_full(document, spans))
    raise typer.Exit(int(document["outcome"]["status"] == "failed"))


def spans_at(server: Remote, document: Json) -> list[Json]:
    """Of a run that called a model or a tool. The answer is worth showing even without them."""
    if document.get("usage") or document.get("children"):
        with suppress(HarnessError):
            rest = Remote(server.url.removesuffix("/a2a"), token=server.token or "")
            return list(rest.get(path_of("runs", document["invocation_id"]))["spans"])
    return []


def summary(document: Json, spans: Sequence[Json] = (), brief: bool = False) -> Iterator[Row]:
    """How a run ended and what was checked, as labelled lines.

    `brief` leaves out the payload, and only counts a contract agent's unchecked sentences.
    The checks of records come last, so that no word of the agent's stands under `verified`.
    """
    envelope = Envelope.model_validate(document)
    outcome, problem = envelope.outcome, envelope.problem
    yield from run_lines.call_lines(spans)
    yield from run_lines.cost_lines(document)
    if asides := len(run_lines.asides_of(document)):
        yield "thoughts", f"{counted(asides, 'part')} beside the answer, which `runs show` has"
    if problem:
        yield "failed", f"{problem.slug}: {problem.detail}"
    else:
        status = outcome.status if outcome.final else "waiting"
        yield status, (outcome.statement or "") + " (degraded)" * outcome.degraded
    if not brief and (shown := run_lines.payload_of(document)):
        shown = {name: item for name, item in shown.items() if name != "grounded_on"}
        yield "payload", as_text(shown)
    yield from run_lines.answer_lines(document, brief)
    yield from run_lines.review_lines(document)
    for finding in envelope.checks.grounding:
        said = problem and finding.cause in problem.detail
        yield f"rule {finding.rule}", f"at {finding.place}" + ("" if said else f": {finding.cause}")
    yield from run_lines.evidence_lines(document)
    for cited in envelope.checks.sources:
        if cited.source_id:
            how = f", retrieval {cited.retrieval}" if cited.retrieval else ""
            yield cited.status, f"{cited.source_id} in {cited.snapshot_ref}{how}"


def in_full(document: Json, spans: Sequence[Json] = ()) -> Iterator[str]:
    for row in (*summary(document, spans), ("run", document["invocation_id"])):
        yield run_lines.in_columns(row)
    if document.get("problem", {}).get("effect"):
        yield f"{'effect':10} unknown: the agent may have acted"


async def _preview(settings: Settings, name: str, given: Json | str) -> Json:
    """The privacy gate alone. No run is made, and only --text needs the agent's card."""
    from dd_harness.build import live_snapshot

    snapshot = live_snapshot(settings)
    try:
        agent = next((agent for agent in snapshot.permitted() if agent.name == name), None)
        if agent is None:
            raise HarnessError(f"the profile permits no agent named {name!r}")
        if isinstance(given, str):
            given = _from_text(given, name, (await agent.card()).document)
    except AgentFailed as failed:
        raise HarnessError(f"--text needs the card: {failed}", "give the input as JSON") from None
    finally:
        await snapshot.close()
    boundary, request = agent.options.boundary, Request(name, given)
    request.check()
    screened = await screen_request(snapshot.profile.privacy, request, boundary == "external")
    return {
        "agent_id": name,
        "boundary": boundary,
        "refused": screened.refusal.detail if screened.refusal else None,
        "sent": None if screened.refusal else screened.sent.input,
        "stored": screened.kept.input,
        "redactions": {where: dict(found) for where, found in screened.redactions.items() if found},
    }


def _previewed(preview: Json) -> Iterator[str]:
    yield f"{'dry run':10} {preview['agent_id']} ({preview['boundary']}) was not called"
    if preview["refused"]:
        yield f"{'refused':10} {preview['refused']}"
    for where, found in preview["redactions"].items():
        yield f"{'found':10} {where}: {', '.join(f'{n} {kind}' for kind, n in found.items())}"
    for what in ("sent", "stored"):
        if preview[what] is not None:
            yield f"{what:10} {as_text(preview[what], None)}"


def given_input(source: str | None, text: str | None) -> Json | str:
    if source is not None and text is None:
        return json_object(
            "the input", source, "give a JSON object, @FILE or, for a plain question, --text"
        )
    if source is not None or text is None:
        raise HarnessError("give one input", "a JSON object, @FILE, - for stdin, or --text")
    try:
        check_contract(text)
    except DocumentError as error:
        raise HarnessError(f"the input: {error}") from None
    return text


def json_object(name: str, source: str, remedy: str = "give a JSON object, @FILE or -") -> Json:
    try:
        document = parse(read_argument(source))
        check_contract(document)
    except DocumentError as error:
        raise HarnessError(f"{name}: {error}", remedy) from None
    if not isinstance(document, dict):
        raise HarnessError(f"{name} is not a JSON object", remedy)
    return document


def read_argument(source: str) -> str:
    """The argument itself, the text of @FILE, or for `-` that of standard input."""
    if source.startswith("@"):
        return read_text(Path(source[1:]).expanduser(), MAX_INPUT_BYTES)
    if source != "-":
        return source
    if len(raw := sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)) > MAX_INPUT_BYTES:
        raise HarnessError(f"the input is over the limit of {MAX_INPUT_BYTES} bytes")
    return text_of(raw, "stdin")


def _from_text(text: str, agent: str, card: Json) -> Json:
    """The input whose one required field is a string. With no card, the run itself says why."""
    try:
        read = Card.of(card)
    except BadCard:
        read = Card.of({})
    if (document := read.input_for(text)) is None:
        classes = plain(" or ".join(read.spec.accepts.declared if read.spec else ()))
        raise HarnessError(f"--text does not fit {agent!r}", f"give it a {classes} as JSON")
    return document


def through(
    server: Remote, agent: str, given: Json | str, key: str | None, project: str | None
) -> Json:
    try:
        with Client(server.url, server.token) as client:
            document = (
                _from_text(given, agent, card_at(server, agent))
                if isinstance(given, str)
                else given
            )
            return client.call(agent, document, idempotency_key=key, project=project).document
    except CallError as error:
        remedy = SIGN_IN if error.status == 401 else ""
        raise HarnessError(plain(error), remedy) from None


def card_at(server: Remote, agent: str) -> Json:
    path = f"/agents/{quote(agent, safe='', errors='replace')}/.well-known/agent-card.json"
    try:
        card = Remote(server.url.removesuffix("/a2a"), token=server.token).get(path)
    except RemoteRefusal:
        return {}
    return card if isinstance(card, dict) else {}


async def here(
    at: Access,
    settings: Settings,
    agent: str,
    given: Json | str,
    key: str | None,
    project: str | None,
) -> tuple[Json, list[Json]]:
    """The envelope and the spans of a call that is made with no server."""
    from dd_harness.build import build_harness
    from dd_harness.server import serving_grants  # the other commands start faster without it

    caller = await at.signed_in()
    harness = build_harness(settings)
    # The conductor starts last and closes first, since runs that it takes up need their grants.
    async with serving_grants(harness, settings), harness.conductor:
        if isinstance(given, str):
            card: Json = {}
            for permitted in harness.snapshot.permitted():
                with suppress(AgentFailed):
                    card = (await permitted.card()).document if permitted.name == agent else card
            given = _from_text(given, agent, card)
        view = await harness.conductor.invoke(Request(agent, given, key, project=project), caller)
    if view.document is None:
        raise HarnessError(f"the run {view.id} has been erased", "use another --idempotency-key")
    return view.document, view.spans
