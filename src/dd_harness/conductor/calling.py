"""Calls an agent: records the intent, assembles its events, and streams those that may pass."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from dd_harness.base.errors import Refused
from dd_harness.base.jobs import Background
from dd_harness.base.room import BURST, aside
from dd_harness.base.scrub import scrub
from dd_harness.base.trace import HANDLE
from dd_harness.conductor.grants import Grant, Grants
from dd_harness.conductor.local_grant import LocalGrant
from dd_harness.conductor.recorder import Recorder
from dd_harness.conductor.run import Live, Run
from dd_harness.conductor.tasks import paused_task
from dd_harness.conductor.turns import takes_turns
from dd_harness.domain.a2a import without_reserved
from dd_harness.domain.answer import Output, Reply, text_of, untold, weight_of
from dd_harness.domain.events import (
    PAUSED,
    SETTLED,
    TERMINAL,
    Agent,
    AgentFailed,
    Call,
    Chunk,
    Event,
    Result,
    Status,
)
from dd_harness.domain.failure import Failure
from dd_harness.ledger.kinds import INTENT, RELEASE
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Conflict, Query
from dd_harness.ledger.view import unnamed
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.redaction import Pieces, scrubbed
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

PIECE_BYTES = 384
"""The room that one of a stream's artifacts or messages takes."""
_NO_ROOM = "; its reply had to wait behind other large replies (max_bytes_in_flight)"

log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, run: Run, call: Call, recorder: Recorder, live: Live, early: bool) -> None:
        self._pieces = Pieces(call.secrets)
        self._bare: list[Status] = []
        """Messages outside a task, which are one answer if nothing else follows them."""
        self._run = run
        self._call = call
        self._recorder = recorder
        self._live = live
        self._early = early
        """What the agent says reaches the caller as it comes."""
        self.heard = self._announced = False
        self._apart = 0
        self.heard_at = asyncio.get_running_loop().time()
        """When the agent last showed progress, on the event loop's clock."""
        self._polled: tuple[Result, str | None] | None = None
        earlier = run.place.earlier
        self._told = [m for m in earlier.get("history", ()) if m["role"] == "ROLE_AGENT"]
        self.output = run.shown.copy()
        self.output.task_id = call.message.get("taskId")
        self._as_sent = self.output.copy()
        """With its secrets and what still waits, to tell what is new in a polled task."""
        self.identified = asyncio.Event()
        """The agent's task id is known, or never will be."""
        if self.output.task_id:
            self.identified.set()

    async def listen(self) -> Failure | None:
        try:
            async with aclosing(self._run.agent.call(self._call)) as events:
                async for event in events:
                    await self._take(event)
            if self._bare:
                alone = not (self._as_sent.artifacts or self._as_sent.messages)
                await self._assemble(Result(self._messages("completed"), bare=alone))
        except AgentFailed as failed:
            return scrubbed(failed.failure, self._call.secrets)
        except (Refused, Conflict):
            return Failure("run-interrupted", "the ledger could not be written", acted=True)
        except Exception:
            log.exception("calling the agent %r failed", self._run.agent.name)
            return Failure("agent-error", "the call failed; the log has the cause", acted=True)
        finally:
            self.identified.set()
            for change in self._pieces.take(self._messages("working")) if self._bare else ():
                self.output.apply(change)
            for change in self._pieces.rest(broken=True):
                self.output.apply(change)
        if self.output.state not in SETTLED:
            return Failure("agent-error", "the agent's reply ended before its task", acted=True)
        return None

    async def _take(self, event: Event) -> None:
        self.heard = True
        if _is_kept_apart(event):
            self._apart += 1
            if self._apart % BURST == 0:
                await self._run.slot.share.take(BURST * PIECE_BYTES, "values")
        polled = (event, event.status.timestamp) if isinstance(event, Result) else None
        if polled is None or polled != self._polled:
            self._polled, self.heard_at = polled, asyncio.get_running_loop().time()
        if isinstance(event, Result) and event.bare and not (event.artifacts or event.history):
            self._bare.append(event.status)
            return
        if self._bare:
            await self._assemble(self._messages("working"))
        await self._assemble(event)

    def _messages(self, state: str) -> Status:
        """The bare messages heard so far, as one status."""
        said, self._bare = self._bare, []
        messages = [status.message for status in said if status.message]
        message = _merged(messages) if messages else None
        context_id = next((status.context_id for status in said if status.context_id), None)
        return replace(said[0], state=state, message=message, context_id=context_id)

    async def _assemble(self, event: Event) -> None:
        if isinstance(event, Result):
            self.output.bare = event.bare
        status = event.status if isinstance(event, Result) else event
        settled = isinstance(status, Status) and status.state in SETTLED
        if isinstance(status, Status):
            task_id, context_id = scrub((status.task_id, status.context_id), self._call.secrets)
            if task_id:  # a cancellation cannot wait
                self.output.task_id = task_id
                self.identified.set()
            if context_id:  # nor can the context's next message
                self._run.upstream_context = context_id
        if isinstance(event, Status) and event.state == self._as_sent.state == "working":
            event = replace(event, anew=True)
        elif isinstance(event, Result) and self._told and not event.bare:
            event = self._of_this_turn(event)
        ready: list[Status | Chunk] = []
        for count, change in enumerate(self._as_sent.changes(event), 1):
            if count % BURST == 0:  # a whole task may bring thousands
                await asyncio.sleep(0)
            if isinstance(change, Status) and change.timestamp:
                change = replace(change, timestamp=None)
            self._as_sent.apply(change)
            ready += self._pieces.take(change)
        for change in ready + self._pieces.rest() if settled else ready:
            self.output.apply(change)
            if not settled and not self._run.stopped.done():
                await self._pass_on(change)

    def _of_this_turn(self, task: Result) -> Result:
        """Without the messages of the task's earlier turns."""
        status, said = task.status, task.status.message
        if said and not untold([said], self._told):
            same = any(told["parts"] == said["parts"] for told in self._told)
            status = (
                replace(status, message=None) if same or status.state not in SETTLED else status
            )
        return replace(task, status=status, history=tuple(untold(task.history, self._told)))

    async def _pass_on(self, change: Status | Chunk) -> None:
        run = self._run
        if not self._early:
            state = change.state if isinstance(change, Status) else "working"
            if self._announced and state == run.shown.state:
                return
            change = Status(state)
        elif isinstance(change, Status) and self._announced and _repeats(change, run.shown):
            return
        elif not run.shown_content and _has_content(change):
            await self._recorder.write(run, RELEASE.draft({}, {}))
            if run.stopped.done():
                return
            run.shown_content = True
        self._announced = True
        run.shown.apply(change)
        self._live.publish(run.place.task_id, change, run)


