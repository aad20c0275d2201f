"""The operations of A2A 1.0, as JSON in and JSON out, for every binding and version to share."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import datetime

from dd_harness.agents.events import TERMINAL, AgentFailed
from dd_harness.clock import stamp
from dd_harness.conductor import Conductor
from dd_harness.errors import Refused
from dd_harness.grounding.text import text_of
from dd_harness.identity.principal import Principal
from dd_harness.problems import PROBLEMS
from dd_harness.protocol import shapes
from dd_harness.runs.placing import own_task
from dd_harness.runs.record import WAITING, WORKING, Record
from dd_harness.runs.request import Request
from dd_harness.runs.run import Update
from dd_harness.runs.view import View, context_of, owner_of
from dd_harness.store.protocol import Query
from dd_harness.transport.tasks import Narrator, reply_of, task_of
from dd_sdk.documents import Json

MAX_PAGE = 100
FIRST_EVENT_S = 0.5
"""How long `returnImmediately` waits to learn whether a plain agent makes a task at all."""

_SEND = {"message": dict, "configuration": dict, "metadata": dict}
_CONFIGURATION = {
    "acceptedOutputModes": list,
    "historyLength": int,
    "returnImmediately": bool,
    "taskPushNotificationConfig": dict,
}
_LIST = {
    **dict.fromkeys(("contextId", "status", "pageToken", "statusTimestampAfter"), str),
    **{"pageSize": int, "historyLength": int, "includeArtifacts": bool},
}
_RELAYED = {kind.rpc: slug for slug, kind in PROBLEMS.items() if -32009 <= kind.rpc <= -32001}


@dataclass(frozen=True)
class Visit:
    """Who calls, and at which door."""

    caller: Principal
    agent: str | None
    """The agent that `/agents/{name}/` presents as itself; `None` at `/a2a`."""
    headers: Mapping[str, str]

    @property
    def direct(self) -> bool:
        return self.agent is not None


class Service:
    """Operations raise `Refused`, or `Malformed` for their parameters."""

    def __init__(self, conductor: Conductor) -> None:
        self._conductor = conductor
        self._store = conductor.store
        self.calls: dict[str, Callable[[Json, Visit], Awaitable[Json]]] = {
            "SendMessage": self.send,
            "GetTask": self.get,
            "ListTasks": self.list_tasks,
            "CancelTask": self.cancel,
        }
        self.streams: dict[str, Callable[[Json, Visit], AsyncGenerator[Json, None]]] = {
            "SendStreamingMessage": self.stream,
            "SubscribeToTask": self.subscribe,
        }

    async def send(self, params: Json, visit: Visit) -> Json:
        request, configuration = await self._request(params, visit)
        history_length = _history_length(configuration)
        if configuration.get("returnImmediately"):
            events = self._narrated(request, visit, history_length, FIRST_EVENT_S)
            async with aclosing(events):
                return await anext(events)
        run = await self._conductor.invoke(request, visit.caller)
        _relay_typed_error(run, visit)
        return reply_of(run, visit.direct, history_length)

    async def stream(self, params: Json, visit: Visit) -> AsyncGenerator[Json, None]:
        request, configuration = await self._request(params, visit)
        events = self._narrated(request, visit, _history_length(configuration), None)
        async with aclosing(events):
            async for event in events:
                yield event

    async def get(self, params: Json, visit: Visit) -> Json:
        given = shapes.fields(params, "params", {"id": str, "historyLength": int}, "id")
        history_length = _history_length(given)
        return self._task(await self.own_task(given["id"], visit), visit, history_length)

    async def list_tasks(self, params: Json, visit: Visit) -> Json:
        given = shapes.fields(params, "params", _LIST)
        size, history_length = given.get("pageSize", 50), _history_length(given)
        if not 1 <= size <= MAX_PAGE:
            raise shapes.Malformed(f"params.pageSize must be from 1 to {MAX_PAGE}")
        query, after = self._query(given, visit), None
        if token := given.get("pageToken"):
            at, _, last = token.partition("_")
            found = await self._store.runs(Query(id=last, owner=query.owner), limit=1)
            if not found:
                raise shapes.Malformed("params.pageToken is not one that this server gave")
            after = found[0]._replace(updated=at)
        rows = await self._store.runs(query, limit=size + 1, after=after, order="updated")
        tasks = []
        for row in rows[:size]:
            record = await Record.load(self._store, row.id)
            if record and not record.erased:
                tasks.append(self._task(record, visit, history_length))
                if not given.get("includeArtifacts"):
                    tasks[-1].pop("artifacts", None)
        more = f"{rows[size - 1].updated}_{rows[size - 1].id}" if len(rows) > size else ""
        total = await self._store.count(query)
        return {"tasks": tasks, "nextPageToken": more, "pageSize": size, "totalSize": total}

    async def cancel(self, params: Json, visit: Visit) -> Json:
        task_id = shapes.fields(params, "params", {"id": str}, "id")["id"]
        record = await self._conductor.upkeep.cancel(self._owner(visit), task_id, visit.agent)
        return self._task(record, visit, None)

    async def subscribe(self, params: Json, visit: Visit) -> AsyncGenerator[Json, None]:
        task_id = shapes.fields(params, "params", {"id": str}, "id")["id"]
        record = await self.own_task(task_id, visit)
        if record.state in TERMINAL:
            raise Refused("unsupported-operation", f"the task is {record.state}; use GetTask")
        live, updates = self._conductor.live, asyncio.Queue[Update]()
        with live.watching(task_id, updates.put_nowait):
            record = await self.own_task(task_id, visit)  # again, now that no update can be missed
            run = live.runs.get(record.id) if record.state == WORKING else None
            narrator = Narrator(self._store, visit.direct, eager=True)
            for event in narrator.tell(run.began() if run else record):
                yield event
            while record.state not in TERMINAL:
                update = await updates.get()
                for event in narrator.tell(update):
                    yield event
                if isinstance(update, Record) and update.state != WAITING:
                    return

    async def own_task(self, task_id: str, visit: Visit) -> Record:
        return await own_task(self._store, self._owner(visit), task_id, visit.agent)

    async def _narrated(
        self, request: Request, visit: Visit, history_length: int | None, patience_s: float | None
    ) -> AsyncGenerator[Json, None]:
        updates = asyncio.Queue[Update | None]()
        request = replace(request, early=visit.direct)
        invoked = self._conductor.invoke(request, visit.caller, watch=updates.put_nowait)
        work = asyncio.create_task(invoked)
        work.add_done_callback(lambda _: updates.put_nowait(None))
        narrator, told = Narrator(self._store, visit.direct, history_length), False
        try:
            while True:
                try:
                    async with asyncio.timeout(patience_s):
                        update = await updates.get()
                except TimeoutError:
                    events = narrator.opening()
                else:
                    if update is None or isinstance(update, Record):
                        break
                    events = narrator.tell(update)
                for event in events:
                    told = True
                    yield event
            run = await work
            if not told:
                _relay_typed_error(run, visit)
                if patience_s:
                    yield reply_of(run, visit.direct, history_length)
                    return
            for event in narrator.ending(run):
                yield event
        finally:
            work.cancel()  # only the waiting stops; the run goes on

    async def _request(self, params: Json, visit: Visit) -> tuple[Request, Json]:
        given = shapes.fields(params, "params", _SEND, "message")
        configuration = shapes.fields(
            given.get("configuration", {}), "configuration", _CONFIGURATION
        )
        message = shapes.message(given["message"], "message")
        if not message["parts"]:
            raise shapes.Malformed("message.parts is missing or empty")
        task_id, context_id = message.pop("taskId", None), message.pop("contextId", None)
        asked = await self._asked(message, visit)
        extensions = visit.headers.get("a2a-extensions") or visit.headers.get(
            "x-a2a-extensions", ""
        )
        options = {
            "acceptedOutputModes": configuration.get("acceptedOutputModes"),
            "metadata": shapes.without_reserved(given).get("metadata"),
            "extensions": extensions.replace(",", " ").split(),
        }
        metadata = message.get("metadata", {})
        return Request(
            asked["agent_id"],
            asked["input"],
            asked.get("idempotency_key", metadata.get("dd.idempotency_key")),
            context_id or None,
            task_id or None,
            message=message,
            options={name: value for name, value in options.items() if value and visit.direct},
            traceparent=visit.headers.get("traceparent"),
            headers=visit.headers,
        ), configuration

    async def _asked(self, message: Json, visit: Visit) -> Json:
        """`agent_id` and `input`. A message that is only their wrapping loses its parts."""
        parts = message["parts"]
        data = parts[0].get("data") if len(parts) == 1 else None
        if visit.agent is not None:
            if isinstance(data, dict) and await self._has_contract(visit.agent):
                del message["parts"]
                document = data if "schema_class" in data else data.get("input")
                return {"agent_id": visit.agent, "input": document}
            said = {"schema_class": "Message", "message_text": text_of(parts)}
            return {"agent_id": visit.agent, "input": said}
        if not isinstance(data, dict) or not isinstance(data.get("agent_id"), str):
            raise shapes.Malformed('send one data part: {"agent_id": "…", "input": {…}}')
        if unknown := data.keys() - {"agent_id", "input", "idempotency_key"}:
            known = "its keys are agent_id, input and idempotency_key"
            raise shapes.Malformed(f"the data part has the key {min(unknown)[:80]!r}; {known}")
        del message["parts"]
        return {"input": None, **data}

    async def _has_contract(self, name: str) -> bool:
        snapshot = self._conductor.snapshot
        if name not in snapshot.agents or name not in snapshot.profile.agents:
            return False
        try:
            return (await snapshot.agents[name].card()).spec is not None
        except AgentFailed:
            return False

    def _query(self, given: Json, visit: Visit) -> Query:
        query = Query(owner=self._owner(visit), agent=visit.agent, latest=True)
        if context_id := given.get("contextId"):
            query = replace(query, context=context_of(self._store.keys, context_id))
        if given.get("status") not in (None, "", "TASK_STATE_UNSPECIFIED"):
            state = shapes.state(given["status"], "params.status")
            query = replace(query, states=[state, WAITING] if state == "auth-required" else [state])
        if after := given.get("statusTimestampAfter"):
            try:
                query = replace(query, updated_since=stamp(datetime.fromisoformat(after)))
            except (ValueError, OverflowError):
                raise shapes.Malformed("params.statusTimestampAfter must be RFC 3339") from None
        return query

    def _task(self, record: Record, visit: Visit, history_length: int | None) -> Json:
        run = self._conductor.live.runs.get(record.id)
        shown = run.shown.copy() if run else None
        return task_of(View(self._store, record), visit.direct, history_length, shown)

    def _owner(self, visit: Visit) -> str:
        return owner_of(self._store.keys, visit.caller)


def _history_length(given: Json) -> int | None:
    length: int | None = given.get("historyLength")
    if length is not None and length < 0:
        raise shapes.Malformed("historyLength may not be negative")
    return length


def _relay_typed_error(run: View, visit: Visit) -> None:
    """An agent presented as itself keeps the codes of its errors."""
    if visit.direct and run.document and (error := run.agent_error):
        detail = error["message"] or run.document["problem"]["detail"]
        metadata = {"dd.invocation_id": run.id, "dd.receipt": run.receipt}
        raise Refused(_RELAYED.get(error["code"], "invalid-params"), detail, metadata)
