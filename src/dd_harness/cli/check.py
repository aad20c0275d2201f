"""`dd-harness check`, with `--explain`."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import SecretStr

from dd_harness.base import clock
from dd_harness.base.clock import now, uuid7
from dd_harness.base.errors import HarnessError
from dd_harness.build import fingerprints, gaps, idle_terms, load_snapshot
from dd_harness.checks.case import Case, Standing
from dd_harness.checks.policy import explain
from dd_harness.checks.redaction import screen_request
from dd_harness.cli.access import Access, Remote, closing
from dd_harness.cli.call import json_object, read_argument
from dd_harness.cli.schemas import schema_files
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    Config,
    plain,
    print_json,
    print_marked,
    print_result,
    settings_from,
    write_files,
)
from dd_harness.cli.tools import examine
from dd_harness.conductor.turns import takes_turns
from dd_harness.domain.card import Card
from dd_harness.domain.events import AgentFailed
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.domain.request import Request
from dd_harness.ledger.backends import InDatabase
from dd_harness.ledger.jsonl import holds_ledger
from dd_harness.ledger.record import Record
from dd_harness.ledger.runs_directory import is_locked, server_address
from dd_harness.ledger.store import Query
from dd_harness.settings import Settings, has_ledger, load_sources, open_reader
from dd_harness.sources.library import Sources
from dd_harness.transport.identity import build_identity
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.agents_file import load_agents
from dd_harness.upstream.entailment import require_libraries
from dd_sdk.contract import AGENT_SPEC
from dd_sdk.documents import Json


@dataclass(frozen=True)
class Supposed:
    """Who asks and when, and what the agent answers."""

    token: str | None
    principal: str | None
    roles: list[str]
    scopes: list[str]
    tenant: str
    user: str | None
    at: str | None
    result: str | None


async def explanation(settings: Settings, asked: str, supposed: Supposed) -> Json:
    """Only the agent's card is fetched. The ledger is neither read nor written."""
    profile, request = Profile.load(settings.path("profile")), _request(asked)
    answer, at = _answer(supposed.result), _moment(supposed.at)
    caller = profile.with_roles(await _caller(settings, supposed))
    if supposed.user is not None:
        caller = profile.end_user(caller, supposed.user)
    entry = next(
        (e for e in load_agents(settings.path("agents")) if e.name == request.agent_id), None
    )
    if entry is None:
        raise HarnessError(f"{settings.agents} has no agent named {request.agent_id[:128]!r}")
    notes = ["budgets, the circuit, exceptions, guards and the grounding checks are not applied"]
    card = _taking_anything(profile, request)
    if entry.name in profile.agents:
        try:
            async with closing(RemoteAgent(entry)) as agent:
                card = await agent.card()
        except AgentFailed:
            notes.append("the agent gave no card, so its schema and action class are not checked")
    screened = await screen_request(profile.privacy, request, entry.boundary == "external")
    standing = Standing(refusal=screened.refusal)
    case = Case(
        uuid7(), at, entry.name, screened.sent.input, caller, profile, card, standing=standing
    )
    return explain(case, answer) | {"notes": notes}


def in_words(told: Json) -> str:
    lines = [f"{told['decision']}, under {told['policy_bundle_ref']}"]
    if who := told["principal"]:
        app = f" through {who['app']}" if who["app"] else ""
        lines[0] += f", for {who['id']}{app} (roles: {', '.join(who['roles']) or 'none'})"
    for stage in told["stages"]:
        lines += [
            "",
            f"{stage['stage']}: {stage.get('problem', stage['decision'])}: {stage['why']}",
        ]
        if stage.get("instead"):
            lines.append(f"instead: {stage['instead']}")
        width = max((len(rule["rule"]) for rule in stage["rules"]), default=0)
        for rule in stage["rules"]:
            lines.append(f"  {rule['rule']:{width}}  {rule['found']}")
            if rule["rule"] == stage["rule"]:
                lines.append(f"  {'':{width}}  when {' '.join(rule['when'].split())}")
    return "\n".join([*lines, "", *(f"note: {note}" for note in told["notes"])])


def _request(given: str) -> Request:
    document = json_object("--explain", given)
    if not (isinstance(document.get("agent_id"), str) and isinstance(document.get("input"), dict)):
        wanted = '{"agent_id": "NAME", "input": {"schema_class": ...}}'
        raise HarnessError("--explain is not a request", f"give {wanted}")
    return Request(document["agent_id"], document["input"])


