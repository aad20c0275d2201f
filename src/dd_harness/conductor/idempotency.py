"""Recognises a request that was sent before, so that its agent acts once."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING

from dd_harness.base import trace
from dd_harness.base.clock import now, stamp
from dd_harness.base.errors import Refused, once_begun
from dd_harness.base.room import aside
from dd_harness.conductor.approvals import unspent_decision
from dd_harness.conductor.relay import Tail
from dd_harness.conductor.run import Live, Run, Watcher
from dd_harness.conductor.tasks import CANCELLED, turn_key
from dd_harness.domain.events import Agent
from dd_harness.domain.principal import Principal
from dd_harness.domain.request import Request
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.kinds import CLOSED, Opening
from dd_harness.ledger.record import WAITING, WORKING, Record, opening_in
from dd_harness.ledger.store import Query, Store
from dd_harness.ledger.view import owner_of

if TYPE_CHECKING:
    from dd_harness.conductor.replicas import Replicas


_ORPHAN_WAIT_S = 10
_OF_THE_TRACE = frozenset({"tracestate"})


@dataclass(frozen=True)
class Claim:
    """What a new run's first entry holds, by which a repeat will find it."""

    keys: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()


def forwarded(request: Request, agent: Agent | None) -> dict[str, str] | None:
    """The caller's headers that the agent is sent. `None` for an agent that is never sent any."""
    names = {name.lower() for name in getattr(agent and agent.options, "forward_headers", ())}
    if not names:
        return None
    passed: dict[str, str] = {}
    for given, value in request.headers.items():
        if (name := given.lower()) in names:
            passed[name] = f"{passed[name]}, {value}" if name in passed else value
    return passed


def fingerprint(keys: Keys, request: Request, headers: Mapping[str, str] | None) -> str:
    """Keyed, since a plain hash would let a reader of the ledger test guesses at the request."""
    telling = {name: text for name, text in (headers or {}).items() if name not in _OF_THE_TRACE}
    return keys.pseudonym("request", request.digest(telling))


def _repeats(keys: Keys, first: Opening, request: Request, agent: Agent | None) -> bool:
    """Whether a request is the one with which a stored run began."""
    kept = Request(**first["request"])
    asked = first.get("request_digest") or fingerprint(keys, kept, None)
    if asked == fingerprint(keys, request, forwarded(request, agent)):
        return True
    # An early ledger's digest leaves out options and metadata, even of a request that had them.
    had_more = kept.digest() != _bare(kept).digest()
    return had_more and asked == fingerprint(keys, _bare(request), None)


def _bare(request: Request) -> Request:
    parts = {name: value for name, value in request.message.items() if name == "parts"}
    return replace(request, options={}, message=parts)


