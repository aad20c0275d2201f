"""Begins or resumes a run: fixes its id, time, configuration and task, and finds it a slot."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from dd_harness.base.clock import now, uuid7
from dd_harness.base.errors import Refused
from dd_harness.base.room import aside, reading
from dd_harness.base.trace import Trace
from dd_harness.checks.case import Case, Standing
from dd_harness.checks.privacy import screen
from dd_harness.checks.redaction import screen_request
from dd_harness.conductor.approvals import (
    approved_stages,
    binding,
    bound_to,
    governing,
    holds_reply,
    pending_review,
    unspent_decision,
)
from dd_harness.conductor.circuits import Circuits
from dd_harness.conductor.exceptions import Exceptions
from dd_harness.conductor.idempotency import Claim, fingerprint, forwarded
from dd_harness.conductor.recorder import document_key, reply_in
from dd_harness.conductor.run import Live, Place, Run, Watcher, is_durable
from dd_harness.conductor.slots import Slots
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.conductor.tasks import place, place_of
from dd_harness.domain.answer import Output
from dd_harness.domain.card import Card
from dd_harness.domain.events import Agent, AgentFailed
from dd_harness.domain.failure import Failure
from dd_harness.domain.limits import Limits
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Policy, Profile
from dd_harness.domain.request import Request
from dd_harness.ledger.kinds import DECISION, DOCUMENT, Binding, Earlier
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Reader, Store
from dd_harness.ledger.view import keyed_hash, owner_of
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.tools import Tool
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

CARD_S = 3
"""How long a steward waits to learn an agent's version."""


async def answering_card(store: Reader, record: Record) -> Card | None:
    """The card of the agent that gave a held answer. It may be down or upgraded by now."""
    if not holds_reply(record):
        return None
    document = await _document(store, record.opening["card_digest"])
    return Card.of(document) if document else None


@dataclass(frozen=True)
class Present:
    """What an approval would bind now, and how that differs from what was referred."""

    binds: Binding
    changes: list[str]

    @property
    def token(self) -> str | None:
        """Names what a steward accepts, so that a later change is not accepted unseen."""
        bound = self.binds["agent_version"], self.binds["terms_digest"]
        return content_hash(bound)[:12] if self.changes else None


async def present(store: Reader, record: Record, profile: Profile, agent: Agent | None) -> Present:
    review = pending_review(record)
    then, changes = review["binds"], await profile_changes(store, record, profile)
    version = was = then["agent_version"]
    if agent and review["stage"] == "request":  # a held answer stays that of its version
        with suppress(AgentFailed, TimeoutError):  # the run will find it down, and say so
            async with asyncio.timeout(CARD_S):
                version = (await _fresh_card(agent)).version
    if version != was:
        changes.append(f"the agent's version, from {was} to {version}")
    return Present(bound_to(then["request_digest"], version, profile, *_call(record)), changes)


async def profile_changes(store: Reader, record: Record, profile: Profile) -> list[str]:
    """Of a run that waits: which of the parts that govern it are not as they were."""
    digest = pending_review(record)["binds"]["policy_digest"]
    if digest == profile.digest:
        return []
    try:
        then = governing(Profile.model_validate(await _document(store, digest)), *_call(record))
    except ValueError:
        return ["the profile"]
    return [part for part, now in governing(profile, *_call(record)).items() if then[part] != now]


def _call(record: Record) -> tuple[str, Principal, str | None]:
    return record.agent_id, record.principal, record.tool_of


async def _document(store: Reader, digest: str) -> Json:
    entry = await DOCUMENT.holder(store, document_key(digest))
    return (entry.body if entry else None) or {}


_UNASKED = Failure("agent-unavailable", "the agent was not asked for its card")