def _answer(given: str | None) -> Json | None:
    """An envelope or an agent's result; anything else is the payload of a success."""
    if given is None:
        return None
    document = json_object("--result", given)
    outcome = document.get("outcome")
    if not (isinstance(outcome, dict) and "status" in outcome) and "payload" not in document:
        document = {"payload": document}
    kept = {name: document.get(name) for name in ("outcome", "payload", "evidence")}
    answer = {"outcome": {"status": "succeeded"}, "evidence": []} | {
        name: value for name, value in kept.items() if value is not None
    }
    if not (isinstance(answer["outcome"], dict) and "status" in answer["outcome"]):
        raise HarnessError("the outcome of --result has no status")
    return answer


def _moment(given: str | None) -> datetime:
    try:
        at = datetime.fromisoformat(given.upper()) if given else now()
        return at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise HarnessError("--at is not a time", "give one like 2026-03-01T09:30:00Z") from None


async def _caller(settings: Settings, supposed: Supposed) -> Principal:
    if supposed.token is not None:
        if supposed.principal or supposed.roles or supposed.scopes or supposed.tenant:
            raise HarnessError("--token says who asks", "leave out the options that say so too")
        async with closing(build_identity(settings)) as identity:
            return await identity.authenticate(supposed.token.strip().removeprefix("Bearer "))
    name = supposed.principal or settings.principal_id
    if name is None:
        raise HarnessError("callers sign in here", "say who asks, with --principal or --token")
    return Principal(
        name,
        name,
        settings.principal_kind,
        "authenticated" if settings.oidc_issuer else "asserted",
        supposed.tenant,
        frozenset(supposed.roles),
        frozenset(supposed.scopes),
    )


def _taking_anything(profile: Profile, request: Request) -> Card:
    """Stands in for the card of an agent that is down, so that rules can still be tried."""
    terms = profile.agents.get(request.agent_id)
    spec = {
        "grounding_mode": "none",
        "action_class": terms.action_class if terms else "none",
        "accepts": {str(request.input.get("schema_class")): True},
        "emits": {},
    }
    return Card.of({"capabilities": {"extensions": [{"uri": AGENT_SPEC, "params": spec}]}})


Status = Literal["ok", "warning", "failed", "invalid"]
"""`invalid` is a mistake in the settings, which would stop `serve`."""

RECENT_RUNS = 20
"""Of an agent that takes one run at a time, so many show whether its calls are traced."""

_MARKS = {"ok": "✓", "warning": "!", "failed": "✗", "invalid": "✗"}

app = Commands()


@dataclass(frozen=True)
class Line:
    subject: str
    status: Status
    detail: str


class Report(list[Line]):
    @contextmanager
    def of(self, subject: str, fault: Status = "invalid") -> Iterator[Callable[[str], None]]:
        """Yields a function that ticks `subject`. An error is noted, and other checks go on."""
        try:
            yield lambda detail: self.append(Line(subject, "ok", detail))
        except HarnessError as error:
            self.append(Line(subject, fault, str(error)))


def _with_explain(meaning: str) -> Any:
    return typer.Option(help=meaning, rich_help_panel="With --explain")


