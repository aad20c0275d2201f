"""The operations of A2A 1.0, as JSON in and JSON out, for every binding and version to share."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from dd_harness.base.clock import stamp
from dd_harness.base.errors import Refused
from dd_harness.base.problems import PROBLEMS
from dd_harness.base.room import READING, Page, aside, weigh
from dd_harness.conductor.harness import Harness
from dd_harness.conductor.run import Update, Watcher
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.conductor.tasks import own_task
from dd_harness.domain import a2a
from dd_harness.domain.a2a import DIALECTS, OPERATIONS
from dd_harness.domain.answer import text_of
from dd_harness.domain.card import Card
from dd_harness.domain.events import TERMINAL, AgentFailed
from dd_harness.domain.request import Request
from dd_harness.ledger.record import WAITING, Record
from dd_harness.ledger.store import Query
from dd_harness.ledger.view import View, context_of, owner_of
from dd_harness.transport import http
from dd_harness.transport.a2a.cards import Cards, declared_extensions
from dd_harness.transport.a2a.context import Visit
from dd_harness.transport.a2a.push import Inline, Notifier
from dd_harness.transport.a2a.tasks import Narrator, reply_of, task_of, updates_of
from dd_sdk.documents import Json

_SEND = {"message": dict, "configuration": dict, "metadata": dict}
_CONFIGURATION = {
    "acceptedOutputModes": list,
    "historyLength": int,
    "returnImmediately": bool,
    "taskPushNotificationConfig": dict,
    "pushNotificationConfig": dict,  # as .NET's SDK has it, and Go's before 2.2
}


async def read_message(snapshot: Snapshot, params: Json, visit: Visit) -> tuple[Request, Json]:
    """The request in a `SendMessageRequest`, and its configuration."""
    given = a2a.fields(params, "params", _SEND, "message")
    configuration = a2a.fields(given.get("configuration", {}), "configuration", _CONFIGURATION)
    modes = configuration.get("acceptedOutputModes", [])
    if not all(isinstance(mode, str) for mode in modes):
        raise a2a.Malformed("configuration.acceptedOutputModes must hold strings")
    message = a2a.message(given["message"], "message")
    if not message["parts"]:
        raise a2a.Malformed("message.parts is missing or empty")
    task_id, context_id = message.pop("taskId", None), message.pop("contextId", None)
    options: Json = {}
    if visit.agent is None:
        asked = _addressed(message)
        if isinstance(text := asked.get("input"), str):
            asked = asked | {"input": _as_input(text, await _card(snapshot, asked["agent_id"]))}
    else:
        card = await _card(snapshot, visit.agent)
        _check_required(card, extensions := visit.extensions)
        asked = {"agent_id": visit.agent, "input": _input(message, card)}
        metadata = a2a.without_reserved(given).get("metadata")
        options = {"acceptedOutputModes": modes, "metadata": metadata, "extensions": extensions}
    request = Request(
        asked["agent_id"],
        asked.get("input"),  # type: ignore[arg-type]  # the conductor refuses what is no object
        asked.get("idempotency_key", message.get("metadata", {}).get("dd.idempotency_key")),
        context_id or None,
        task_id or None,
        project=asked.get("project", message.get("metadata", {}).get("dd.project")),
        message=message,
        options={name: value for name, value in options.items() if value},
        traceparent=visit.headers.get("traceparent"),
        headers=visit.headers,
        unsent=visit.unsent,
    )
    return request, configuration


async def name_extensions(snapshot: Snapshot, visit: Visit, response: Response) -> None:
    """Name, in the reply, the extensions that the caller asked for and the agent declares."""
    if visit.agent and visit.extensions and (card := await _card(snapshot, visit.agent)):
        declared = {extension["uri"] for extension in declared_extensions(card.document)}
        if active := [uri for uri in visit.extensions if uri in declared]:
            header = "X-A2A-Extensions" if visit.dialect[1] == "0" else "A2A-Extensions"
            response.headers[header] = ", ".join(active)


def _addressed(message: Json) -> Json:
    """`agent_id` and `input`. The message is only their wrapping, and loses its parts."""
    data = _only_data(message)
    if data is None or not isinstance(data.get("agent_id"), str):
        raise a2a.Malformed('send one data part: {"agent_id": "…", "input": {…}}')
    if unknown := data.keys() - {"agent_id", "input", "idempotency_key", "project"}:
        known = "its keys are agent_id, input, idempotency_key and project"
        raise a2a.Malformed(f"the data part has the key {min(unknown)[:80]!r}; {known}")
    del message["parts"]
    return data


def _input(message: Json, card: Card | None) -> object:
    """For an agent as itself: a contract agent's document, or the text of the message."""
    if card and card.spec and (data := _only_data(message)) is not None:
        del message["parts"]
        return data if "schema_class" in data else data.get("input")
    only_text = all("text" in part for part in message["parts"])
    document = _as_input(text_of(message["parts"]), card if only_text else None)
    if document["schema_class"] != "Message":
        del message["parts"]
    return document