class Opener:
    def __init__(
        self,
        store: Store,
        live: Live,
        slots: Slots,
        exceptions: Exceptions,
        shared: Principal | None,
    ) -> None:
        self._shared = shared
        self._exceptions = exceptions
        self._store = store
        self._live = live
        self._slots = slots
        self._trial_slots = Slots(Limits())

    @asynccontextmanager
    async def begin(
        self,
        snapshot: Snapshot,
        request: Request,
        caller: Principal,
        *,
        watch: Watcher | None,
        parent: Run | None,
        resume: Record | None,
        claim: Claim,
    ) -> AsyncIterator[Run]:
        agent = snapshot.callee(request.agent_id, request.tool_of)
        if agent is None:
            raise Refused("unknown-agent", f"there is no agent named {request.agent_id[:128]!r}")
        profile, owner = snapshot.profile, owner_of(self._store.keys, caller)
        kind = request.kind(has_parent=parent is not None, in_evaluation=bool(caller.evaluation))
        terms, is_guard = profile.terms_of(agent.name, request.tool_of), kind == "guard"
        standing = (
            Standing() if is_guard else await self._standing(profile, caller, owner, agent, resume)
        )
        may_wait = (
            kind == "step" and parent and (not parent.parent or parent.case.standing.may_wait)
        )
        if may_wait or kind == "tool":
            standing = replace(standing, may_wait=True)
        if parent and parent.tool_calls and not resume:
            standing = replace(standing, tool_calls=dict(parent.tool_calls))
        callable_now = (terms is not None or is_guard) and not standing.circuit_open_until
        slots = self._trial_slots if caller.evaluation else self._slots
        depth = len(parent.case.lineage) + 1 if parent else 0
        with slots.slot(None if parent else owner, depth, request) as slot:
            where = place_of(resume) if resume else None
            if where is None and slot.earlier:  # a wait for its room must fill no gate
                with reading(slot.earlier):
                    where = await self._place(request, owner, str(request.task_id), claim)
            if callable_now:
                await slots.fill(slot, agent.name, agent.options.max_concurrency)
            invocation_id = resume.id if resume else uuid7()
            where = where or await self._place(request, owner, invocation_id, claim)
            at, timeout_s = now(), request.guard_s or agent.options.timeout_s
            deadline = asyncio.get_running_loop().time() + timeout_s
            if parent and not is_guard:
                deadline = min(deadline, parent.deadline)
            silent_at = asyncio.get_running_loop().time() + agent.options.patience_s
            answered = await answering_card(self._store, resume) if resume else None
            approved = resume is not None and unspent_decision(resume) is not None
            card = answered or (
                await _card(agent, min(deadline, silent_at), approved) if callable_now else _UNASKED
            )
            earlier = where.earlier.get("artifacts", ())
            external = agent.options.boundary == "external"
            screened = await screen_request(profile.privacy, request, external)
            refusal = snapshot.objection(agent.name, card, kind) or screened.refusal
            keys, headers = self._store.keys, forwarded(request, agent)
            redacted, keyed = screened.kept is not request, None
            if redacted:
                digest = await aside(request.size, content_hash, request.input)
                keyed = keyed_hash(keys, invocation_id, digest)
            case = Case(
                invocation_id=invocation_id,
                at=at,
                agent_id=agent.name,
                input=screened.sent.input,
                principal=_as_stored(caller, profile.privacy.stored),
                profile=profile,
                card=card,
                turn=where.turn,
                parts=screened.sent.other_parts,
                said=own_messages(where.earlier, request.message),
                lineage=(*parent.case.lineage, parent.case.agent_id) if parent else where.lineage,
                kind=kind,
                tool_of=request.tool_of,
                follows=request.follows,
                is_workflow=is_durable(agent),
                sources=snapshot.sources.of_tenant(caller.tenant).only(
                    terms.sources if terms else None
                ),
                answers_outward=bool(
                    parent and not is_guard and parent.agent.options.boundary == "external"
                ),
                earlier_artifacts=earlier,
                standing=replace(standing, refusal=refusal) if refusal else standing,
                keyed_input_hash=keyed,
            )
            if snapshot.restraint:
                case = snapshot.restraint(case)
            run = Run(
                request=screened.sent,
                kept=screened.kept,
                case=case,
                snapshot=snapshot,
                agent=agent,
                place=where,
                trace=Trace(parent.trace.traceparent if parent else request.traceparent),
                timeout_s=timeout_s,
                deadline=deadline,
                slot=slot,
                owner=owner,
                parent=parent,
                parent_id=parent.id if parent else resume.parent if resume else None,
                tool_calls=parent.tool_calls if parent else {},
                shown=Output(artifacts=list(earlier)),
                watchers=[watch] if watch else [],
                forwarded=None if headers is None else sorted(headers),
                redactions=screened.redactions,
            )
            if redacted or headers:
                run.asked = replace(request, headers=headers or {})
                run.asked_digest = await aside(request.size, fingerprint, keys, request, headers)
            if resume:
                await self._take_up(run, resume)
            if self._live.runs.setdefault(run.id, run) is not run:
                raise Refused("unsupported-operation", "the run is already under way")
            try:
                if parent:
                    parent.adopt(run)
                yield run
            finally:
                if parent:
                    parent.live_children.discard(run)
                del self._live.runs[run.id]
                run.ended.set()

    async def _standing(
        self, profile: Profile, caller: Principal, owner: str, agent: Agent, resume: Record | None
    ) -> Standing:
        until = None
        if profile.denial_circuit.counts(caller, self._shared) and not resume:
            until = await Circuits(self._store).open_until(owner, agent.name)
        exceptions = await self._exceptions.standing(profile, caller, agent.name)
        if resume is None:
            return Standing(until, (), exceptions)
        before = Standing.restored(resume.opening.get("standing", {}))
        for rule, name in before.exceptions.items():
            if await self._exceptions.spent_by(name, resume.id, profile):
                exceptions[rule] = name
        return Standing(until, (), exceptions, tool_calls=before.tool_calls)

    async def _place(self, request: Request, owner: str, task: str, claim: Claim) -> Place:
        where = await place(self._store, self._live, request, owner, task)
        where.keys, where.tags = claim.keys + where.keys, claim.tags
        return where

    async def _take_up(self, run: Run, record: Record) -> None:
        """Give a new attempt what the run already has: its entries, approval and held answer."""
        run.entries = list(record.entries)
        decided = record
        if run.durable and (decisions := record.of_kind(DECISION)):
            # A workflow is one action, however often it goes on, so its approval lasts.
            decided = Record(record.entries[: record.entries.index(decisions[-1]) + 1])
        approved = approved_stages(decided, await binding(run.case, run.kept))
        run.case = replace(run.case, standing=replace(run.case.standing, approved=approved))
        referral = record.referral
        if referral and referral.body:
            redacted = referral.body["envelope"].get("redactions", {})
            run.redactions = {where: Counter(counts) for where, counts in redacted.items()}
            if "reply" in referral.body:
                held = await reply_in(self._store, referral.body)
                run.held = replace(held, checked=referral.body["held"])


def _as_stored(principal: Principal, policy: Policy) -> Principal:
    """A name may be an address. The id stays, since the ledger must say who asked."""
    if not policy:
        return principal
    via = principal.via and _as_stored(principal.via, policy)
    return replace(principal, name=screen(policy, principal.name).value, via=via)


def own_messages(earlier: Earlier, message: Json) -> tuple[Json, ...]:
    """What the caller has said in a task so far."""
    before = (m for m in earlier.get("history", ()) if m["role"] == "ROLE_USER")
    return (*before, message) if "parts" in message else tuple(before)


async def _fresh_card(agent: Agent) -> Card:
    return await (agent.fresh_card() if isinstance(agent, RemoteAgent | Tool) else agent.card())


async def _card(agent: Agent, deadline: float, approved: bool) -> Card | Failure:
    if isinstance(agent, RemoteAgent) and not approved and (card := agent.current_card):
        return card  # with no timer to set
    try:
        async with asyncio.timeout_at(deadline):
            # An approval is of one version.
            return await (_fresh_card(agent) if approved else agent.card())
    except AgentFailed as failed:
        return failed.failure
    except TimeoutError:
        return Failure("agent-timeout", "the agent did not give its card in time")
