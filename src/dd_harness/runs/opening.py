"""Begins a run: fixes its id, time, configuration and place, and finds it a slot."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from dd_harness.agents.cards import Card
from dd_harness.agents.events import Agent, AgentFailed
from dd_harness.case import Case, Failure
from dd_harness.clock import now, uuid7
from dd_harness.errors import Refused
from dd_harness.identity.principal import Principal
from dd_harness.runs.placing import place, place_of
from dd_harness.runs.record import WORKING, Record
from dd_harness.runs.request import Request
from dd_harness.runs.run import Live, Run, Watcher
from dd_harness.runs.slots import Slots
from dd_harness.runs.snapshot import Snapshot
from dd_harness.runs.trace import Trace
from dd_harness.runs.view import owner_of
from dd_harness.store.protocol import Store
from dd_sdk.documents import Json

_UNASKED = Failure("agent-unavailable", "the agent was not asked for its card")
_ORPHAN_WAIT_S = 10


class Opener:
    def __init__(self, store: Store, live: Live, slots: Slots) -> None:
        self._store = store
        self._live = live
        self._slots = slots

    async def repeated(
        self, request: Request, caller: Principal, watch: Watcher | None
    ) -> Record | None:
        """The run that already holds the request's idempotency key, once it has an envelope."""
        key = self._idempotency_key(request, caller)
        holder = await self._store.holder(key) if key else None
        if holder is None:
            return None
        first = Request(**holder.body["run"]["request"]) if holder.body else None
        if first is None or first.digest() != request.digest():
            detail = "this idempotency key was used for another request; use a new key"
            raise Refused("idempotency-conflict", detail)
        for _ in range(_ORPHAN_WAIT_S * 10):
            if run := self._live.runs.get(str(holder.run)):
                if watch:
                    run.watchers.append(watch)
                    if run.entries:
                        watch(run.began())
                await run.ended.wait()
            record = Record(await self._store.entries(str(holder.run)))
            if record.state != WORKING:
                return record
            await asyncio.sleep(0.1)  # it was cut off, and is about to be recovered
        raise Refused("overloaded", "the run with this idempotency key is being recovered")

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
        terms, owner = snapshot.profile.agents.get(agent.name), owner_of(self._store.keys, caller)
        permitted = terms is not None or request.guard_s is not None
        with self._slots.slot(None if parent else owner) as slot:
            if permitted:
                await self._slots.fill(slot, agent.name, agent.options.max_concurrency)
            invocation_id, at = resume.id if resume else uuid7(), now()
            timeout_s = request.guard_s or agent.options.timeout_s
            deadline = asyncio.get_running_loop().time() + timeout_s
            if parent and not request.guard_s:
                deadline = min(deadline, parent.deadline)
            card = await _card(agent, deadline) if permitted else _UNASKED
            if resume:
                where = place_of(resume)
            else:
                where = await place(self._store, request, owner, invocation_id)
                if key := self._idempotency_key(request, caller):
                    where = replace(where, keys=(key, *where.keys))
            said = own_messages(where.earlier, request.message)
            asked = invocation_id, at, agent.name, request.input, caller
            lineage = (*parent.case.lineage, parent.case.agent_id) if parent else ()
            standing = where.turn, said, lineage, request.guard_s is not None
            run = Run(
                request=request,
                case=Case(*asked, snapshot.profile, card, *standing),
                snapshot=snapshot,
                sources=snapshot.sources.only(terms.sources if terms else None),
                agent=agent,
                place=where,
                trace=Trace(parent.trace.traceparent if parent else request.traceparent),
                timeout_s=timeout_s,
                deadline=deadline,
                slot=slot,
                parent=parent,
                entries=list(resume.entries) if resume else [],
                watchers=[watch] if watch else [],
            )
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

    def _idempotency_key(self, request: Request, caller: Principal) -> str | None:
        if request.idempotency_key is None:
            return None
        keys = self._store.keys
        return "once:" + keys.pseudonym("once", owner_of(keys, caller), request.idempotency_key)


def own_messages(earlier: Json, message: Json) -> tuple[Json, ...]:
    """What the caller has said in a task so far."""
    before = (m for m in earlier.get("history", ()) if m["role"] == "ROLE_USER")
    return (*before, message) if "parts" in message else tuple(before)


async def _card(agent: Agent, deadline: float) -> Card | Failure:
    try:
        async with asyncio.timeout_at(deadline):
            return await agent.card()
    except AgentFailed as failed:
        return failed.failure
    except TimeoutError:
        return Failure("agent-timeout", "the agent did not give its card in time")
