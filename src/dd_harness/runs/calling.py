"""Step 3: one call to an agent, from its intent to its last event."""

import asyncio
import logging
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from dd_harness.agents.cards import Card
from dd_harness.agents.events import (
    SETTLED,
    TERMINAL,
    Agent,
    AgentFailed,
    Call,
    Chunk,
    Result,
    Status,
)
from dd_harness.agents.output import Output
from dd_harness.background import Background
from dd_harness.case import Failure
from dd_harness.errors import Refused
from dd_harness.grounding.verdict import Reply, holds_output
from dd_harness.protocol.shapes import without_reserved
from dd_harness.runs.recorder import Recorder
from dd_harness.runs.run import Live, Run
from dd_harness.store.keys import Keys
from dd_sdk.documents import Json

CANCEL_TIMEOUT_S = 5.0
LATE_ANSWER_S = 30.0
"""How long the harness listens for an answer that it will no longer release."""
MAX_LATE_LISTENERS = 256

log = logging.getLogger(__name__)


class Caller:
    def __init__(self, recorder: Recorder, live: Live, keys: Keys) -> None:
        self._recorder = recorder
        self._live = live
        self._keys = keys
        self._abandoned = Background()

    async def call(self, run: Run) -> Reply:
        await self._recorder.intent(run)
        if run.stopped.done():
            return Reply(Output(), replace(run.stopped.result(), acted=False))
        exchange = _Exchange(run, self._outgoing(run), self._recorder, self._live)
        listening = asyncio.create_task(exchange.listen())
        left = run.deadline - asyncio.get_running_loop().time()
        try:
            with run.trace.step("call"):
                either: list[asyncio.Future[Any]] = [listening, run.stopped]
                await asyncio.wait(either, timeout=left, return_when=asyncio.FIRST_COMPLETED)
        finally:
            finished = listening.done() and not run.stopped.done()
            if not finished:
                limit = run.agent.options.timeout_s
                run.stop(Failure("agent-timeout", f"no answer within {limit:g} s", acted=True))
            if not finished or exchange.output.state not in SETTLED:
                self._abandoned.spawn(self._abandon(run, exchange, listening))
        failure = listening.result() if finished else run.stopped.result()
        await exchange.release_written()
        if failure and run.releasing:
            return Reply(run.shown, failure)
        return Reply(exchange.output if finished else exchange.output.copy(), failure)

    async def close(self) -> None:
        await self._abandoned.close(grace_s=1.0)

    def _outgoing(self, run: Run) -> Call:
        case, request = run.case, run.request
        given = without_reserved(request.message)
        message: Json = {"messageId": given.get("messageId", run.id), "role": "ROLE_USER"}
        metadata: Json = {}
        if isinstance(case.card, Card) and case.card.spec:
            data = {"invocation_id": run.id, "agent_id": case.agent_id, "input": case.input}
            message["parts"] = [{"data": data}]
            metadata = {"dd.input_ref": case.input_ref, "dd.input_hash": case.input_hash}
            metadata["traceparent"] = run.trace.traceparent
        elif "parts" in given:
            message = {name: value for name, value in given.items() if name != "referenceTaskIds"}
        else:
            message["parts"] = [{"text": case.input["message_text"]}]
        if run.agent.options.pseudonym:
            who = case.agent_id, case.principal.tenant, case.principal.id
            metadata["dd.caller"] = self._keys.pseudonym("caller", *who)
        if metadata:
            message["metadata"] = message.get("metadata", {}) | metadata
        approved = case.terms.action_class in case.profile.actions_requiring_approval
        return Call(
            message | run.place.upstream,
            run.deadline,
            run.trace.traceparent,
            request.options,
            request.headers,
            repeatable=run.agent.options.idempotent and not approved,
        )

    async def _abandon(
        self, run: Run, exchange: "_Exchange", listening: asyncio.Task[Failure | None]
    ) -> None:
        """Tell the agent to stop, and record an answer that comes all the same."""
        was_listening = not listening.done()
        patience = LATE_ANSWER_S if len(self._abandoned) <= MAX_LATE_LISTENERS else 0
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await exchange.identified.wait()
            if (task_id := exchange.output.task_id) and exchange.output.state not in TERMINAL:
                await cancel_upstream(run.agent, task_id)
            await asyncio.wait([listening], timeout=patience)
        finally:
            listening.cancel()
        if was_listening and exchange.output.state in SETTLED - {"canceled"}:
            await run.ended.wait()
            await self._recorder.late(run, exchange.output)


