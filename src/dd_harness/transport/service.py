"""The operations of A2A 1.0, as JSON in and JSON out, for every binding and version to share."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from dd_harness.agents.events import TERMINAL
from dd_harness.clock import stamp
from dd_harness.conductor import Conductor
from dd_harness.errors import Refused
from dd_harness.problems import PROBLEMS
from dd_harness.protocol import shapes
from dd_harness.protocol.dialects import DIALECTS
from dd_harness.protocol.operations import OPERATIONS
from dd_harness.runs.placing import own_task
from dd_harness.runs.record import WAITING, Record
from dd_harness.runs.request import Request
from dd_harness.runs.run import Update, Watcher
from dd_harness.runs.view import View, context_of, owner_of
from dd_harness.store.protocol import Query
from dd_harness.transport import http
from dd_harness.transport.cards import Cards
from dd_harness.transport.messages import name_extensions, read_message
from dd_harness.transport.push.notifier import Inline, Notifier
from dd_harness.transport.subscribing import updates_of
from dd_harness.transport.tasks import Narrator, reply_of, task_of
from dd_harness.transport.visit import Visit
from dd_sdk.documents import Json

MAX_PAGE = 100
FIRST_EVENT_S = 0.5
"""How long `returnImmediately` waits to learn whether a plain agent makes a task at all."""

_LIST = {
    **dict.fromkeys(("contextId", "status", "pageToken", "statusTimestampAfter"), str),
    **{"pageSize": int, "historyLength": int, "includeArtifacts": bool},
}
_RELAYED = {kind.rpc: slug for slug, kind in PROBLEMS.items() if -32009 <= kind.rpc <= -32001}


@dataclass(frozen=True)
class _Sending:
    request: Request
    visit: Visit
    history_length: int | None
    at_once: bool
    push: Inline | None

    async def saved(self) -> None:
        if self.push:
            await self.push.saved()


class Service:
    """Operations raise `Refused`, or `Malformed` for their parameters."""

    def __init__(self, conductor: Conductor, cards: Cards, push: Notifier) -> None:
        self._conductor = conductor
        self._store = conductor.store
        self._push = push
        self._calls: dict[str, Callable[[Json, Visit], Awaitable[Json]]] = {
            "SendMessage": self.send,
            "GetTask": self.get,
            "ListTasks": self.list_tasks,
            "CancelTask": self.cancel,
            "CreateTaskPushNotificationConfig": push.create,
            "GetTaskPushNotificationConfig": push.get,
            "ListTaskPushNotificationConfigs": push.list_configs,
            "DeleteTaskPushNotificationConfig": push.delete,
            "GetExtendedAgentCard": cards.extended,
        }
        self._streams: dict[str, Callable[[Json, Visit], AsyncGenerator[Json, None]]] = {
            "SendStreamingMessage": self.stream,
            "SubscribeToTask": self.subscribe,
        }

    async def answer(
        self,
        operation: str,
        params: Json,
        visit: Visit,
        *,
        wrap: Callable[[Any], Any],
        on_error: Callable[[Refused], Any],
    ) -> Response:
        """Carry out an operation, and say its result in the visitor's dialect."""
        sends = OPERATIONS[operation].params == "send"
        if visit.grant and not sends:  # the principal's other tasks are not the agent's to see
            raise Refused("unsupported-operation", "a grant can only send a message")
        write, shape = DIALECTS[visit.dialect].translation.write, OPERATIONS[operation].result

        async def said() -> AsyncGenerator[Any, None]:
            async with aclosing(self._streams[operation](params, visit)) as events:
                async for event in events:
                    yield wrap(write(shape, event))

        if operation in self._streams:
            response = await http.event_stream(said(), on_error)
        else:
            result = await self._calls[operation](params, visit)
            response = http.json_response(wrap(write(shape, result)))
        if sends:
            await name_extensions(self._conductor.snapshot, visit, response)
        return response

    async def send(self, params: Json, visit: Visit) -> Json:
        sending = await self._sending(params, visit)
        if sending.at_once:
            async with aclosing(self._narrated(sending, FIRST_EVENT_S)) as events:
                first = await anext(events)
            await sending.saved()
            return first
        run = await self._invoke(
            sending.request, visit, sending.push.watch if sending.push else None
        )
        await sending.saved()
        _relay_typed_error(run, visit)
        return reply_of(run, visit.direct, sending.history_length)

    async def stream(self, params: Json, visit: Visit) -> AsyncGenerator[Json, None]:
        sending = await self._sending(params, visit)
        async with aclosing(self._narrated(sending, None)) as events:
            async for event in events:
                await sending.saved()
                yield event

    async def get(self, params: Json, visit: Visit) -> Json:
        given = shapes.fields(params, "params", {"id": str, "historyLength": int}, "id")
        history_length = _history_length(given)
        return await self._task(await self.own_task(given["id"], visit), visit, history_length)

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
        tasks, artifacts = [], given.get("includeArtifacts", False)
        for row in rows[:size]:
            record = await Record.load(self._store, row.id)
            if record and not record.erased:
                tasks.append(await self._task(record, visit, history_length, artifacts))
                if not artifacts:
                    tasks[-1].pop("artifacts", None)
        more = f"{rows[size - 1].updated}_{rows[size - 1].id}" if len(rows) > size else ""
        total = await self._store.count(query)
        return {"tasks": tasks, "nextPageToken": more, "pageSize": size, "totalSize": total}

    async def cancel(self, params: Json, visit: Visit) -> Json:
        task_id = shapes.fields(params, "params", {"id": str}, "id")["id"]
        record = await self._conductor.upkeep.cancel(self._owner(visit), task_id, visit.agent)
        return await self._task(record, visit, None)

    async def subscribe(self, params: Json, visit: Visit) -> AsyncGenerator[Json, None]:
        task_id = shapes.fields(params, "params", {"id": str}, "id")["id"]
        record = await self.own_task(task_id, visit)
        if record.state in TERMINAL:
            raise Refused("unsupported-operation", f"the task is {record.state}; use GetTask")
        narrator, first = Narrator(self._store, visit.direct, eager=True), True
        async with aclosing(updates_of(self._conductor, record)) as updates:
            async for update in updates:
                for event in narrator.tell(update):
                    yield event
                if isinstance(update, Record) and (
                    update.state in TERMINAL or not (first or update.state == WAITING)
                ):
                    return
                first = False

    async def own_task(self, task_id: str, visit: Visit) -> Record:
        return await own_task(self._store, self._owner(visit), task_id, visit.agent)

    async def _narrated(
        self, sending: _Sending, patience_s: float | None
    ) -> AsyncGenerator[Json, None]:
        updates = asyncio.Queue[Update | None]()
        visit, history_length = sending.visit, sending.history_length

        def watch(update: Update) -> None:
            if sending.push:
                sending.push.watch(update)
            updates.put_nowait(update)

        request = replace(sending.request, early=visit.direct)
        work = asyncio.create_task(self._invoke(request, visit, watch))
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

    async def _invoke(self, request: Request, visit: Visit, watch: Watcher | None) -> View:
        if visit.grant:
            return await visit.grant.delegate(request, watch)
        current = self._conductor.snapshot  # brought up to date when the caller was named
        return await self._conductor.invoke(request, visit.caller, watch=watch, snapshot=current)

    async def _sending(self, params: Json, visit: Visit) -> _Sending:
        request, configuration = await read_message(self._conductor.snapshot, params, visit)
        history_length, push = _history_length(configuration), None
        if webhook := configuration.get("taskPushNotificationConfig"):
            if visit.grant:
                raise Refused("push-not-supported", "a delegated call has no push notifications")
            push = await self._push.inline(webhook, request.task_id, visit)
        at_once = configuration.get("returnImmediately", False) and not visit.grant
        return _Sending(request, visit, history_length, at_once, push)

    def _query(self, given: Json, visit: Visit) -> Query:
        query = Query(owner=self._owner(visit), agent=visit.agent, latest=True)
        if context_id := given.get("contextId"):
            query = replace(query, context=context_of(self._store.keys, context_id))
        if given.get("status") not in (None, "", "TASK_STATE_UNSPECIFIED"):
            state = shapes.state(given["status"], "params.status")
            query = replace(query, states=[state, WAITING] if state == "auth-required" else [state])
        if after := given.get("statusTimestampAfter"):
            try:
                moment = datetime.fromisoformat(after)
                moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
                query = replace(query, updated_since=stamp(moment))
            except (ValueError, OverflowError):
                raise shapes.Malformed("params.statusTimestampAfter must be RFC 3339") from None
        return query

    async def _task(
        self, record: Record, visit: Visit, history_length: int | None, whole: bool = True
    ) -> Json:
        run, replicas = self._conductor.live.runs.get(record.id), self._conductor.replicas
        shown = run.shown.copy() if run else None
        if shown is None and replicas and whole:
            shown = await replicas.shown(record)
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
        if effect := run.document["problem"].get("effect"):
            metadata["effect"] = effect
        raise Refused(_RELAYED.get(error["code"], "invalid-params"), detail, metadata)
