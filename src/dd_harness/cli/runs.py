"""`dd-harness runs`: list, show, export, cancel, erase and replay. Also `dd-harness crate`."""

import asyncio
import io
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
import typer

from dd_harness.audit import export as exporting
from dd_harness.audit.export import Export
from dd_harness.base.clock import age_of, now, stamp
from dd_harness.base.config import ConfigFile
from dd_harness.base.errors import ConfigError, HarnessError, Refused
from dd_harness.cli import run_lines
from dd_harness.cli.access import Access, RemoteRefusal, closing, path_of
from dd_harness.cli.shared import (
    Agent,
    AsJson,
    Commands,
    Config,
    Cursor,
    Limit,
    Lines,
    Out,
    Reason,
    Run,
    Since,
    Until,
    as_text,
    counted,
    from_options,
    labelled,
    output_file,
    plain,
    print_page,
    print_result,
    progress_bar,
    warn,
    when,
)
from dd_harness.domain.request import Request
from dd_harness.ledger import erasure, listing
from dd_harness.ledger.activity import activities
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Reader, Store
from dd_harness.ledger.view import OVERSEERS
from dd_harness.settings import Settings
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from dd_harness.audit.replay import Replayed
    from dd_harness.sources.pins import Pin


App = Annotated[str | None, typer.Option(help="The app that named --principal as its user.")]
Tenant = Annotated[str, typer.Option(help="Keep to this tenant, where there is no server.")]

MAX_TOOL_RUNS = 200
"""Of a run with more tool calls, the rest are shown without their arguments."""

app = Commands()
commands = app.group("runs")


@dataclass(frozen=True)
class Filters:
    run: Annotated[str | None, typer.Option(help="The run with this id, whole or short.")] = None
    agent: Agent = None
    principal: Annotated[str | None, typer.Option(help="Runs for this id or name.")] = None
    app: App = None
    status: Annotated[
        str | None, typer.Option(help="succeeded, abstained, referred, suspended or failed.")
    ] = None
    state: Annotated[
        str | None, typer.Option(help="The task's state, or `waiting` for a steward.")
    ] = None
    withheld: Annotated[
        bool | None, typer.Option("--withheld", help="Runs whose answer was withheld.")
    ] = None
    since: Since = None
    until: Until = None
    source: Annotated[str | None, typer.Option(help="Runs that cite the record with this id.")] = (
        None
    )
    conversation: Annotated[str | None, typer.Option(help="Runs with this A2A contextId.")] = None


