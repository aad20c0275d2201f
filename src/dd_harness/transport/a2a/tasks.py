"""A run's view as an A2A task, and a task's updates as A2A events, with none missed or repeated."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from itertools import chain

import orjson

from dd_harness.base.clock import stamp
from dd_harness.conductor.harness import Harness
from dd_harness.conductor.relay import Tail
from dd_harness.conductor.run import Began, Progress, Update
from dd_harness.domain.a2a import WIRE_STATES
from dd_harness.domain.answer import Output, untold
from dd_harness.domain.events import Chunk, Status
from dd_harness.ledger.record import WAITING, WORKING, Record
from dd_harness.ledger.store import Query, Reader
from dd_harness.ledger.view import View
from dd_sdk.contract import ENVELOPE_ARTIFACT, RESULT_ARTIFACT
from dd_sdk.documents import Json


def task_of(
    run: View, direct: bool, history_length: int | None = None, shown: Output | None = None
) -> Json:
    """`direct` presents the agent as itself. `shown` is what a working run has released."""
    output = (shown if run.state == WORKING else run.output) or Output(
        state=WORKING, artifacts=run.earlier.get("artifacts", [])
    )
    own = direct and run.is_plain
    state = {WAITING: "auth-required", WORKING: output.state}.get(run.state, run.state)
    if state == "rejected" and run.output and not own:  # the agent's refusal, not the profile's
        state = "failed"
    ours = _our_message(run, own)
    said = output.history if own and not ours else output.messages
    asked = None if run.request and run.request.get("follows") else run.message
    history = list(filter(None, [*run.earlier.get("history", ()), asked, *said]))
    if history_length is not None:
        history = history[-history_length:] if history_length else []
    task: Json = {
        "id": run.task_id,
        "contextId": run.context_id,
        "status": _status(run, state, ours or (output.message if own else None), run.updated),
        "artifacts": output.artifacts if own else _our_artifacts(run, direct),
        "history": [_in_task(run, message) for message in history],
        "metadata": {**(output.metadata if own else {}), **_our_metadata(run)},
    }
    return {name: value for name, value in task.items() if value}


def reply_of(run: View, direct: bool, history_length: int | None = None) -> Json:
    """A `SendMessageResponse`: the agent's bare message if it gave one, and otherwise the task."""
    output = run.output if direct and run.state == "completed" else None
    if output and output.bare and output.message and not run.earlier:
        metadata = {**output.message.get("metadata", {}), **_our_metadata(run)}
        return {"message": {**output.message, "contextId": run.context_id, "metadata": metadata}}
    return {"task": task_of(run, direct, history_length)}


class Narrator:
    """Turns one task's updates into the events of one stream: the task first, then changes."""

    def __init__(
        self, store: Reader, direct: bool, history_length: int | None = None, *, eager: bool = False
    ) -> None:
        self._store = store
        self._direct = direct
        self._history_length = history_length
        self._eager = eager
        self._run: View | None = None
        self._shown = Output()
        self._opened = False

    def opening(self) -> list[Json]:
        """The task as it stands, unless that was told already or no run has begun."""
        if self._opened or self._run is None:
            return []
        self._opened = True
        if self._run.output:
            self._shown = self._run.output.copy()
        return [{"task": self.task()}]

    def task(self) -> Json:
        """The whole task, as far as it has been told."""
        assert self._run is not None
        return task_of(self._run, self._direct, self._history_length, self._shown.copy())

    async def tell_aside(self, update: Update) -> list[Json]:
        """`tell`, where the update may be a large run whose receipt nobody has made yet."""
        if isinstance(update, Record):
            return list(self.ending(await View(self._store, update).signed()))
        return self.tell(update)

    def tell(self, update: Update) -> list[Json]:
        if isinstance(update, Record):
            return list(self.ending(View(self._store, update)))
        if isinstance(update, Began):
            self._run, self._shown = View(self._store, update.record), update.shown.copy()
            # A plain agent may yet answer with a bare message, which no task may precede.
            undecided = self._direct and self._run.is_plain and not self._run.earlier
            return [] if undecided and not self._eager else self.opening()
        if self._run is None:
            return []
        own = self._direct and self._run.is_plain
        if isinstance(update, Chunk) and not own:
            return []
        if isinstance(update, Status) and not own and not isinstance(update, Progress):
            update = Status(update.state)
        events = self.opening()
        if isinstance(update, Status) and _tells_nothing(update, self._shown):
            return events
        self._shown.apply(update)
        return [*events, self._event(self._run, update)]

    def let_go(self) -> None:
        """Of a run that has ended or waits. Whatever is told next brings a run of its own."""
        if self._run and self._run.state != WORKING:
            self._run = None

    def ending(self, run: View) -> Iterator[Json]:
        """One by one, since a stream that was held back has all of its events still to come."""
        if not self._opened:
            reply = reply_of(run, self._direct, self._history_length)
            if "message" in reply or self._run is None or self._eager:
                self._run = run
                yield from [reply] if "message" in reply else self.opening()
                return
        yield from self.opening()
        task = task_of(run, self._direct, 0)
        held = run.output.history if run.output and self._direct else []
        changes: Iterator[Status | Chunk] = chain(
            (Status(WORKING, m, anew=True) for m in untold(held, self._shown.messages)),
            (Chunk(a, last=True) for a in task.get("artifacts", ()) if not self._shown.holds(a)),
        )
        for change in changes:
            self._shown.apply(change)
            yield self._event(run, change)
        self._run = run
        last = {**_ids(run), "status": task["status"], "metadata": task["metadata"]}
        yield {"statusUpdate": last}

    def _event(self, run: View, change: Status | Chunk) -> Json:
        update = {**_ids(run), **({"metadata": change.metadata} if change.metadata else {})}
        if isinstance(change, Status):
            status = _status(run, change.state, change.message, stamp())
            return {"statusUpdate": {**update, "status": status}}
        flags = {"append": change.append, "lastChunk": change.last}
        return {"artifactUpdate": {**update, "artifact": change.artifact, **flags}}


