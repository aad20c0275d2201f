"""The A2A client: sends a message to an agent at a URL, and follows it until it settles.

A `detail` is for the caller and quotes nothing. What the agent said goes in `found`, for stewards.
"""

import asyncio
import math
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar

import orjson

from dd_harness.base import http
from dd_harness.base.retry import LOST, REFUSED, retry_after
from dd_harness.base.room import Share, aside
from dd_harness.base.trace import without_handle
from dd_harness.domain import a2a
from dd_harness.domain.a2a import ErrorReply, Malformed
from dd_harness.domain.card import BadCard, Card
from dd_harness.domain.events import (
    PAUSED,
    SETTLED,
    TERMINAL,
    AgentFailed,
    Call,
    Chunk,
    Event,
    Result,
    Status,
)
from dd_harness.domain.failure import Failure
from dd_harness.upstream.agents_file import AgentEntry
from dd_harness.upstream.breaker import Breaker
from dd_harness.upstream.discovery import Discovery, Endpoint, Link
from dd_sdk.documents import DocumentError, Json

T = TypeVar("T")
Health = Literal["disabled", "unknown", "up", "down", "open", "half-open"]

SIDE_CALL_S = 5.0
"""The time for a cancellation, or for the extended card."""
MAX_REMEMBERED_TASKS = 1024
_SECRET_HEADER = re.compile("key|token|secret|pass|auth|session|signature|credential")
_SHORTEST_SECRET = 8

_NONSENSE = (DocumentError, Malformed, http.TooLarge, http.Compressed)
ERRORS = (ErrorReply, http.NoCredentials, *_NONSENSE, *http.NETWORK_ERRORS)

_REFUSALS = frozenset({-32700, -32600, -32601, -32602, -32001, -32004, -32005, -32008, -32009})
"""The errors with which an agent turns a request away before it does anything."""
_END_OF_STREAM_S = 0.05
_FIRST_POLL_S, _SLOWEST_POLL_S = 0.002, 1.0
_WORKERS = 16
"""How often a poll is sent at most while the task is not found. Only one worker may know it."""
_NOT_THE_AGENTS = REFUSED | LOST | {401}
"""Statuses that mean the same whatever error the body holds."""
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Fault(AgentFailed):
    def __init__(
        self,
        slug: str,
        detail: str,
        found: Json,
        *,
        acted: bool,
        healthy: bool | None,
        wait_s: float | None = None,
    ) -> None:
        super().__init__(slug, detail, acted=acted, found=found)
        self.healthy = healthy
        """What it tells the breaker."""
        self.reached = True
        """The request got to the agent, so the caller's input may be the cause."""
        self.wait_s = wait_s
        """The least wait before trying again, or `None` where that would not help."""
        self.gone = False
        """The connection failed, as when an agent restarts."""

    def after_acting(self) -> Self:
        """The same fault, where an earlier request of the call may have had its effect."""
        self.failure = replace(self.failure, acted=True)
        return self


def of_error(error: Exception) -> Fault:
    """For one of `ERRORS`."""
    if isinstance(error, ErrorReply):
        found = {"code": error.code, "message": error.message[:2000]}
        detail, acted = f"the agent answered with error {error.code}", error.code not in _REFUSALS
        return Fault("agent-error", detail, found, acted=acted, healthy=True)
    if isinstance(error, _NONSENSE):
        cause = error.cause if isinstance(error, DocumentError) else error
        detail = f"the agent's reply is unusable: {cause}"
        if isinstance(error, http.TooLarge):
            detail = (
                f"the agent's reply is over the cap of {error.cap} bytes, which leaves under "
                f"{error.cap * 3 // 4} bytes for files, since they travel as base64; "
                "raise max_reply_bytes in agents.yaml"
            )
        return Fault("agent-error", detail, {"error": str(error)}, acted=True, healthy=None)
    if isinstance(error, http.NoCredentials):
        detail = "the harness cannot get a token for the agent"
        acted, said, wait_s = False, str(error), error.wait_s
    else:
        acted, said, wait_s = not http.never_sent(error), http.describe(error), 0
        detail = "the connection to the agent broke" if acted else "the agent cannot be reached"
    found = {"error": said}
    fault = Fault("agent-unavailable", detail, found, acted=acted, healthy=False, wait_s=wait_s)
    fault.gone = not isinstance(error, http.NoCredentials)
    fault.reached = acted
    return fault


def of_status(reply: http.Response, found: Json) -> Fault:
    """For an HTTP error that holds no A2A error."""
    status = reply.status_code
    detail, healthy = f"the agent answered HTTP {status}", False if status >= 500 else None
    if status in REFUSED | LOST:
        wait_s, acted = retry_after(reply.headers) or 0, status in LOST
        return Fault(
            "agent-unavailable", detail, found, acted=acted, healthy=healthy, wait_s=wait_s
        )
    if 300 <= status < 400:
        detail += ", and redirects are not followed"
    elif status == 401:
        detail += ": it does not accept the harness's credentials"
    # 303 is how a server points to the result of what it has done.
    return Fault(
        "agent-error", detail, found, acted=status >= 500 or status == 303, healthy=healthy
    )


