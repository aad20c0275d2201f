"""Begins a run: fixes its id, time, configuration and place, and finds it a slot."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from dd_harness.agents.cards import Card
from dd_harness.agents.events import Agent, AgentFailed
from dd_harness.agents.output import Output
from dd_harness.agents.remote import RemoteAgent
from dd_harness.case import Case, Failure, Standing
from dd_harness.clock import now, uuid7
from dd_harness.errors import Refused
from dd_harness.identity.principal import Principal
from dd_harness.policy.admission import approval_under
from dd_harness.policy.circuit import Circuits
from dd_harness.policy.profile import Profile
from dd_harness.replicas.tail import Tail
from dd_harness.review.approvals import approved_stages, binding, last_referral, unspent_decision
from dd_harness.review.exceptions import Exceptions
from dd_harness.review.resuming import answering_card
from dd_harness.runs import current_trace
from dd_harness.runs.placing import place, place_of
from dd_harness.runs.record import WORKING, Record
from dd_harness.runs.request import Request
from dd_harness.runs.run import Live, Place, Run, Watcher
from dd_harness.runs.screening import screen_request
from dd_harness.runs.slots import Limits, Slots
from dd_harness.runs.snapshot import Snapshot
from dd_harness.runs.stored import reply_in
from dd_harness.runs.trace import Trace
from dd_harness.runs.view import owner_of
from dd_harness.store.protocol import Store
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from dd_harness.replicas.others import Replicas

_UNASKED = Failure("agent-unavailable", "the agent was not asked for its card")
_ORPHAN_WAIT_S = 10


class Opener:
    def __init__(
        self,
        store: Store,
        live: Live,
        slots: Slots,
        exceptions: Exceptions,
        replicas: "Replicas | None",
    ) -> None:
        self._replicas = replicas
        self._exceptions = exceptions
        self._store = store
        self._live = live
        self._slots = slots
        self._trial_slots = Slots(Limits())

    async def repeated(
        self, request: Request, caller: Principal, watch: Watcher | None
    ) -> Record | None:
        """The run that already holds the request's idempotency key, once it has an envelope."""
        key = self._idempotency_key(request, caller)
        holder = await self._store.holder(key) if key else None
        if holder is None:
            return None
        first = holder.body["run"] if holder.body else None
        keyed = first and (first.get("request_digest") or self._keyed(Request(**first["request"])))
        if keyed != self._keyed(request):
            detail = "this idempotency key was used for another request; use a new key"
            raise Refused("idempotency-conflict", detail)
        if first:
            current_trace.join(first["trace_id"])
        return await self.outcome(str(holder.run), watch)

    async def outcome(self, invocation_id: str, watch: Watcher | None) -> Record:
        """A run that somebody else began or took over, once it has an envelope."""
        if self._replicas:
            record = Record(await self._store.entries(invocation_id))
            return await Tail(self._replicas, self._store, self._live, watch).run(record)
        for _ in range(_ORPHAN_WAIT_S * 10):
            if run := self._live.runs.get(invocation_id):
                if watch:
                    run.watchers.append(watch)
                    if run.entries:
                        watch(run.began())
                await run.ended.wait()
            record = Record(await self._store.entries(invocation_id))
            if record.state != WORKING:
                return record
            await asyncio.sleep(0.1)  # it was cut off, and is about to be recovered
        raise Refused("overloaded", "the run with this idempotency key is being recovered")

    async def begun(self, request: Request, caller: Principal) -> Record | None:
        """The run of a workflow's step, if an earlier attempt of that workflow began it."""
        holder = await self._store.holder(str(self._idempotency_key(request, caller)))
        if holder and (run := self._live.runs.get(str(holder.run))):
            await run.ended.wait()
        record = await Record.load(self._store, str(holder.run)) if holder else None
        undecided = record and not unspent_decision(record)
        if record and undecided and self._replicas and await self._replicas.held_elsewhere(record):
            raise Refused("overloaded", "the step is under way on another replica")
        return record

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
    ) -> AsyncIterator[Run]:
        agent = snapshot.agents.get(request.agent_id)
        if agent is None:
            raise Refused("unknown-agent", f"there is no agent named {request.agent_id[:128]!r}")
        profile, owner = snapshot.profile, owner_of(self._store.keys, caller)
        terms, is_guard = profile.agents.get(agent.name), request.guard_s is not None
        standing = Standing() if is_guard else await self._standing(profile, caller, agent, resume)
        if request.step and parent and (not parent.parent or parent.case.standing.may_wait):
            standing = replace(standing, may_wait=True)
        callable_now = (terms is not None or is_guard) and not standing.circuit_open_until
        slots = self._trial_slots if caller.evaluation else self._slots
        with slots.slot(None if parent else owner) as slot:
            if callable_now:
                await slots.fill(slot, agent.name, agent.options.max_concurrency)
            invocation_id, at = resume.id if resume else uuid7(), now()
            timeout_s = request.guard_s or agent.options.timeout_s
            deadline = asyncio.get_running_loop().time() + timeout_s
            if parent and not is_guard:
                deadline = min(deadline, parent.deadline)
            answered = await answering_card(self._store, resume) if resume else None
            approved = resume is not None and unspent_decision(resume) is not None
            card = answered or (
                await _card(agent, deadline, approved) if callable_now else _UNASKED
            )
            where = (
                place_of(resume) if resume else await self._place(request, caller, invocation_id)
            )
            external = agent.options.boundary == "external"
            screened = await screen_request(profile.privacy, request, external)
            refusal = snapshot.objection(agent.name, card) or screened.refusal
            case = Case(
                invocation_id=invocation_id,
                at=at,
                agent_id=agent.name,
                input=screened.sent.input,
                principal=caller,
                profile=profile,
                card=card,
                turn=where.turn,
                parts=screened.sent.other_parts,
                said=own_messages(where.earlier, request.message),
                lineage=(*parent.case.lineage, parent.case.agent_id) if parent else (),
                is_guard=is_guard,
                earlier_artifacts=where.earlier.get("artifacts", ()),
                standing=replace(standing, refusal=refusal) if refusal else standing,
            )
            if snapshot.live_profile and (why := approval_under(snapshot.live_profile, case)):
                case = replace(case, standing=replace(case.standing, unapproved=why))
            run = Run(
                request=screened.sent,
                kept=screened.kept,
                case=case,
                snapshot=snapshot,
                sources=snapshot.sources.of_tenant(caller.tenant).only(
                    terms.sources if terms else None
                ),
                agent=agent,
                place=where,
                trace=Trace(parent.trace.traceparent if parent else request.traceparent),
                timeout_s=timeout_s,
                deadline=deadline,
                slot=slot,
                parent=parent,
                shown=Output(artifacts=where.earlier.get("artifacts", [])).copy(),
                watchers=[watch] if watch else [],
                asked_digest=None if screened.kept is request else self._keyed(request),
                redactions=screened.redactions,
            )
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
        self, profile: Profile, caller: Principal, agent: Agent, resume: Record | None
    ) -> Standing:
        until, owner = None, owner_of(self._store.keys, caller)
        if profile.denial_circuit.enabled and not resume:
            until = await Circuits(self._store).open_until(owner, agent.name)
        exceptions = await self._exceptions.standing(profile, caller, agent.name)
        before = Standing.restored(resume.opening.get("standing", {})) if resume else Standing()
        for rule, name in before.exceptions.items():
            if resume and await self._exceptions.spent_by(name, resume.id, profile):
                exceptions[rule] = name
        return Standing(until, (), exceptions)

    async def _place(self, request: Request, caller: Principal, invocation_id: str) -> Place:
        owner = owner_of(self._store.keys, caller)
        where = await place(self._store, request, owner, invocation_id)
        key = self._idempotency_key(request, caller)
        return replace(where, keys=(key, *where.keys)) if key else where

    async def _take_up(self, run: Run, record: Record) -> None:
        """Give a new attempt what the run already has: its entries, approval and held answer."""
        run.entries = list(record.entries)
        decided = record
        if run.durable and (decisions := record.of_kind("decision")):
            # A workflow is one action, however often it goes on, so its approval lasts.
            decided = Record(record.entries[: record.entries.index(decisions[-1]) + 1])
        approved = approved_stages(decided, binding(run.case, run.kept))
        run.case = replace(run.case, standing=replace(run.case.standing, approved=approved))
        referral = last_referral(record)
        if referral and referral.body:
            redacted = referral.body["envelope"].get("redactions", {})
            run.redactions = {where: Counter(counts) for where, counts in redacted.items()}
            if "reply" in referral.body:
                held = await reply_in(self._store, referral.body)
                run.held = replace(held, checked=referral.body["held"])

    def _keyed(self, request: Request) -> str:
        """A plain hash would let a reader of the ledger test guesses at what was redacted."""
        return self._store.keys.pseudonym("request", request.digest())

    def _idempotency_key(self, request: Request, caller: Principal) -> str | None:
        if request.idempotency_key is None:
            return None
        keys = self._store.keys
        return "once:" + keys.pseudonym("once", owner_of(keys, caller), request.idempotency_key)


def own_messages(earlier: Json, message: Json) -> tuple[Json, ...]:
    """What the caller has said in a task so far."""
    before = (m for m in earlier.get("history", ()) if m["role"] == "ROLE_USER")
    return (*before, message) if "parts" in message else tuple(before)


async def _card(agent: Agent, deadline: float, approved: bool) -> Card | Failure:
    if isinstance(agent, RemoteAgent) and not approved and (card := agent.current_card):
        return card  # with no timer to set
    try:
        async with asyncio.timeout_at(deadline):
            if approved and isinstance(agent, RemoteAgent):  # the approval is of one version
                return await agent.fresh_card()
            return await agent.card()
    except AgentFailed as failed:
        return failed.failure
    except TimeoutError:
        return Failure("agent-timeout", "the agent did not give its card in time")