@commands.command("list")
def list_runs(
    at: Access,
    filters: Filters,
    tenant: Tenant = "",
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    search = from_options(listing.Search, asdict(filters) | {"limit": limit, "cursor": cursor})
    at.check_tenant(tenant, writes=False)
    page = at.get(
        "/runs", search.model_dump(), lambda s: listing.page(s, None, search, tenant=tenant)
    )
    print_page(
        page, as_json, "no runs match", ("RUN", "STARTED (UTC)", "AGENT", "OUTCOME", "FOR"), _row
    )


@commands.command()
def show(at: Access, invocation_id: Run, as_json: AsJson = False) -> None:
    """Show one run, with what was withheld from its caller if you may see that."""

    async def read(store: Reader) -> Json:
        seen = await listing.find(store, None, invocation_id)
        try:
            _ = seen.receipt
        except ConfigError:  # an auditor's copy has no key to sign one with
            seen.receipt = None
        return listing.detail(seen) | {"withheld": seen.withheld}

    run = at.get(path_of("runs", invocation_id), here=read)
    if at.named:
        try:
            run["withheld"] = at.named.get(path_of("runs", run["invocation_id"], "withheld"))
        except RemoteRefusal as refusal:
            if refusal.status != 403:
                raise
            run["withheld"] = None
    told = _particulars(run, {} if as_json else _tool_runs(at, run))
    print_result(run, as_json, labelled(((label, _as_text(v)) for label, v in told if v), 10))


def _tool_runs(at: Access, run: Json) -> dict[str, Json]:
    names = [one.run for one in activities(run["spans"]) if one.run][:MAX_TOOL_RUNS]
    if at.named or not names:
        return {name: at.get(path_of("runs", name)) for name in names}

    async def read(store: Reader) -> dict[str, Json]:
        found = [await listing.find(store, None, name) for name in names]
        return {
            v.id: {"state": v.state, "request": v.request, "envelope": v.document} for v in found
        }

    return at.read(read)


@app.command()
def crate(
    at: Access,
    invocation_id: Run,
    out: Annotated[Path, typer.Option("--out", help="A folder. No file in it is replaced.")],
) -> None:
    """Write a run's Process Run Crate, unpacked."""
    from dd_harness.ledger import crates

    async def built(store: Reader) -> bytes:
        return crates.zipped(await listing.find(store, None, invocation_id))

    if at.named:
        at.named.download(path_of("runs", invocation_id, "crate"), None, fetched := io.BytesIO())
        zipped = fetched.getvalue()
    else:
        zipped = at.read(built)
    for name in crates.unpack(zipped, out):
        print(plain(out / name))


@commands.command()
def export(
    at: Access,
    out: Out = None,
    format: Annotated[
        str | None, typer.Option(help="jsonl or csv. Default: as --out ends, or jsonl.")
    ] = None,
    content: Annotated[
        bool | None,
        typer.Option(help="With requests, answers and receipts. Default: in JSONL, not in CSV."),
    ] = None,
    *,
    filters: Filters,
    tenant: Tenant = "",
) -> None:
    """Write runs out, oldest first, signed for `verify --export`. The ledger records who did."""
    format = format or ("csv" if out and out.suffix.lower() == ".csv" else "jsonl")
    wanted = from_options(Export, asdict(filters) | {"format": format, "content": content})
    at.check_tenant(tenant)

    async def write(store: Store) -> None:
        who = replace(at.operator(tenant), roles=OVERSEERS)
        async for line in await exporting.export(store, wanted, who, every_tenant=not tenant):
            file.write(line)

    with output_file(out) as file:
        if at.server:
            at.server.download("/exports", wanted.model_dump(), file)
        else:
            at.write(write)


@commands.command()
def cancel(
    at: Access, run: Run, reason: Reason, tenant: Tenant = "", as_json: AsJson = False
) -> None:
    """End anybody's run that waits or works, such as one that blocks an erasure."""
    from dd_harness.audit import retention  # `runs list` starts faster without these
    from dd_harness.build import build_harness

    asked = from_options(retention.Cancellation, {"reason": reason})
    at.check_tenant(tenant)

    async def here() -> Json:
        harness, who = build_harness(at.settings), at.operator(tenant)
        async with closing(harness.conductor):
            done = await retention.cancel(harness, run, who, asked.reason, every_tenant=not tenant)
        return done.model_dump()

    if at.server:
        done = at.post(path_of("runs", run, "cancel"), asked.model_dump())
    else:
        at.read(lambda store: listing.find(store, None, run))  # a typo must not begin a ledger
        done = asyncio.run(here())
    print_result(done, as_json, [f"cancelled {done['invocation_id']}"])


@commands.command()
def erase(
    at: Access,
    reason: Annotated[str, typer.Option(help="Why. It is kept for ever, so name no one.")],
    run: Annotated[str | None, typer.Argument(help="The whole id of a run.")] = None,
    principal: Annotated[str | None, typer.Option(help="Runs for this whole id.")] = None,
    app: App = None,
    before: Until = None,
    older_than: Annotated[str | None, typer.Option(help="An age: 12h, 90d or 52w.")] = None,
    tenant: Tenant = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove runs' content for good. Exit 1 says that some could not go yet, or nobody matched."""
    if older_than is not None:
        if before is not None:
            raise HarnessError("--before and --older-than are both given", "give one")
        before = _ago(older_than)
    wanted = from_options(erasure.Erasure, locals())
    at.check_tenant(tenant)

    async def here(store: Store) -> Json:
        who, runs = at.operator(tenant), at.settings.runs
        erased = await erasure.erase(
            store, runs, wanted, who, every_tenant=not tenant, lives=at.lives
        )
        return erased.model_dump()

    try:
        done = at.post("/admin/erase", wanted.model_dump(), here)
    except (Refused, RemoteRefusal) as refusal:
        if erasure.NOBODY not in str(refusal):
            raise
        warn(refusal)
        raise typer.Exit(1) from None
    print_result(done, as_json, _erased(done, "would erase" if dry_run else "erased"))
    if not as_json and (done["erased"] or principal):
        warn("\n  ".join(["What stays:", *done["stays"]]))
    raise typer.Exit(int(bool(done["spared"])))


def _erased(done: Json, verb: str) -> Iterator[str]:
    yield from (f"{verb} {run}" for run in done["runs"])
    yield from (f"spared {one['invocation_id']}: {one['why']}" for one in done["spared_runs"])
    if torn := done["torn_lines"]:
        yield f"{verb} {counted(torn, 'torn line')}"
    spared = f", spared {done['spared']}" if done["spared"] else ""
    yield f"{verb} {counted(done['erased'], 'run')}{spared}"


@commands.command()
def replay(
    invocation_id: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Default: all that the filters leave.")
    ] = None,
    profile: Annotated[
        Path | None, typer.Option(help="List the runs that this profile would decide otherwise.")
    ] = None,
    since: Since = None,
    until: Until = None,
    agent: Agent = None,
    as_json: Annotated[bool, typer.Option("--json", help="A line of JSON for each run.")] = False,
    config: Config = None,
) -> None:
    """Run the checks again on stored runs, calling no agent. Exits 1 on a difference."""
    from dd_harness.audit.replay import Replayer
    from dd_harness.domain.profile import Profile  # `runs list` starts faster without these

    filters = from_options(listing.Filters, {"since": since, "until": until, "agent": agent})
    at, other = Access(config=config), Profile.load(profile) if profile else None
    settings = at.settings
    tally = Counter[str]()

    async def work(store: Reader) -> None:
        query = await listing.query_for(store, None, filters)
        if invocation_id is not None:
            query = replace(query, id=(await listing.find(store, None, invocation_id)).id)
        replayer = Replayer(store, _pins(settings), settings.path("runs"), settings.database_url)
        seen, total = 0, await store.count(query)
        with progress_bar() as show:
            async for row in listing.rows(store, query, order="oldest"):
                show("replaying", seen := seen + 1, total)
                if not invocation_id and await listing.is_trial(store, row):
                    continue
                done = await replayer.replay(Record(await store.entries(row.id)), other)
                tally[done.result] += 1
                if as_json:
                    print(orjson.dumps(asdict(done)).decode())
                elif invocation_id or done.result != "same":
                    print(plain(_in_words(done)))

    at.read(work)
    counts = f"{tally['same']} the same, {tally['differs']} different"
    if not tally:
        warn("no runs match")
    elif not invocation_id:
        print(f"{counts}, {tally['unreplayable']} that cannot be replayed", file=sys.stderr)
    raise typer.Exit(int(bool(tally["differs"]) or not tally["same"]))


def _pins(settings: Settings) -> tuple["Pin", ...]:
    """Where the files are now. An auditor may have only the ledger; each run says what lacks."""
    from dd_harness.sources.pins import SourcesFile

    if settings.sources and settings.sources.exists():
        return ConfigFile(settings.sources).read(SourcesFile).sources
    return ()


def _in_words(done: "Replayed") -> str:
    said = {"same": "the same", "differs": "different", "unreplayable": "cannot be replayed"}
    head = f"{done.invocation_id}  {done.started[:19]}  {done.agent_id}  {said[done.result]}"
    lines = list(done.differences)
    if now := done.replayed:
        lines += [] if lines else [f"outcome: {now.outcome}"]
        lines += [now.why] if now.why else []
    return "\n  ".join([head, *lines, *done.notes])


def _ago(age: str) -> str:
    try:
        return stamp(now() - age_of(age))
    except ValueError as error:
        raise ConfigError("--older-than", None, str(error)) from None


def _row(run: Json) -> tuple[object, ...]:
    who = "(erased)" if run["erased"] else (run["acting_for"] or {}).get("name")
    outcome = run["problem"] or run["status"] or run["state"]
    outcome = f"withheld ({outcome})" if run["answer"] == "withheld" else outcome
    return run["invocation_id"], when(run["started"]), run["agent_id"], outcome, who


def _particulars(run: Json, tool_runs: dict[str, Json]) -> Lines:
    envelope, withheld = run["envelope"] or {}, run["withheld"] or {}
    outcome, who = envelope.get("outcome", {}), envelope.get("acting_for")
    checks = envelope.get("checks", {})
    yield "run", run["invocation_id"] + " (erased)" * run["erased"]
    yield "agent", f"{run['agent_id']} {envelope.get('agent_version') or ''}".strip()
    yield "for", who and f"{who['name']} ({who['principal_id']}, {who['assurance']})"
    yield "profile", envelope.get("policy_bundle_ref")
    yield "started", f"{when(run['started'])} UTC"
    yield "state", run["state"] + "; the answer was withheld" * (run["answer"] == "withheld")
    yield "task", run["task_id"] != run["invocation_id"] and run["task_id"]
    yield "parent", run["parent"]
    yield "outcome", ": ".join(filter(None, (outcome.get("status"), outcome.get("statement"))))
    yield "problem", envelope.get("problem", {}).get("type")
    yield from run_lines.decision_lines(run["decisions"])
    yield "input", (run["request"] or {}).get("input")
    yield "with", run["request"] and Request(**run["request"]).other_parts
    yield from run_lines.call_lines(run["spans"], tool_runs)
    if envelope:
        unseen = [("usage", "no model call went through the harness; any other is unknown")]
        yield from list(run_lines.cost_lines(envelope)) or unseen
        yield "thoughts", run_lines.asides_of(envelope)
        yield "payload", run_lines.payload_of(envelope)
        yield from run_lines.answer_lines(envelope)
        yield from run_lines.review_lines(envelope)
        yield from run_lines.evidence_lines(envelope)
    yield "withheld", withheld.get("reply")
    yield from run_lines.claim_lines(withheld.get("claims") or ())
    yield "late", withheld.get("late")
    for finding in withheld.get("findings") or checks.get("grounding", ()):
        said = "; ".join(filter(None, map(finding.get, ("cause", "remedy"))))
        yield "finding", f"{finding['rule']} at {finding.get('place') or '/'}: {said}"
    yield "found", withheld.get("found")
    for check in withheld.get("sources") or checks.get("sources", ()):
        cited = check.get("source_id") or check.get("place")
        yield "source", " ".join(filter(None, (cited, check["status"], check.get("retrieval"))))
    yield "receipt", run["receipt"]


def _as_text(value: object) -> str:
    """JSON on one line where it fits."""
    if isinstance(value, str):
        return value
    short = as_text(value, None)
    return short if len(short) <= 90 else as_text(value)
