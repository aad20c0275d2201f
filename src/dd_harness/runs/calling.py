"""Step 3: one call to an agent, from its intent to its last event."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dd_harness.agents.events import PAUSED, SETTLED, TERMINAL, Agent, AgentFailed, Call
from dd_harness.agents.output import Output
from dd_harness.background import Background
from dd_harness.case import Failure
from dd_harness.errors import Refused
from dd_harness.grants.grant import Grant, Grants, Invoke
from dd_harness.grants.local import LocalGrant
from dd_harness.grounding.verdict import Reply
from dd_harness.protocol.shapes import without_reserved
from dd_harness.runs.exchange import Exchange
from dd_harness.runs.guarding import guard_input
from dd_harness.runs.recorder import Recorder
from dd_harness.runs.run import Live, Run
from dd_harness.runs.view import unnamed
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

if TYPE_CHECKING:
    from dd_harness.replicas.others import Replicas

CANCEL_TIMEOUT_S = 5.0
LATE_ANSWER_S = 30.0
"""How long the harness listens for an answer that it will no longer release."""
MAX_LATE_LISTENERS = 256


class Caller:
    def __init__(
        self, recorder: Recorder, live: Live, invoke: Invoke, replicas: "Replicas | None"
    ) -> None:
        self.grants = Grants(recorder, invoke, replicas)
        self._recorder = recorder
        self._live = live
        self._keys = recorder.keys
        self._invoke = invoke
        self._abandoned = Background()

    async def call(self, run: Run) -> Reply | Failure:
        """A `Failure` means that the agent was not called."""
        grant = self.grants.issue(run) if run.case.spec or run.agent.options.grant else None
        try:
            spent = await self._recorder.intent(run, grant.digest if grant else None)
            objection = spent or await guard_input(run, self._invoke)
            if objection or run.stopped.done():
                return objection or replace(run.stopped.result(), acted=False)
            with run.trace.step("call"):
                output, failure = await self._exchange(run, grant)
        finally:
            if grant:
                await self.grants.revoke(grant)
            await run.end_children()
        if run.children and not run.durable:
            output = _citing_as_stored(output, run.children.values())
        return Reply(output, failure, grant.spans if grant else (), run.children)

    def drop_question(self, run: Run, reply: Reply) -> None:
        """Nobody will answer a question that was withheld, so the agent need not wait."""
        if reply.output.state in PAUSED and reply.output.task_id:
            self._abandoned.spawn(cancel_upstream(run.agent, reply.output.task_id))

    async def close(self) -> None:
        await self._abandoned.close(grace_s=1.0)

    async def _exchange(self, run: Run, grant: Grant | None) -> tuple[Output, Failure | None]:
        call, secret = self._outgoing(run, grant), grant.token if grant else None
        exchange = Exchange(run, call, self._recorder, self._live, secret)
        listening = asyncio.create_task(exchange.listen())
        detail = f"no answer within the deadline ({run.timeout_s:g} s, set by timeout_s)"
        try:
            if await _fell_silent(run, exchange, grant, listening):
                detail = f"no progress for {run.agent.options.patience_s:g} s (set by silence_s)"
        finally:
            finished = listening.done() and not run.stopped.done()
            if not finished:
                run.stop(Failure("agent-timeout", detail, acted=True))
            # A paused task that gave no sign of life is still paused, and may be answered again.
            if not finished or (exchange.heard and exchange.output.state not in SETTLED):
                self._abandoned.spawn(self._abandon(run, exchange, listening))
        failure = listening.result() if finished else run.stopped.result()
        if failure and run.shown_content:
            return run.shown, failure
        return exchange.output if finished else exchange.output.copy(), failure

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
        elif "parts" in given:
            message = {name: value for name, value in given.items() if name != "referenceTaskIds"}
        else:
            message["parts"] = [{"text": case.input["message_text"]}]
        if grant and self.grants.url:
            metadata |= {"dd.grant_url": self.grants.url, "dd.grant_token": grant.token}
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
            caller=case.principal.key,
            grant=LocalGrant(grant) if grant else None,
        )

    async def _abandon(
        self, run: Run, exchange: Exchange, listening: asyncio.Task[Failure | None]
    ) -> None:
        """Tell the agent to stop, and record an answer that comes all the same."""
        was_listening = run.stopped.done()
        patience = LATE_ANSWER_S if len(self._abandoned) <= MAX_LATE_LISTENERS else 0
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
        if was_listening and exchange.output.state in SETTLED - {"canceled"}:
            await run.ended.wait()
            await self._recorder.late(run, exchange.output)

    async def _sent_again(self, run: Run) -> bool:
        """Another replica has taken the run over, and the agent may see both calls as one task."""
        if run.agent.options.idempotent:
            with suppress(Refused):
                later = (await self._recorder.store.entries(run.id))[len(run.entries) :]
                return any(entry.kind == "intent" for entry in later)
        return False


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
        silent_at = heard_at + run.agent.options.patience_s
        if silent_at <= clock():
            return True
        left = min(run.deadline, silent_at) - clock()
        await asyncio.wait(either, timeout=left, return_when=asyncio.FIRST_COMPLETED)
    return False


async def cancel_upstream(agent: Agent, task_id: str) -> None:
    """An agent that cannot cancel changes nothing: its answer is not released either way."""
    with suppress(AgentFailed, TimeoutError):
        async with asyncio.timeout(CANCEL_TIMEOUT_S):
            await agent.cancel(task_id)