def _as_input(text: str, card: Card | None) -> Json:
    """Text that fits no input stays a `Message`, and the run says what the agent accepts."""
    return (card and card.input_for(text)) or {"schema_class": "Message", "message_text": text}


def _only_data(message: Json) -> Json | None:
    data = message["parts"][0].get("data") if len(message["parts"]) == 1 else None
    return data if isinstance(data, dict) else None


def _check_required(card: Card | None, asked: list[str]) -> None:
    for extension in declared_extensions(card.document) if card else ():
        if extension.get("required") and extension["uri"] not in asked:
            detail = f"the agent requires {extension['uri'][:200]}; name it in A2A-Extensions"
            raise Refused("extension-required", detail)


async def _card(snapshot: Snapshot, name: str) -> Card | None:
    """`None` where the conductor will refuse or fail the call, and record why."""
    if name not in snapshot.agents or name not in snapshot.profile.agents:
        return None
    try:
        return await snapshot.agents[name].card()
    except AgentFailed:
        return None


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

    def answered(self, run: View) -> None:
        """A repeated message may be answered by a run that has ended, of which nothing is heard."""
        if self.push:
            self.push.belongs_to(run.id, run.task_id)

    async def saved(self) -> None:
        if self.push:
            await self.push.saved()


class Service:
    """Operations raise `Refused`, or `Malformed` for their parameters."""

    def __init__(self, harness: Harness, cards: Cards, push: Notifier) -> None:
        self._harness = harness
        self._store = harness.store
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
                    yield http.frame(wrap(write(shape, event)))
                    del event

        if operation in self._streams:
            response = await http.event_stream(said(), on_error)
        else:
            result = await self._calls[operation](params, visit)
            size = weigh(result) if visit.dialect[1] == "0" else 0  # only 0.3 is translated
            response = http.json_response(wrap(await aside(size, write, shape, result)))
        if sends:
            await name_extensions(self._harness.snapshot, visit, response)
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
        sending.answered(run)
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
        given = a2a.fields(params, "params", {"id": str, "historyLength": int}, "id")
        history_length = _history_length(given)
        return await self._task(await self.own_task(given["id"], visit), visit, history_length)

    async def list_tasks(self, params: Json, visit: Visit) -> Json:
        given = a2a.fields(params, "params", _LIST)
        size, history_length = given.get("pageSize", 50), _history_length(given)
        if not 1 <= size <= MAX_PAGE:
            raise a2a.Malformed(f"params.pageSize must be from 1 to {MAX_PAGE}")
        query, after = self._query(given, visit), None
        if token := given.get("pageToken"):
            at, _, last = token.partition("_")
            found = await self._store.runs(Query(id=last, owner=query.owner), limit=1)
            if not found:
                raise a2a.Malformed("params.pageToken is not one that this server gave")
            after = found[0]._replace(updated=at)
        rows = await self._store.runs(query, limit=size + 1, after=after, order="updated")
        tasks, artifacts = list[Json](), given.get("includeArtifacts", False)
        taken, filling = 0, Page(size)
        for row in rows[:size]:
            await asyncio.sleep(0)  # a page of large runs must not hold up calls
            record = await Record.load(self._store, row.id)
            if record and not record.erased:
                task = await self._task(record, visit, history_length, artifacts)
                if not artifacts:
                    task.pop("artifacts", None)
                if not filling.has_room_for(task):
                    break
                tasks.append(task)
            taken += 1
        more = f"{rows[taken - 1].updated}_{rows[taken - 1].id}" if len(rows) > taken else ""
        total = await self._store.count(query)
        # Java's client refuses a page whose `pageSize` is not the number of its tasks.
        return {"tasks": tasks, "nextPageToken": more, "pageSize": len(tasks), "totalSize": total}

    async def cancel(self, params: Json, visit: Visit) -> Json:
        task_id = a2a.fields(params, "params", {"id": str}, "id")["id"]
        record = await self._harness.recovery.cancel(self._owner(visit), task_id, visit.agent)
        return await self._task(record, visit, None)

    async def subscribe(self, params: Json, visit: Visit) -> AsyncGenerator[Json, None]:
        task_id = a2a.fields(params, "params", {"id": str}, "id")["id"]
        record = await self.own_task(task_id, visit)
        if record.state in TERMINAL:
            raise Refused("unsupported-operation", f"the task is {record.state}; use GetTask")
        narrator, first = Narrator(self._store, visit.direct, eager=True), True
        updates, share = updates_of(self._harness, record), READING.get()
        del record  # a subscriber may wait for days, so no variable keeps a run meanwhile
        async with aclosing(updates):
            async for update in updates:
                for event in await narrator.tell_aside(update):
                    yield event
                    del event
                if isinstance(update, Record):
                    if update.state in TERMINAL or not (first or update.state == WAITING):
                        return
                    narrator.let_go()
                if share:
                    share.close()
                first = False
                del update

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

        request = replace(
            sending.request, early=visit.direct, background=sending.at_once and bool(patience_s)
        )
        # Its task is named as soon as the run begins, and hanging up before that withdraws it.
        if attended := request.message.get("metadata", {}).get("dd.attended") is True:
            request = replace(request, withdrawn=lambda: work.cancelled())
        work: asyncio.Task[View] = asyncio.create_task(self._invoke(request, visit, watch))
        work.add_done_callback(lambda _: updates.put_nowait(None))
        narrator, told = Narrator(self._store, visit.direct, history_length, eager=attended), False
        try:
            while True:
                try:
                    update = await _next(updates, patience_s)
                except TimeoutError:
                    events = narrator.opening()
                else:
                    if update is None or isinstance(update, Record):
                        break
                    events = narrator.tell(update)
                for event in events:
                    told = True
                    yield event
            sending.answered(run := await work)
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
            return await (await visit.grant.delegate(request, watch)).signed()
        current = self._harness.snapshot  # brought up to date when the caller was named
        invoke = self._harness.conductor.invoke
        return await (await invoke(request, visit.caller, watch=watch, snapshot=current)).signed()

    async def _sending(self, params: Json, visit: Visit) -> _Sending:
        request, configuration = await read_message(self._harness.snapshot, params, visit)
        history_length, push = _history_length(configuration), None
        nested = configuration.get("pushNotificationConfig")
        if webhook := configuration.get(
            "taskPushNotificationConfig", nested and {"config": nested}
        ):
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
            state = a2a.state(given["status"], "params.status")
            query = replace(query, states=[state, WAITING] if state == "auth-required" else [state])
        if after := given.get("statusTimestampAfter"):
            try:
                moment = datetime.fromisoformat(after)
                moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
                query = replace(query, updated_since=stamp(moment))
            except (ValueError, OverflowError):
                raise a2a.Malformed("params.statusTimestampAfter must be RFC 3339") from None
        return query

    async def _task(
        self, record: Record, visit: Visit, history_length: int | None, whole: bool = True
    ) -> Json:
        run, replicas = self._harness.live.runs.get(record.id), self._harness.replicas
        shown = run.shown.copy() if run else None
        if shown is None and replicas and whole:
            shown = await replicas.shown(record)
        return task_of(
            await View(self._store, record).signed(), visit.direct, history_length, shown
        )

    def _owner(self, visit: Visit) -> str:
        return owner_of(self._store.keys, visit.caller)


async def _next(updates: asyncio.Queue[Update | None], patience_s: float | None) -> Update | None:
    if patience_s is None:
        return await updates.get()
    async with asyncio.timeout(patience_s):
        return await updates.get()


def _history_length(given: Json) -> int | None:
    length: int | None = given.get("historyLength")
    if length is not None and length < 0:
        raise a2a.Malformed("historyLength may not be negative")
    return length


def _relay_typed_error(run: View, visit: Visit) -> None:
    """An agent presented as itself keeps the codes of its errors."""
    if visit.direct and run.document and (error := run.agent_error):
        detail = error["message"] or run.document["problem"]["detail"]
        metadata = {"dd.invocation_id": run.id, "dd.receipt": run.receipt}
        if effect := run.document["problem"].get("effect"):
            metadata["effect"] = effect
        raise Refused(_RELAYED.get(error["code"], "invalid-params"), detail, metadata)
