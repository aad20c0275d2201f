"""An agent at a URL, as the conductor knows it: its card, its health and its events."""

import asyncio
import math
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from dd_harness import outbound
from dd_harness.agents.breaker import Breaker
from dd_harness.agents.cards import BadCard, Card
from dd_harness.agents.client import Client
from dd_harness.agents.discovery import Discovery, Endpoint
from dd_harness.agents.events import SETTLED, TERMINAL, AgentFailed, Call, Chunk, Event, Result
from dd_harness.agents.faults import Fault
from dd_harness.agents.link import Link
from dd_harness.agents.registry import AgentEntry
from dd_harness.case import Failure
from dd_sdk.documents import Json

Health = Literal["disabled", "unknown", "up", "down", "open", "half-open"]

SIDE_CALL_S = 5.0
"""The time for a cancellation, or for the extended card."""
MAX_REMEMBERED_TASKS = 1024
_SECRET_HEADER = re.compile("key|token|secret|pass|auth|session|signature|credential")
_SHORTEST_SECRET = 8


class RemoteAgent:
    def __init__(self, entry: AgentEntry, transport: outbound.Transport | None = None):
        self.name = entry.name
        self.options = entry
        self._link = Link(entry, transport)
        self._discovery = Discovery(entry, self._link)
        self._breaker = Breaker(entry.name, entry.breaker)
        self._gone = False
        """A connection failed, and the agent has not served its card since."""
        self._forwarded = frozenset(name.lower() for name in entry.forward_headers)
        self._open_tasks: dict[str, dict[str, str]] = {}
        """The caller's headers by task, since an agent may need them to find it for cancelling."""

    @property
    def health(self) -> Health:
        """As last seen, with no I/O. `open` and `half-open` are states of the circuit breaker."""
        if self.options.disabled:
            return "disabled"
        if (state := self._breaker.state) != "closed":
            return state
        reachable = self._discovery.reachable
        return "unknown" if reachable is None else "up" if reachable else "down"

    @property
    def current_card(self) -> Card | None:
        """What `card` would give, if that takes no waiting."""
        endpoint = self._discovery.current
        return endpoint.card if endpoint else None

    async def card(self) -> Card:
        return (await self._endpoint()).card

    async def fresh_card(self) -> Card:
        """The card that the agent serves now, however young the known one is."""
        return await self.card() if self.options.disabled else (await self._discovery.fresh()).card

    async def extended_card(self) -> Card:
        """The card that the agent shows to the harness's own credentials. Raises `AgentFailed`."""
        if self._breaker.state == "open":
            raise self._circuit_open()
        published = await self._ask("GetExtendedAgentCard", {}, {})
        try:
            return await asyncio.to_thread(Card.read, published)
        except BadCard as error:
            detail = "the agent's extended card is unusable"
            raise AgentFailed("agent-error", detail, found={"error": str(error)}) from None

    async def call(self, call: Call) -> AsyncGenerator[Event, None]:
        endpoint = await self._endpoint()
        ticket = self._breaker.admit()
        if ticket is None:
            raise self._circuit_open()
        reported = False
        # A deadline that a parent run has cut short says nothing of the agent.
        allowed_s = min(self.options.timeout_s, self.options.patience_s)
        had_time = call.deadline - asyncio.get_running_loop().time() > allowed_s / 2

        def report(healthy: bool | None, reached: bool = True) -> None:
            nonlocal reported
            if not reported:
                reported = True
                self._breaker.report(ticket, healthy, call.caller if reached else None)

        def stopped(why: asyncio.Future[Failure]) -> None:
            """This generator lives on for a late answer, which must not count as a success."""
            report(False if had_time and why.result().slug == "agent-timeout" else None)

        async def again(attempt: int, wait_s: float) -> bool:
            due = await self.options.retry.wait(attempt, call.deadline, wait_s, call.stopped)
            return due and not self._breaker.outdated(ticket)

        call.stopped.add_done_callback(stopped)
        passed = self._passed_on(call)
        call.secrets.update(_secrets_in(passed))
        client = Client(self._link, endpoint, self.options.max_reply_bytes, passed, again)
        try:
            async with aclosing(client.send(call)) as events:
                async for event in events:
                    call.secrets.update(self._link.secrets)  # a token may have been renewed
                    if not isinstance(event, Chunk):
                        status = event.status if isinstance(event, Result) else event
                        if passed and status.task_id:
                            self._remember(status.task_id, status.state, passed)
                    yield event
            report(True if client.state in SETTLED else None)
        except Fault as fault:
            report(fault.healthy, fault.reached)
            if fault.gone:
                self._gone = True
                self._discovery.lost()
            raise (fault if client.state is None else fault.after_acting()) from None
        finally:
            if not call.stopped.done():
                call.stopped.remove_done_callback(stopped)
                report(None)

    async def cancel(self, task_id: str) -> None:
        """Passes an open circuit, since it takes work off the agent."""
        await self._ask("CancelTask", {"id": task_id}, self._open_tasks.pop(task_id, {}))

    async def close(self) -> None:
        self._discovery.close()
        await self._link.close()

    async def _endpoint(self) -> Endpoint:
        if self.options.disabled:
            found = {"error": "it is disabled in agents.yaml"}
            raise AgentFailed("agent-unavailable", "the agent is disabled", found=found)
        if self._discovery.reachable and self._discovery.known and self._breaker.state == "open":
            return self._discovery.known
        endpoint = await self._discovery.endpoint()
        if self._gone:  # and yet it has just served its card
            self._gone = False
            self._breaker.close()
        return endpoint

    async def _ask(self, operation: str, params: Json, headers: dict[str, str]) -> object:
        deadline = asyncio.get_running_loop().time() + SIDE_CALL_S

        async def again(attempt: int, wait_s: float) -> bool:
            return await self.options.retry.wait(attempt, deadline, wait_s)

        try:
            async with asyncio.timeout_at(deadline):
                endpoint, cap = await self._endpoint(), self.options.max_reply_bytes
                return await Client(self._link, endpoint, cap, headers, again).ask(
                    operation, params
                )
        except TimeoutError:
            raise AgentFailed("agent-timeout", f"no answer within {SIDE_CALL_S:g} s") from None

    def _passed_on(self, call: Call) -> dict[str, str]:
        passed: dict[str, str] = {}
        for given, value in call.headers.items() if self._forwarded else ():
            if (name := given.lower()) in self._forwarded:
                passed[name] = f"{passed[name]}, {value}" if name in passed else value
        return passed

    def _remember(self, task_id: str, state: str, headers: dict[str, str]) -> None:
        self._open_tasks.pop(task_id, None)
        if state not in TERMINAL:
            self._open_tasks[task_id] = headers
            if len(self._open_tasks) > MAX_REMEMBERED_TASKS:
                del self._open_tasks[next(iter(self._open_tasks))]

    def _circuit_open(self) -> AgentFailed:
        wait = f"try again in {math.ceil(self._breaker.wait_s)} s"
        detail = f"the agent kept failing, so its circuit breaker is open (breaker.open_s); {wait}"
        return AgentFailed("agent-unavailable", detail)


def _secrets_in(headers: dict[str, str]) -> list[str]:
    """Other forwarded values, such as a tenant's name, may well belong in an answer."""
    values = (value.split() for name, value in headers.items() if _SECRET_HEADER.search(name))
    return [word.rstrip(",") for words in values for word in words if len(word) >= _SHORTEST_SECRET]