class Repeats:
    def __init__(
        self, store: Store, live: Live, window_s: float, replicas: "Replicas | None"
    ) -> None:
        self._store = store
        self._live = live
        self._window = timedelta(seconds=window_s)
        self._replicas = replicas

    async def find(
        self, request: Request, caller: Principal, agent: Agent | None, parent: Run | None
    ) -> Record | Claim:
        """The run that this request repeats, or what a new run for it must claim."""
        if request.tool_of:
            return await self._by_review(request, caller)
        if request.idempotency_key is not None:
            return await self._by_key(request, caller, agent)
        if "messageId" in request.message and not caller.evaluation:
            return await self._by_message(request, caller, agent, parent)
        return Claim()

    async def stored(self, invocation_id: str) -> Record:
        """A run that is known to have begun."""
        with once_begun(invocation_id):
            return Record(await self._store.entries(invocation_id))

    async def outcome(self, record: Record, watch: Watcher | None) -> Record:
        """A run that somebody else began or took over, once it has an envelope."""
        if record.trace_id:
            trace.join(record.trace_id)
        with once_begun(record.id, idempotent=record.idempotent):
            if self._replicas:
                return await Tail(self._replicas, self._store, self._live, watch).run(record)
            return await self._outcome_here(record, watch)

    async def step(self, record: Record) -> Record:
        """The run of a workflow's step, once no earlier attempt of the workflow is at it."""
        if run := self._live.runs.get(record.id):
            await run.ended.wait()
            record = Record(await self._store.entries(record.id))
        decided = unspent_decision(record)
        if not decided and self._replicas and await self._replicas.held_elsewhere(record):
            raise Refused("overloaded", "the step is under way on another replica")
        return record

    async def _by_key(
        self, request: Request, caller: Principal, agent: Agent | None
    ) -> Record | Claim:
        keys = self._store.keys
        key = "once:" + keys.pseudonym("once", owner_of(keys, caller), str(request.idempotency_key))
        if (run := await self._run_holding(key)) is None:
            return Claim((key,))
        record = await self.stored(run)
        first = opening_in(record.entries[0])
        if not request.step and not (
            first is not None and await aside(request.size, _repeats, keys, first, request, agent)
        ):
            detail = "this idempotency key was used for another request; use a new key"
            raise Refused("idempotency-conflict", detail)
        return record

    async def _run_holding(self, key: str) -> str | None:
        """Only its id. The entry itself is in the stored form, which leaves out what repeats."""
        holder = await self._store.holder(key)
        return holder.run if holder else None

    async def _by_review(self, request: Request, caller: Principal) -> Record | Claim:
        """A tool call joins its equal while that waits. Only one that is referred makes a claim."""
        keys = self._store.keys
        digest = await aside(request.size, request.digest)
        asked = owner_of(keys, caller), str(request.tool_of), digest
        name = "review:" + keys.pseudonym("review", *asked)
        last = await self._last(name)
        if last is None:
            return Claim((name,))
        return last if last.state in (WORKING, WAITING) else Claim((f"{name}:{last.id}",), (name,))

    async def _last(self, name: str) -> Record | None:
        """The first run to claim a name holds it as a key. Later ones have it as a tag."""
        if (run := await self._run_holding(name)) is None:
            return None
        with once_begun(run):
            later = await Record.newest(self._store, Query(tag=name))
        return later or await self.stored(run)

    async def _by_message(
        self, request: Request, caller: Principal, agent: Agent | None, parent: Run | None
    ) -> Record | Claim:
        keys = self._store.keys
        content = await aside(request.size, fingerprint, keys, request, forwarded(request, agent))
        sender = parent.trace.span_id if parent else owner_of(keys, caller)
        name = "sent:" + keys.pseudonym("sent", sender, request.message["messageId"], content)
        last = await self._last(name)
        if last is None:
            return Claim((name,))
        if last.state not in (WORKING, WAITING) and (
            last.updated < stamp(now() - self._window)
            or last.did_nothing
            or await self._taken_up(last)
        ):
            return Claim((f"{name}:{last.id}",), (name,))
        if last.erased:
            detail = "this message has been answered, and its run erased; use a new messageId"
            raise Refused("idempotency-conflict", detail)
        return last

    async def _taken_up(self, record: Record) -> bool:
        """Its caller has answered or cancelled the task that it opened, and so had the reply."""
        if record.erased or record.previous or record.status != "suspended":
            return False
        after = await self._store.holder(turn_key(record.id))
        if after and (closed := CLOSED.of(after)):
            return bool(closed.body and closed.body["detail"] == CANCELLED)
        opening = opening_in(after) if after else None
        return opening is not None and not opening["request"].get("follows")

    async def _outcome_here(self, record: Record, watch: Watcher | None) -> Record:
        if record.state != WORKING and record.id not in self._live.runs:
            return record
        for _ in range(_ORPHAN_WAIT_S * 10):
            if run := self._live.runs.get(record.id):
                if watch:
                    run.watchers.append(watch)
                    if run.entries:
                        watch(run.began())
                await run.ended.wait()
            record = Record(await self._store.entries(record.id))
            if record.state != WORKING:
                return record
            await asyncio.sleep(0.1)  # it was cut off, and is about to be recovered
        raise Refused("overloaded", "the run was cut off, and has not been recovered yet")