def _has_content(change: Status | Chunk) -> bool:
    return isinstance(change, Chunk) or bool(change.message or change.metadata)


def _repeats(status: Status, shown: Output) -> bool:
    """A polled agent shows the same status again and again."""
    same = (status.state, status.message) == (shown.state, shown.message)
    same = same and not (status.anew and status.message)
    return same and (status.metadata or {}).items() <= shown.metadata.items()


def _merged(messages: list[Json]) -> Json:
    """One message for several, under the first one's id. Their text runs on."""
    if len(messages) == 1:
        return messages[0]
    parts: list[Json] = []
    every = (part for message in messages for part in message["parts"])
    for beside, group in groupby(every, lambda part: "text" in part and part | {"text": ""}):
        alike = list(group)
        parts += [beside | {"text": text_of(alike, "")}] if beside else alike
    merged = {**messages[0], "parts": parts}
    if metadata := {k: v for message in messages for k, v in message.get("metadata", {}).items()}:
        merged["metadata"] = metadata
    for name in ("extensions", "referenceTaskIds"):
        if names := [item for message in messages for item in message.get(name, ())]:
            merged[name] = list(dict.fromkeys(names))
    return merged


CANCEL_TIMEOUT_S = 5.0
LATE_ANSWER_S = 30.0
"""How long the harness listens for an answer that it will no longer release."""
MAX_LATE_LISTENERS = 256
MAX_STOPPING_S = 300.0
"""How long it listens to an agent that takes one run at a time, to learn that it has stopped."""


