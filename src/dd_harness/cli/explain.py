"""`dd-harness check --explain`."""

from dataclasses import dataclass
from datetime import UTC, datetime

from dd_harness.agents.cards import Card
from dd_harness.agents.events import AgentFailed
from dd_harness.agents.registry import load_agents
from dd_harness.agents.remote import RemoteAgent
from dd_harness.case import Case, Standing
from dd_harness.cli.call import read_argument
from dd_harness.cli.shared import plain
from dd_harness.clock import now, uuid7
from dd_harness.errors import HarnessError
from dd_harness.identity.principal import Principal
from dd_harness.policy.explanation import explain
from dd_harness.policy.profile import Profile
from dd_harness.runs.request import Request
from dd_harness.runs.screening import screen_request
from dd_harness.settings import Settings, build_identity
from dd_sdk.contract import AGENT_SPEC
from dd_sdk.documents import DocumentError, Json, check_contract, parse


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
        agent = RemoteAgent(entry)
        try:
            card = await agent.card()
        except AgentFailed:
            notes.append("the agent gave no card, so its schema and action class are not checked")
        finally:
            await agent.close()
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
    return plain("\n".join([*lines, "", *(f"note: {note}" for note in told["notes"])]))


def _document(option: str, given: str) -> Json:
    try:
        document = parse(read_argument(given))
        check_contract(document)
    except DocumentError as error:
        raise HarnessError(f"{option}: {error}", "give a JSON object, @FILE or -") from None
    if not isinstance(document, dict):
        raise HarnessError(f"{option} is not a JSON object")
    return document


def _request(given: str) -> Request:
    document = _document("--explain", given)
    if not (isinstance(document.get("agent_id"), str) and isinstance(document.get("input"), dict)):
        wanted = '{"agent_id": "NAME", "input": {"schema_class": ...}}'
        raise HarnessError("--explain is not a request", f"give {wanted}")
    return Request(document["agent_id"], document["input"])


def _answer(given: str | None) -> Json | None:
    """An envelope or an agent's result; anything else is the payload of a success."""
    if given is None:
        return None
    document = _document("--result", given)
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
        identity = build_identity(settings)
        try:
            return await identity.authenticate(supposed.token.strip().removeprefix("Bearer "))
        finally:
            await identity.close()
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