def _tells_nothing(status: Status, shown: Output) -> bool:
    return status.state == shown.state and not (status.message or status.metadata or shown.message)


def _ids(run: View) -> Json:
    return {"taskId": run.task_id, "contextId": run.context_id}


def _in_task(run: View, message: Json) -> Json:
    return {**message, **_ids(run)}


def _status(run: View, state: str, message: Json | None, at: str) -> Json:
    status: Json = {"state": WIRE_STATES[state], "timestamp": at}
    if message:
        status["message"] = _in_task(run, message)
    return status


def _our_message(run: View, own: bool) -> Json | None:
    """What the harness has to say, unless the agent's own message says it."""
    text = run.closure
    if text is None and run.document and run.state != "completed":
        if own and run.output and run.output.state == run.state:
            return None
        payload = run.document.get("payload") or {}
        asked = payload.get("message_text") if run.is_plain else None
        text = run.document["outcome"].get("statement") or asked
    if not text:
        return None
    return {"messageId": f"{run.id}-{run.state}", "role": "ROLE_AGENT", "parts": [{"text": text}]}


def _our_artifacts(run: View, direct: bool) -> list[Json]:
    if run.document is None:
        return []
    documents = {ENVELOPE_ARTIFACT: run.document}
    if direct and run.document["outcome"]["final"] and "problem" not in run.document:
        result = {k: v for k, v in run.document.items() if k in ("outcome", "payload", "evidence")}
        spans = [span for span in run.spans if span["name"] in ("retrieval", "chat")]
        # A harness in front of this one knows the input by the name that it gave.
        theirs = (run.message or {}).get("metadata", {}).get("dd.input_ref")
        if isinstance(theirs, str):  # as bytes, since a walk through a table would hold up calls
            names = f"input:{run.id}".encode(), orjson.dumps(theirs)[1:-1]
            result = orjson.loads(orjson.dumps(result).replace(*names))
        documents[RESULT_ARTIFACT] = {"result": result, "spans": spans}
    return [
        {
            "artifactId": name,
            "name": name,
            "parts": [{"data": data, "mediaType": "application/json"}],
        }
        for name, data in documents.items()
    ]


def _our_metadata(run: View) -> Json:
    metadata: Json = {"dd.invocation_id": run.id}
    if run.receipt:
        metadata["dd.receipt"] = run.receipt
    if run.document and "problem" in run.document:
        metadata["dd.problem"] = run.document["problem"]
    if run.document and (counts := run.document["checks"].get("claims_check", {}).get("counts")):
        metadata["dd.claims"] = counts
    if run.state == WAITING:
        review = (run.document or {}).get("awaits", [run.id])[0]
        metadata["dd.review"] = {"invocation_id": review, "expires_at": run.expires}
    elif awaits := (run.document or {}).get("awaits"):  # tool calls, which outlast the run
        metadata |= {"dd.review": {"invocation_id": awaits[0]}, "dd.awaits": awaits}
    return metadata


def updates_of(harness: Harness, record: Record) -> AsyncGenerator[Update, None]:
    """`record` is the task's newest run."""
    return _anywhere(harness, record) if harness.replicas else _here(harness, record)


async def _here(harness: Harness, record: Record) -> AsyncGenerator[Update, None]:
    live, task_id, updates = harness.live, record.facts["task"], asyncio.Queue[Update]()
    with live.watching(task_id, updates.put_nowait):
        # Again, now that no update can be missed.
        record = await Record.newest(harness.store, Query(task=task_id)) or record
        if (run := live.runs.get(record.id)) and len(run.entries) > record.version:
            record = Record(run.entries)
        _drop_told(updates, record)
        yield run.began() if run and record.state == WORKING else record
        del record, run
        while True:
            yield await updates.get()


async def _anywhere(harness: Harness, record: Record) -> AsyncGenerator[Update, None]:
    assert harness.replicas
    updates = asyncio.Queue[Update | None]()
    with harness.live.watching(record.facts["task"], lambda _: None):  # it counts as one
        tail = Tail(harness.replicas, harness.store, harness.live, updates.put_nowait)
        following = asyncio.create_task(tail.task(record))
        following.add_done_callback(lambda _: updates.put_nowait(None))
        del record
        try:
            while update := await updates.get():
                yield update
                del update
            await following
        finally:
            following.cancel()


def _drop_told(updates: asyncio.Queue[Update], told: Record) -> None:
    """Of the updates that came while the task was read, keep those that the reading lacks."""
    later = False
    for update in [updates.get_nowait() for _ in range(updates.qsize())]:
        record = update.record if isinstance(update, Began) else update
        if isinstance(record, Record):
            position = record.opening["turn"], record.version
            later = later or position > (told.opening["turn"], told.version)
        if later:
            updates.put_nowait(update)