class Caller:
    def __init__(self, recorder: Recorder, live: Live, grants: Grants) -> None:
        self._grants = grants
        self._recorder = recorder
        self._live = live
        self._keys = recorder.keys
        self._abandoned = Background()

    async def reply_of(
        self, run: Run, grant: Grant | None, output: Output, failure: Failure | None
    ) -> Reply:
        """Once the grant has ended, so that its spans and the run's children are complete."""
        if run.children and not run.durable:
            if run.case.spec:
                children = list(run.children.values())
                size = weight_of(output, children)
                output = await aside(size, _citing_as_stored, output, children)
            # Whatever the agent says of its failure, it has had others act.
            failure = failure and replace(failure, acted=True)
        paused = run.pause is not None and not failure
        if grant is None:
            return Reply(output, failure)
        return Reply(
            output,
            failure,
            grant.spans,
            run.children,
            tool_results=grant.tool_results,
            tool_calls=dict(run.tool_calls),
            paused=paused,
        )

    def drop_question(self, run: Run, reply: Reply) -> None:
        """Nobody will answer a question that was withheld, so the agent need not wait."""
        if reply.output.state in PAUSED and reply.output.task_id:
            self._abandoned.spawn(cancel_upstream(run.agent, reply.output.task_id))

    async def close(self) -> None:
        await self._abandoned.close(grace_s=1.0)

    async def call(
        self, run: Run, grant: Grant | None, early: bool
    ) -> tuple[Output, Failure | None]:
        """What the agent said until it settled, failed, ran out of time or was stopped."""
        exchange = Exchange(run, self._outgoing(run, grant), self._recorder, self._live, early)
        listening = asyncio.create_task(exchange.listen())
        detail = f"no answer within the deadline ({run.timeout_s:g} s, set by timeout_s)"
        if run.parent and run.deadline == run.parent.deadline:
            detail = f"no answer within the deadline of {run.parent.case.agent_id!r}, which asked"
        try:
            if await _fell_silent(run, exchange, grant, listening):
                detail = f"no progress for {run.agent.options.patience_s:g} s (set by silence_s)"
        finally:
            finished = listening.done() and not run.stopped.done()
            if not finished:
                detail += _NO_ROOM if run.slot.share.waits else ""
                run.stop(Failure("agent-timeout", detail, acted=True))
            # A paused task that gave no sign of life is still paused, and may be answered again.
            if not finished or (exchange.heard and exchange.output.state not in SETTLED):
                self._abandoned.spawn(self._abandon(run, exchange, listening))
            elif takes_turns(run.agent):
                self._end_turn(run, exchange, listening.result())
        failure = listening.result() if finished else run.stopped.result()
        if failure and run.shown_content:
            return run.shown, failure
        return exchange.output if finished else exchange.output.copy(), failure

    def _end_turn(self, run: Run, exchange: Exchange, lost: Failure | None) -> None:
        state, task_id = exchange.output.state, exchange.output.task_id
        if not exchange.heard and run.place.earlier:  # its task is as it was
            state = run.place.earlier["paused"]["state"]
        if state == "auth-required" and task_id:
            self._grants.turns.keep(run.agent.name, run.id)
            self._abandoned.spawn(self._keep_turn(run.agent, run.id, task_id))
        else:
            self._grants.turns.release(run.agent.name, idle=not (lost and lost.acted))

    async def keep_turn_for_paused(self, agent: Agent) -> bool:
        """At start-up, if one of its tasks is in `auth-required`. Says whether one is."""
        query = Query(agent=agent.name, states=["auth-required"], latest=True)
        record = await Record.newest(self._recorder.store, query)
        if record is None or record.erased or not (task_id := paused_task(record)):
            return False
        await self._grants.turns.seize(agent.name)
        self._grants.turns.keep(agent.name, record.id)
        self._abandoned.spawn(self._keep_turn(agent, record.id, task_id))
        return True

    async def _keep_turn(self, agent: Agent, run_id: str, task_id: str) -> None:
        """The agent may go on at any moment, and its calls would be taken for another run's."""
        turns, options, idle = self._grants.turns, agent.options, False
        try:
            async with asyncio.timeout(min(options.patience_s, options.timeout_s)):
                async for status in statuses(lambda: agent, task_id):
                    state = status.state if status else None
                    if state in SETTLED - {"auth-required"} or not turns.is_kept(
                        agent.name, run_id
                    ):
                        idle = state != "canceled"
                        break
        except TimeoutError:
            if turns.is_kept(agent.name, run_id):
                await cancel_upstream(agent, task_id)
        finally:
            if turns.is_kept(agent.name, run_id):
                turns.release(agent.name, idle=idle)

    def _outgoing(self, run: Run, grant: Grant | None) -> Call:
        case, request = run.case, run.request
        given = without_reserved(request.message)
        message: Json = {"messageId": given.get("messageId", run.id), "role": "ROLE_USER"}
        metadata: Json = {}
        if run.case.spec:
            data = {"invocation_id": run.id, "agent_id": case.agent_id, "input": case.input}
            message["parts"] = [{"data": data}]
            metadata = {"dd.input_ref": case.input_ref, "dd.input_hash": case.input_hash}
            metadata["traceparent"] = run.trace.traceparent
        elif case.kind == "tool":
            message["parts"] = [{"data": case.input}]
        elif "parts" in given:
            message = {name: value for name, value in given.items() if name != "referenceTaskIds"}
        else:
            message["parts"] = [{"text": case.input["message_text"]}]
        if grant and self._grants.url and (case.spec or run.agent.options.grant):
            metadata |= {"dd.grant_url": self._grants.url, "dd.grant_token": grant.token}
        if "project" in request.options:
            metadata["dd.project"] = request.options["project"]
        if run.agent.options.pseudonym:
            who = case.agent_id, *case.principal.key
            metadata["dd.caller"] = self._keys.pseudonym("caller", *who)
        if metadata:
            message["metadata"] = message.get("metadata", {}) | metadata
        return Call(
            message | run.place.upstream,
            run.deadline,
            run.trace.traceparent,
            request.options,
            request.headers,
            repeatable=run.agent.options.idempotent and not case.standing.approved,
            stopped=run.stopped,
            background=request.background,
            follows=request.follows,
            delegated=lambda: bool(run.children or run.live_children),
            caller=(case.principal.via or case.principal).key,
            grant=LocalGrant(grant) if grant else None,
            tracestate=f"{HANDLE}{grant.handle}" if grant and grant.handle else None,
            secrets=set(grant.secrets) if grant else set(),
            share=run.slot.share,
        )

    async def _abandon(
        self, run: Run, exchange: Exchange, listening: asyncio.Task[Failure | None]
    ) -> None:
        """Tell the agent to stop, and record an answer that comes all the same."""
        was_listening = run.stopped.done()
        patience = LATE_ANSWER_S if len(self._abandoned) <= MAX_LATE_LISTENERS else 0
        if takes_turns(run.agent):  # its next run must wait until it has stopped
            patience = max(LATE_ANSWER_S, min(run.agent.options.patience_s, MAX_STOPPING_S))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await exchange.identified.wait()
            task_id, going_on = exchange.output.task_id, exchange.output.state not in TERMINAL
            if task_id and going_on and not await self._sent_again(run):
                await cancel_upstream(run.agent, task_id)
            await asyncio.wait([listening], timeout=patience)
        finally:
            listening.cancel()
            if takes_turns(run.agent):  # an agent may say `canceled` and go on working
                idle = exchange.output.state in SETTLED - {"canceled"}
                self._grants.turns.release(run.agent.name, idle=idle)
        if was_listening and exchange.output.state in SETTLED - {"canceled"}:
            await run.ended.wait()
            await self._recorder.late(run, exchange.output)

    async def _sent_again(self, run: Run) -> bool:
        """Another replica has taken the run over, and the agent may see both calls as one task."""
        if run.agent.options.idempotent:
            with suppress(Refused):
                later = (await self._recorder.store.entries(run.id))[len(run.entries) :]
                return bool(INTENT.among(later))
        return False


