"""Assembles an agent's events, and passes on those that need not wait."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import replace
from itertools import groupby

from dd_harness.agents.events import SETTLED, AgentFailed, Call, Chunk, Event, Result, Status
from dd_harness.agents.output import Output
from dd_harness.agents.pieces import Pieces, scrubbed
from dd_harness.case import Failure
from dd_harness.errors import Refused
from dd_harness.grounding.text import text_of
from dd_harness.grounding.verdict import holds_output
from dd_harness.runs.recorder import Recorder
from dd_harness.runs.run import Live, Run
from dd_harness.store.protocol import Conflict
from dd_sdk.documents import Json

log = logging.getLogger(__name__)


class Exchange:
    def __init__(
        self, run: Run, call: Call, recorder: Recorder, live: Live, secret: str | None
    ) -> None:
        call.secrets.update([secret] if secret else ())
        self._pieces = Pieces(call.secrets)
        self._bare: list[Status] = []
        """Messages outside a task, which are one answer if nothing else follows them."""
        self._run = run
        self._call = call
        self._recorder = recorder
        self._live = live
        self._early = run.request.early and not (
            run.answers_outward or holds_output(run.case, run.sources)
        )
        self.heard = self._announced = False
        self.heard_at = asyncio.get_running_loop().time()
        """When the agent last showed progress, on the event loop's clock."""
        self._polled: tuple[Result, str | None] | None = None
        earlier = run.place.earlier
        self._told = {message["messageId"] for message in earlier.get("history", ())}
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
        if isinstance(status, Status) and status.task_id:  # a cancellation cannot wait
            self.output.task_id = scrubbed(status, self._call.secrets).task_id
            self.identified.set()
        ready: list[Status | Chunk] = []
        for change in self._as_sent.changes(event):
            if isinstance(change, Status):
                told = change.message and change.message["messageId"] in self._told
                change = replace(change, message=None if told else change.message, timestamp=None)
            self._as_sent.apply(change)
            ready += self._pieces.take(change)
        for change in ready + self._pieces.rest() if settled else ready:
            self.output.apply(change)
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
        elif not run.shown_content and _has_content(change):
            await self._recorder.note(run, "release", {}, {})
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
