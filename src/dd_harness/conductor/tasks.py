"""Finds a request's place: a new task or the next turn of one, and the agent's own ids for it."""

import asyncio
import uuid

from dd_harness.base.clock import stamp, uuid7
from dd_harness.base.errors import Refused
from dd_harness.conductor.run import Live, Place
from dd_harness.domain.events import PAUSED
from dd_harness.domain.request import Request
from dd_harness.ledger.kinds import Earlier
from dd_harness.ledger.record import WAITING, WORKING, Record
from dd_harness.ledger.store import Query, Reader
from dd_harness.ledger.view import View, context_of
from dd_sdk.documents import Json

CANCELLED = "the caller cancelled the task"
MAX_REFERENCES = 32
CONTEXT_WAIT_S = 30
"""How long a message waits for the agent to name the context that an earlier one opened."""


def turn_key(invocation_id: str) -> str:
    """Held by whatever follows a paused run: its next turn, its cancellation or its expiry."""
    return f"after:{invocation_id}"


async def own_task(store: Reader, owner: str, task_id: str, agent: str | None = None) -> Record:
    """The newest run of a task. Someone else's task does not exist."""
    record = await Record.newest(store, Query(task=task_id, agent=agent))
    if record is None or record.erased or not record.belongs_to(owner):
        raise Refused("task-not-found", "there is no task with this id")
    return record


async def place(
    store: Reader, live: Live, request: Request, owner: str, invocation_id: str
) -> Place:
    upstream = await _references(store, request, owner)
    if request.task_id:
        return await _next_turn(store, request, owner, request.task_id, upstream)
    if not request.context_id:
        return Place(invocation_id, uuid7(), upstream)
    if theirs := await _their_context(store, live, request.agent_id, owner, request.context_id):
        upstream["contextId"] = theirs
    return Place(invocation_id, request.context_id, upstream)


async def _their_context(
    store: Reader, live: Live, agent: str, owner: str, context_id: str
) -> str | None:
    """The agent's id for a conversation. `None` where it has yet to open one."""
    query = Query(context=context_of(store.keys, context_id), owner=owner, agent=agent)
    for _ in range(CONTEXT_WAIT_S * 10):
        own = await Record.newest(store, query)
        if own and not own.erased:
            run = live.runs.get(own.id)
            if theirs := (run and run.upstream_context) or _context_in(own):
                return theirs
            if own.state == WORKING and not own.durable:
                await asyncio.sleep(0.1)
                continue
            if own.problem or not own.reply:
                return None
        # An agent keeps its memory by context, and may have given this id to somebody else. So it
        # gets a stand-in, which no other caller's id can equal.
        stand_in = store.keys.pseudonym("upstream context", owner, context_id)
        return str(uuid.UUID(stand_in, version=4))
    raise Refused("overloaded", "the agent is still at the context's first message; try again")


def place_of(record: Record) -> Place:
    """Where a stored run stands."""
    where = record.task_id, record.context_id, record.upstream
    return Place(*where, record.turn, record.previous, record.earlier, record.lineage)


def paused_task(record: Record) -> str | None:
    """The agent's own task, if it waits there for an answer."""
    reply = record.reply
    if record.problem:  # a turn that the agent never took leaves its task as it was
        return record.upstream.get("taskId") if record.state in PAUSED else None
    return reply.get("task_id") if reply.get("state") in PAUSED else None


async def _next_turn(
    store: Reader, request: Request, owner: str, task_id: str, upstream: Json
) -> Place:
    last = await own_task(store, owner, task_id, request.agent_id)
    if last.owner != owner:
        raise Refused("invalid-params", "name the task's user in dd.on_behalf_of")
    seen = View(store, last)
    if request.context_id not in (None, seen.context_id):
        raise Refused("invalid-params", "the contextId is not that of the task")
    if last.state not in PAUSED or (seen.expires or "") <= stamp():
        state = {WAITING: "waiting for a steward"}.get(last.state, last.state)
        state = "expired" if state in PAUSED else state
        raise Refused("unsupported-operation", f"the task is {state} and takes no message")
    if context := _context_in(last):
        upstream["contextId"] = context
    if theirs := paused_task(last):
        upstream["taskId"] = theirs
    earlier: Earlier = {
        "history": [*seen.earlier.get("history", ()), *last.said],
        "artifacts": seen.output.artifacts if seen.output else seen.earlier.get("artifacts", []),
        "paused": {"state": last.state, "expires": seen.expires},
    }
    where = task_id, seen.context_id, upstream, last.turn + 1, last.id, earlier
    # What a caller sends next is their own call, though an agent delegated the task.
    return Place(*where, last.lineage if request.follows else (), (turn_key(last.id),))


async def _references(store: Reader, request: Request, owner: str) -> Json:
    """The agent's ids for those referenced tasks that are the caller's own, with this agent."""
    ours = request.message.get("referenceTaskIds", ())
    if len(ours) > MAX_REFERENCES:
        raise Refused("invalid-params", f"a message may refer to {MAX_REFERENCES} tasks at most")
    theirs = []
    for task_id in ours:
        record = await Record.newest(
            store, Query(task=task_id, owner=owner, agent=request.agent_id)
        )
        if record and (known := record.reply.get("task_id")):
            theirs.append(known)
    return {"referenceTaskIds": theirs} if theirs else {}


def _context_in(record: Record) -> str | None:
    held = record.held["reply"] if record.held else {}
    return (record.reply or held).get("context_id") or record.upstream.get("contextId")