def _is_kept_apart(event: Event) -> bool:
    """An artifact or a message takes far more memory than the few bytes that it may come in."""
    if isinstance(event, Chunk):
        return not event.append
    return (event.status if isinstance(event, Result) else event).message is not None


def _citing_as_stored(output: Output, children: Iterable[Json]) -> Output:
    """The agent cites envelopes that name nobody. The record cites those that are in the ledger."""
    given = {content_hash(unnamed(envelope)): envelope for envelope in children}

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return [restored(item) for item in value]
        if not isinstance(value, dict):
            return value
        digest = value.get("content_hash")
        if not (isinstance(digest, str) and digest in given):
            return {key: restored(item) for key, item in value.items()}
        stored = {"content_hash": content_hash(given[digest])}
        if value.get("content") == unnamed(given[digest]):
            return value | stored | {"content": given[digest]}
        return value | stored

    return Output(**restored(output.stored()))


async def _fell_silent(
    run: Run, exchange: Exchange, grant: Grant | None, listening: asyncio.Future[Any]
) -> bool:
    """Wait until the call ends, is stopped, reaches its deadline or shows no progress."""
    clock, either = asyncio.get_running_loop().time, [listening, run.stopped]
    while not (listening.done() or run.stopped.done()) and clock() < run.deadline:
        heard_at = max(exchange.heard_at, grant.active_at if grant else 0)
        if run.slot.share.waiting:  # it is the harness that does not listen
            heard_at = exchange.heard_at = clock()
        silent_at = heard_at + run.agent.options.patience_s
        if silent_at <= clock():
            return True
        left = min(run.deadline, silent_at) - clock()
        await asyncio.wait(either, timeout=left, return_when=asyncio.FIRST_COMPLETED)
    return False


async def statuses(
    current: Callable[[], Agent | None], task_id: str
) -> AsyncIterator[Status | None]:
    """How a task stands, without end: five times a second at first, and at last every 10 s."""
    clock = asyncio.get_running_loop().time
    began = clock()
    while True:
        await asyncio.sleep(min(max((clock() - began) / 20, 0.2), 10))
        agent = current()  # a reload replaces it
        yield await agent.status(task_id) if isinstance(agent, RemoteAgent) else None


async def cancel_upstream(agent: Agent, task_id: str) -> None:
    """An agent that cannot cancel changes nothing: its answer is not released either way."""
    with suppress(AgentFailed, TimeoutError):
        async with asyncio.timeout(CANCEL_TIMEOUT_S):
            await agent.cancel(task_id)