@app.command()
def check(
    token: Annotated[
        str | None,
        typer.Option(
            help="Say whom this token names, or why it is refused. - reads it from stdin."
        ),
    ] = None,
    schemas: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Only write each file's JSON Schema there.")
    ] = None,
    explain: Annotated[
        str | None,
        typer.Option(
            metavar="REQUEST",
            help="Only say which rule decides this call, and why: JSON with agent_id and input, "
            "@FILE or -. Exits 1 on a denial.",
        ),
    ] = None,
    principal: Annotated[str | None, _with_explain("The id of who asks.")] = None,
    role: Annotated[list[str] | None, _with_explain("A role that their token gives.")] = None,
    scope: Annotated[list[str] | None, _with_explain("A scope that their token gives.")] = None,
    tenant: Annotated[str, _with_explain("Their tenant.")] = "",
    on_behalf_of: Annotated[str | None, _with_explain("The end user whom they name.")] = None,
    at: Annotated[str | None, _with_explain("When they ask (UTC). Default: now.")] = None,
    result: Annotated[str | None, _with_explain("A payload or a result: JSON or @FILE.")] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Check the settings, profile, pins, agents, issuer and database. A server may be running."""
    if token == "-":
        token = read_argument("-")
    if schemas is not None:
        write_files(schemas, files := schema_files())
        print(plain("\n".join(f"wrote {schemas / name}" for name in files)))
        return
    supposed = Supposed(token, principal, role or [], scope or [], tenant, on_behalf_of, at, result)
    if explain is not None:
        told = asyncio.run(explanation(settings_from(config), explain, supposed))
        print_result(told, as_json, [in_words(told)])
        raise typer.Exit(int(told["decision"] == "deny"))
    if any((principal, role, scope, tenant, on_behalf_of, at, result)):
        raise HarnessError("an option describes a call, and there is none", "add --explain REQUEST")
    report = Report()
    asyncio.run(_examine(report, Access(config=config), token))
    statuses = {line.status for line in report}
    code = 2 if "invalid" in statuses else int("failed" in statuses)
    if as_json:
        print_json({"ok": not code, "checks": [asdict(line) for line in report]})
    else:
        width = max(len(line.subject) for line in report)
        for line in report:
            print_marked(_MARKS[line.status], f"{line.subject:{width}}  {line.detail}")
    raise typer.Exit(code)


async def _examine(report: Report, at: Access, token: str | None) -> None:
    settings = at.settings
    profile: Profile | None = None
    with report.of("settings") as tick:
        for required in ("profile", "agents", "sources", "runs"):
            settings.path(required)
        settings.check_in_effect()
        tick("every key and variable is valid")
    if report[0].status != "ok":
        return
    with report.of("runs") as tick:
        tick(_runs(settings))
    if settings.retention:
        report.append(Line("retention", "ok", f"a server erases runs after {settings.retention}"))
    if settings.claims_model:
        with report.of("claims model") as tick:
            require_libraries()
            tick(f"its libraries are installed; a server loads {settings.claims_model!r} at start")
    if settings.database_url:
        with report.of("keys") as tick:
            tick(f"in {settings.keys.directory}")
        with report.of("database", "failed"):
            _database(report, settings, settings.database_url)
    with report.of("profile") as tick:
        profile = Profile.load(settings.path("profile"))
        tick(f"{profile.ref} permits {', '.join(profile.agents) or 'no agent'}")
    with report.of("sources"):
        report.extend(_pins(load_sources(settings)))
    with report.of("agents"):
        agents = [RemoteAgent(entry) for entry in load_agents(settings.path("agents"))]
        report.extend(await asyncio.gather(*(_agent(agent, profile) for agent in agents)))
        for agent in filter(takes_turns, agents):
            with report.of(f"key of {agent.name}", "warning"):
                report.append(await _one_at_a_time(settings, agent.name))
    if all(line.status != "invalid" for line in report):
        with report.of("deployment") as tick:  # the rest of what `serve` loads, as it loads it
            snapshot = load_snapshot(settings)
            tick("the files load together")
            cards = await snapshot.cards()
            report.extend(Line(*one) for one in await examine(snapshot.tools, snapshot.profile))
            report.extend(Line("deployment", "failed", w) for w in idle_terms(snapshot, cards))
            for warning in (*snapshot.warnings(), *gaps(snapshot, cards)):
                report.append(Line("deployment", "warning", warning))
            with report.of("server", "warning"):
                if server := await asyncio.to_thread(lambda: at.server):
                    files = await fingerprints(snapshot, settings.keys)
                    report.append(await _loaded(server, files, settings.fingerprint()))
            await snapshot.close()
    with report.of("identity"):
        await _identity(report, settings, token)


async def _loaded(server: Remote, files: dict[str, str], settings: str | None) -> Line:
    """The route is public, so no token is sent."""
    said = await asyncio.to_thread(Remote(server.url, token="").get, "/loaded")
    if settings and said["settings"] not in (None, settings):
        cause = f"{server.url} has older settings than those in harness.yaml"
        return Line("server", "warning", f"{cause}; restart it, since a reload does not read them")
    if (loaded := said["files"]) is None:
        return Line("server", "ok", f"{server.url} runs the published release, and not these files")
    if older := [name for name, digest in files.items() if loaded.get(name) != digest]:
        remedy = "reload it with SIGHUP or POST /admin/reload"
        cause = f"{server.url} has older files than these ({', '.join(older)})"
        return Line("server", "warning", f"{cause}; {remedy}")
    return Line("server", "ok", f"{server.url} has loaded these files")


def _runs(settings: Settings) -> str:
    runs = settings.path("runs")
    nearest = next(folder for folder in (runs, *runs.parents) if os.path.lexists(folder))
    if not (os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()):
        raise HarnessError(f"{nearest} is not a folder that can be written", "check DD_RUNS_DIR")
    if settings.database_url is None and is_locked(runs):
        return f"{runs} is in use by {server_address(runs) or 'another command'}"
    return f"{runs} can be written"


def _database(report: Report, settings: Settings, url: SecretStr) -> None:
    """Only reads. It is a server's start that makes the tables and applies migrations."""
    database = InDatabase(url).database()
    from dd_harness.conductor.replicas import living  # these need the extra
    from dd_harness.ledger.postgres.reader import whole_ledger_in

    with database.connect() as connection:
        version = connection.info.server_version // 10_000
        report.append(Line("database", "ok", f"PostgreSQL {version} answers"))
        with report.of("schema", "failed") as tick:
            if has_ledger(settings):
                tick(f"current, with the ledger {whole_ledger_in(connection).id}")
            elif holds_ledger(settings.path("runs")):
                cause = f"the database has no ledger, and {settings.runs} has one"
                raise HarnessError(cause, "move it with `dd-harness store migrate`")
            else:
                tick("there is no ledger yet; the first start makes it")
    replicas = [at or "a command" for at in living(url, settings.replica_timeout_s).values()]
    alive = f"{len(replicas)} alive: {', '.join(sorted(replicas))}" if replicas else "none alive"
    report.append(Line("replicas", "ok", alive))