async def cancel_upstream(agent: Agent, task_id: str) -> None:
    """An agent that cannot cancel changes nothing: its answer is not released either way."""
    with suppress(AgentFailed, TimeoutError):
        async with asyncio.timeout(CANCEL_TIMEOUT_S):
            await agent.cancel(task_id)


class _Exchange:
    """Assembles the agent's events, and passes on those that need not wait."""

    def __init__(self, run: Run, call: Call, recorder: Recorder, live: Live) -> None:
        self._run = run
        self._call = call
        self._recorder = recorder
        self._live = live
        self._early = run.request.early and not holds_output(run.case, run.sources)
        self._release: asyncio.Task[None] | None = None
        self._announced = False
        earlier = run.place.earlier
        self._heard = {message["messageId"] for message in earlier.get("history", ())}
        run.shown = Output(artifacts=earlier.get("artifacts", [])).copy()
        self.output = replace(run.shown.copy(), task_id=call.message.get("taskId"))
        self.identified = asyncio.Event()
        """The agent's task id is known, or never will be."""
        if self.output.task_id:
            self.identified.set()

    async def listen(self) -> Failure | None:
        try:
            async with aclosing(self._run.agent.call(self._call)) as events:
                async for event in events:
                    await self._take(event)
        except AgentFailed as failed:
            return failed.failure
        except Refused:
            return Failure("run-interrupted", "the ledger could not be written", acted=True)
        except Exception:
            log.exception("calling the agent %r failed", self._run.agent.name)
            return Failure("agent-error", "the call failed; the log has the cause", acted=True)
        finally:
            self.identified.set()
        if self.output.state not in SETTLED:
            return Failure("agent-error", "the agent's reply ended before its task", acted=True)
        return None

    async def release_written(self) -> None:
        """A run's entries go in order, so its result waits for this one."""
        if self._release:
            await asyncio.wait([self._release])

    async def _take(self, event: Status | Chunk | Result) -> None:
        settled = False
        if isinstance(event, Result):
            self.output.bare, settled = event.bare, event.status.state in SETTLED
        for change in self.output.changes(event):
            if isinstance(change, Status):
                if change.message and change.message["messageId"] in self._heard:
                    change = replace(change, message=None)
                settled = settled or change.state in SETTLED
            self.output.apply(change)
            if self.output.task_id:
                self.identified.set()
            if not settled and not self._run.stopped.done():
                await self._pass_on(change)

    async def _pass_on(self, change: Status | Chunk) -> None:
        run = self._run
        if not self._early:
            state = change.state if isinstance(change, Status) else "working"
            if self._announced and state == run.shown.state:
                return
            change = Status(state)
        elif isinstance(change, Status) and self._announced and _repeats(change, run.shown):
            return
        elif not run.releasing and (isinstance(change, Chunk) or change.message or change.metadata):
            self._release = asyncio.create_task(self._recorder.release(run))
            await asyncio.shield(self._release)
            if run.stopped.done():
                return
        self._announced = True
        run.shown.apply(change)
        self._live.publish(run.place.task_id, change, run)


def _repeats(status: Status, shown: Output) -> bool:
    """A polled agent shows the same status again and again."""
    same = (status.state, status.message) == (shown.state, shown.message)
    return same and shown.metadata | (status.metadata or {}) == shown.metadata