class Client:
    """For one call. Every way in which it fails is a `Fault`."""

    def __init__(
        self,
        link: Link,
        endpoint: Endpoint,
        cap: int,
        headers: Mapping[str, str],
        again: Callable[[int, float], Awaitable[bool]],
    ) -> None:
        """`again(attempt, least wait)` waits, and says whether to send a failed request again."""
        self.state: str | None = None
        """Of the task, as last heard."""
        self._link = link
        self._endpoint = endpoint
        self._cap = cap
        self._headers = {name: _header_value(value) for name, value in headers.items()}
        self._again = again
        self._share: Share | None = None
        self._size = 0
        """Of the last result."""

    def send(self, call: Call) -> AsyncGenerator[Event, None]:
        params: Json = {"message": call.message, "configuration": {}}
        if modes := call.options.get("acceptedOutputModes"):
            params["configuration"]["acceptedOutputModes"] = modes
        if metadata := call.options.get("metadata"):
            params["metadata"] = metadata
        self._headers["traceparent"], self._share = call.traceparent, call.share
        if call.tracestate:  # ours replaces whatever of that name the caller sent
            theirs = without_handle(self._headers.get("tracestate", ""))
            self._headers["tracestate"] = ",".join([call.tracestate, *theirs])
        if extensions := call.options.get("extensions"):
            self._headers["A2A-Extensions"] = _header_value(", ".join(extensions))
            if self._endpoint.dialect.version == "0.3":
                self._headers["X-A2A-Extensions"] = self._headers["A2A-Extensions"]
        if self._endpoint.streams and not call.follows:
            return self._streamed(params, call.repeatable)
        return self._polled(params, call)

    async def poll(self, task_id: str | None) -> Event:
        for _ in range(_WORKERS - 1):
            try:
                return await self._event({"task": await self.ask("GetTask", {"id": task_id})})
            except Fault as fault:
                if (fault.failure.found or {}).get("code") != -32001:
                    raise
        return await self._event({"task": await self.ask("GetTask", {"id": task_id})})

    async def ask(self, operation: str, params: Json, repeatable: bool = True) -> Any:
        """The result of one request. It is sent again where that is safe."""
        failures: list[Fault] = []
        while True:
            try:
                with closing(await self._send(operation, params)) as reply:
                    if _is_stream(reply) or not reply.is_success:
                        async with aclosing(self._results_in(operation, reply)) as results:
                            return await anext(results, None)
                    return await self._whole(operation, reply)
            except (Fault, *ERRORS) as error:
                failures.append(_as_fault(error))
            await self._before_another(failures, repeatable, heard=False)

    async def _streamed(self, params: Json, repeatable: bool) -> AsyncGenerator[Event, None]:
        # A resumed task may first be shown as it was, still paused.
        stale = PAUSED if "taskId" in params["message"] else frozenset()
        async with aclosing(self._results("SendStreamingMessage", params, repeatable)) as results:
            async for result in results:
                yield (event := await self._event(result))
                as_it_was = isinstance(event, Result) and self.state in stale
                # A message may be the first of several, and only the stream's end tells.
                more = isinstance(event, Chunk) or (isinstance(event, Result) and event.bare)
                if self.state in SETTLED and not as_it_was and not more:
                    break
                stale = frozenset()
            with suppress(Fault, TimeoutError):  # read to its end, a connection is reused
                async with asyncio.timeout(_END_OF_STREAM_S):
                    await anext(results, None)

    async def _polled(self, params: Json, call: Call) -> AsyncGenerator[Event, None]:
        # Such a caller may cancel, and only a task whose id is known can be cancelled.
        if call.background and "taskId" not in call.message:
            params["configuration"]["returnImmediately"] = True
        if call.follows:
            event = await self.poll(call.message["taskId"])
        else:
            event = await self._event(await self.ask("SendMessage", params, call.repeatable))
        pause = _FIRST_POLL_S
        while isinstance(event, Result) and self.state not in SETTLED:
            yield event
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _SLOWEST_POLL_S)
            event = await self.poll(event.status.task_id)
        yield event

    async def _event(self, result: object) -> Event:
        try:
            event = await aside(self._size, a2a.event, result)
        except a2a.Malformed as error:
            raise of_error(error) from None
        if not isinstance(event, Chunk):
            self.state = (event.status if isinstance(event, Result) else event).state
        return event

    async def _results(
        self, operation: str, params: Json, repeatable: bool
    ) -> AsyncGenerator[Any, None]:
        """Each result of a request's stream. It is sent again where that is safe."""
        failures: list[Fault] = []
        heard = False
        while True:
            try:
                with closing(await self._send(operation, params)) as reply:
                    async with aclosing(self._results_in(operation, reply)) as results:
                        async for result in results:
                            heard = True
                            yield result
                return
            except (Fault, *ERRORS) as error:
                failures.append(_as_fault(error))
            await self._before_another(failures, repeatable, heard=heard)

    async def _before_another(
        self, failures: list[Fault], repeatable: bool, *, heard: bool
    ) -> None:
        """Wait until a failed request may be sent again, or raise its last failure."""
        fault, acted = failures[-1], any(fault.failure.acted for fault in failures)
        safe = not heard and (repeatable or not acted)
        if not safe or fault.wait_s is None or not await self._again(len(failures), fault.wait_s):
            raise fault.after_acting() if acted else fault

    def _send(self, operation: str, params: Json) -> Awaitable[http.Response]:
        endpoint, dialect = self._endpoint, self._endpoint.dialect
        if endpoint.tenant:
            params = {**params, "tenant": endpoint.tenant}
        out = dialect.request(endpoint.url, operation, params)
        accept = "text/event-stream" if operation == "SendStreamingMessage" else "application/json"
        headers = {**self._headers, "A2A-Version": dialect.version, "Accept": accept}
        headers["Content-Type"] = "application/json"
        return self._link.send(out.method, out.url, headers, out.body)

    async def _results_in(self, operation: str, reply: http.Response) -> AsyncGenerator[Any, None]:
        if not reply.is_success:
            raise await self._refusal(operation, reply)
        if _is_stream(reply):
            async with aclosing(http.sse_data(reply, self._cap, self._share)) as stream:
                async for data in stream:
                    self._size = len(data)
                    yield await aside(self._size, self._result, operation, data)
        else:
            yield await self._whole(operation, reply)

    async def _whole(self, operation: str, reply: http.Response) -> Any:
        if self._share and operation == "GetTask":  # a polled task comes again and again
            self._share.start_again()
        raw = await http.read(reply, self._cap, self._share)
        self._size = len(raw)
        return await aside(self._size, self._result, operation, raw)

    def _result(self, operation: str, raw: bytes) -> Any:
        return self._endpoint.dialect.result(operation, self._link.parse(raw))

    async def _refusal(self, operation: str, reply: http.Response) -> Fault:
        """Raises `ErrorReply` where the body holds an A2A error."""
        raw = b""
        with suppress(http.TooLarge, *http.NETWORK_ERRORS):  # the status stands without it
            raw = await http.read(reply, min(self._cap, 2**16))
        text = raw.decode(errors="replace")
        with suppress(DocumentError, a2a.Malformed):
            document = self._link.parse(raw)
            text = orjson.dumps(document).decode()
            if reply.status_code not in _NOT_THE_AGENTS:
                self._endpoint.dialect.result(operation, document)
        found = {"error": self._link.status(reply), "body": self._link.excerpt(text)}
        return of_status(reply, found)