def _pins(sources: Sources) -> Iterator[Line]:
    for source in sources:
        subject = f"source {source.pin.snapshot_refs[0]}"
        yield Line(subject, "ok", f"matches its pin; records: {source.size:,}")
        if stale := source.staleness(clock.now()):
            yield Line(subject, "warning", stale)


async def _agent(agent: RemoteAgent, profile: Profile | None) -> Line:
    subject = f"agent {agent.name}"
    terms = profile.agents.get(agent.name) if profile else None
    try:
        if profile and not terms and agent.name not in _guards(profile):
            return Line(subject, "warning", "not in the profile, so every call to it is refused")
        if agent.options.disabled:
            return Line(subject, "warning", "disabled")
        card = await agent.card()
    except AgentFailed as failed:
        cause = (failed.failure.found or {}).get("error", failed)
        return Line(subject, "failed", f"unavailable at {agent.options.url}: {cause}")
    finally:
        await agent.close()
    spec = card.spec
    if spec and terms and spec.action_class != terms.action_class:
        declared = f"it declares the action class {spec.action_class!r}"
        return Line(subject, "failed", f"{declared}, but the profile has {terms.action_class!r}")
    kind = f"{spec.action_class}, grounding mode {spec.grounding_mode}" if spec else "a plain agent"
    return Line(subject, "ok", f"version {card.version or 'unknown'}, {kind}")


async def _one_at_a_time(settings: Settings, agent: str) -> Line:
    """`traced` is advised only by runs since the last in which a call carried no handle."""
    carried = False
    if has_ledger(settings):
        async with closing(open_reader(settings)) as store:
            for row in await store.runs(Query(agent=agent), limit=RECENT_RUNS, order="newest"):
                spans = Record(await store.entries(row.id)).spans
                ties = {
                    span.get("attributes", {}).get("dd.tied_by")
                    for span in spans
                    if span["origin"] == "witnessed"
                }
                if "only-run" in ties:
                    break
                carried |= "tracestate" in ties
    limit = "it is not `traced`, so it takes one run at a time"
    if carried:
        lift = "its recent calls carry tracestate, so `traced: true` in agents.yaml lifts the limit"
        return Line(f"key of {agent}", "warning", f"{limit}; {lift}")
    return Line(f"key of {agent}", "ok", limit)


def _guards(profile: Profile) -> set[str]:
    guards = {guard.agent for terms in profile.agents.values() for guard in terms.guards}
    return guards | {profile.assessor.agent} if profile.assessor else guards


async def _identity(report: Report, settings: Settings, token: str | None) -> None:
    from dd_harness.transport.oidc import Oidc  # slow to import

    identity = build_identity(settings)
    if not isinstance(identity, Oidc):
        who_acts = f"nobody signs in; calls act for {settings.principal_id}"
        if settings.is_public or settings.trusted_network:
            report.append(Line("identity", "warning", f"{who_acts}, from elsewhere with no role"))
        else:
            report.append(Line("identity", "ok", who_acts))
        if token is not None:
            report.append(Line("token", "failed", "DD_OIDC_ISSUER is not set, so no token is read"))
        return
    async with closing(identity):
        with report.of("issuer", "failed") as tick:
            tick(await identity.check())
        if token is not None:
            with report.of("token", "failed") as tick:
                who = await identity.authenticate(token.strip().removeprefix("Bearer ").strip())
                roles = ", ".join(sorted(who.roles)) or "none"
                tick(f"accepted as {who.id} ({who.name}, {who.kind}); roles in the token: {roles}")