def _is_stream(reply: http.Response) -> bool:
    return "text/event-stream" in reply.headers.get("content-type", "").lower()


def _as_fault(error: Exception) -> Fault:
    return error if isinstance(error, Fault) else of_error(error)


def _header_value(value: str) -> str:
    """A header arrives read as Latin-1 and leaves as UTF-8, so UTF-8 must be read again."""
    with suppress(UnicodeError):
        value = value.encode("latin-1").decode()
    return _CONTROL.sub(" ", value)


class RemoteAgent:
    def __init__(self, entry: AgentEntry, transport: http.Transport | None = None):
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
            heard_out = had_time and not (call.share and call.share.waits)
            report(False if heard_out and why.result().slug == "agent-timeout" else None)

        async def again(attempt: int, wait_s: float) -> bool:
            due = await self.options.retry.wait(attempt, call.deadline, wait_s, call.stopped)
            safe = call.repeatable or not call.delegated()  # whatever the status says
            return due and safe and not self._breaker.outdated(ticket)

        call.stopped.add_done_callback(stopped)
        passed = self._passed_on(call)
        if call.follows:
            passed = self._open_tasks.get(call.message["taskId"], passed)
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

    async def status(self, task_id: str) -> Status | None:
        """How one of its tasks stands, or `None` if it does not say."""
        with suppress(AgentFailed):
            if self._breaker.state != "open":
                headers = self._open_tasks.get(task_id, {})
                event = await self._aside(lambda client: client.poll(task_id), headers)
                return event.status if isinstance(event, Result) else None
        return None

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
        return await self._aside(lambda client: client.ask(operation, params), headers)

    async def _aside(self, ask: Callable[[Client], Awaitable[T]], headers: dict[str, str]) -> T:
        deadline = asyncio.get_running_loop().time() + SIDE_CALL_S

        async def again(attempt: int, wait_s: float) -> bool:
            return await self.options.retry.wait(attempt, deadline, wait_s)

        try:
            async with asyncio.timeout_at(deadline):
                endpoint, cap = await self._endpoint(), self.options.max_reply_bytes
                return await ask(Client(self._link, endpoint, cap, headers, again))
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
