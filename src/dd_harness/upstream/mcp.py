"""One connection to an MCP server, through the official SDK, over streamable HTTP or stdio.

The harness declares no capability, so a server can ask it for no sampling, elicitation or roots.
As for agents, a failure's `detail` quotes nothing, and what the server said goes in `found`.
"""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from importlib.metadata import version
from typing import Any, cast

import anyio
import httpx2
import orjson
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import TypeAdapter, ValidationError

from dd_harness.base import http
from dd_harness.base.config import Mistake
from dd_harness.base.retry import REFUSED
from dd_harness.base.room import ON_THE_LOOP_BYTES, aside, heavy, is_large, weigh
from dd_harness.base.scrub import scrub
from dd_harness.domain import a2a
from dd_harness.domain.events import AgentFailed, Call
from dd_harness.upstream import stdio
from dd_harness.upstream.agents_file import AgentEntry
from dd_harness.upstream.discovery import Link
from dd_harness.upstream.packing import IN_HAND, Parcels, has_tokens
from dd_harness.upstream.tools import artifact_of
from dd_harness.upstream.tools_file import ServerEntry
from dd_sdk.documents import DocumentError, Json, parse

MAX_TOOLS = 10_000
MAX_PAGES = 1000
CLOSE_S = 1.0
"""How long a server has to hear that its session has ended."""
END_OF_STREAM_S = 0.05
MAX_CAUSE_LENGTH = 2000

_NOT_BEGUN = frozenset({types.METHOD_NOT_FOUND, types.INVALID_PARAMS, types.HEADER_MISMATCH})
"""The errors with which a server turns a call away before its tool runs."""
_ASKS_BACK = frozenset({types.MISSING_REQUIRED_CLIENT_CAPABILITY, types.URL_ELICITATION_REQUIRED})
_NEEDS_INPUT = "the tool asks for sampling, elicitation or roots, which the harness does not pass"
_AS_SENT = TypeAdapter[Any](Json)
_LARGE_EVENT = re.compile(rb"(?m)^data: ?([^\r\n]{%d,})" % ON_THE_LOOP_BYTES)

# The SDK logs what it cannot parse, secrets and all. Each such failure is recorded from here.
for _logger in ("mcp.client", "client"):  # the second is its session's
    logging.getLogger(_logger).setLevel(logging.CRITICAL)


class Connection:
    """The SDK's client must be entered and left in one task, which is the one that runs `hold`."""

    def __init__(self, entry: ServerEntry) -> None:
        self.in_doubt = False
        """Its tools may have changed, or the server may have gone, since they were listed."""
        self._entry = entry
        self._client = asyncio.Future[Client | AgentFailed]()
        self._calls: list[Call] = []
        self._retired = False
        self._released = asyncio.Event()
        self._scope = anyio.CancelScope()  # unlike a task's cancellation, it lets the SDK clean up
        self._secrets: Callable[[], tuple[str, ...]] = tuple
        self._stderr = b""
        self._pipes: stdio.Pipes | None = None

    @property
    def awaited(self) -> bool:
        """Whether a call is under way for whose answer somebody still waits."""
        return any(not call.stopped.done() for call in self._calls)

    async def hold(self) -> None:
        """Connect, and stay connected until `retire`."""
        try:
            with self._failing(), self._scope:
                async with AsyncExitStack() as stack:
                    await self._connect(stack)
                    await self._released.wait()
        except AgentFailed as failed:
            if not self._client.done():
                self._client.set_result(failed)
        finally:
            self.in_doubt = True
            if not self._client.done():
                self._client.set_result(AgentFailed("agent-unavailable", "the harness is stopping"))

    def retire(self, *, at_once: bool = False) -> None:
        """Close, once the calls under way have been answered."""
        self._retired = True
        if not self._client.done():
            self._scope.cancel()
        if at_once or not self.awaited:
            self._released.set()

    async def tools(self) -> list[Json]:
        """Raises `AgentFailed`."""
        tools: list[Json] = []
        with self._failing():
            async with asyncio.timeout(self._entry.list_timeout_s):
                client = await asyncio.shield(self._client)
                if isinstance(client, AgentFailed):
                    raise client
                self.in_doubt, cursor = False, None
                for _ in range(MAX_PAGES if client.server_capabilities.tools is not None else 0):
                    page = await client.list_tools(cursor=cursor)
                    listed = [t.model_dump(by_alias=True, exclude_none=True) for t in page.tools]
                    tools += self._checked(orjson.dumps(listed))
                    if not (cursor := page.next_cursor) or len(tools) > MAX_TOOLS:
                        break
        if cursor or len(tools) > MAX_TOOLS:
            detail = f"the tool server lists over {MAX_TOOLS} tools or {MAX_PAGES} pages"
            raise AgentFailed("agent-error", detail)
        return tools

    async def call(self, tool: str, call: Call) -> Json:
        """The result as the server sent it. The SDK's `call_tool` might send a call again."""
        client = self._client.result()
        assert isinstance(client, Client)
        meta = cast(types.RequestParamsMeta, {"traceparent": call.traceparent})
        given, parcels = call.message["parts"][0]["data"], Parcels()
        self._calls.append(call)
        in_hand = IN_HAND.set((call.share, parcels))
        call.stopped.add_done_callback(self._given_up)
        try:
            with self._failing(acting=True):
                if is_large(given):
                    given = await heavy(parcels.packed, given)
                params = types.CallToolRequestParams(name=tool, arguments=given, _meta=meta)
                request = types.CallToolRequest(params=params)
                sent = await client.session.send_request(request, _AS_SENT)
                if parcels:
                    return await heavy(self._result, sent, parcels)
                return await aside(weigh(sent), self._result, sent, parcels)
        finally:
            IN_HAND.reset(in_hand)
            parcels.clear()  # copies of the context outlive the call
            call.secrets.update(self._secrets())
            call.stopped.remove_done_callback(self._given_up)
            self._calls = [other for other in self._calls if other is not call]
            if self._retired:
                self.retire()

    def _given_up(self, _: object) -> None:
        self._doubt()
        if self._retired:
            self.retire()

    def _doubt(self) -> None:
        self.in_doubt = True

    def _result(self, sent: Json, parcels: Parcels) -> Json:
        result: Json = self._checked(parcels.unpacked(orjson.dumps(sent)))
        if result.pop("resultType", "complete") != "complete" or "content" not in result:
            raise AgentFailed("agent-error", _NEEDS_INPUT, acted=True)
        meta = result.pop("_meta", None) or {}
        ours = ("dd.", types.SERVER_INFO_META_KEY)
        if kept := {key: value for key, value in meta.items() if not key.startswith(ours)}:
            result["_meta"] = kept
        parts = artifact_of(result)["parts"]  # the SDK does not check that files are in base64
        a2a.message({"messageId": "-", "role": "ROLE_AGENT", "parts": parts}, "content")
        return result

    def _checked(self, written: bytes) -> Any:
        """As strict JSON within the cap, and without the server's own credentials."""
        if len(written) > self._entry.max_reply_bytes:
            raise http.TooLarge(self._entry.max_reply_bytes)
        return scrub(parse(written), self._secrets())

    async def _connect(self, stack: AsyncExitStack) -> None:
        async def hear(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                self._doubt()

        client = Client(
            self._over_http() if self._entry.url else self._over_stdio(),
            client_info=types.Implementation(name="dd-harness", version=version("dd-harness")),
            message_handler=hear,
            cache=None,
        )
        await stack.enter_async_context(client)
        offered = client.server_capabilities.tools
        if offered and offered.list_changed and client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            stack.callback(asyncio.create_task(self._listen(client)).cancel)
        self._client.set_result(client)

    async def _listen(self, client: Client) -> None:
        """Since 2026-07-28, a server tells of changes only to a client that subscribes."""
        pause_s = 1.0
        while True:
            with suppress(Exception):  # the list is still refreshed by its age
                async with client.listen(tools_list_changed=True) as changes:
                    try:
                        async for _ in changes:
                            self._doubt()
                    finally:
                        self._doubt()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, self._entry.refresh_s)

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        entry = self._entry
        assert entry.url
        reached = {key: getattr(entry, key) for key in ("name", "url", "auth", "tls", "boundary")}
        link = Link(AgentEntry(**reached), None)
        self._secrets = lambda: link.secrets
        transport = _Transport(link, entry.max_reply_bytes, self._doubt)
        async with (
            httpx2.AsyncClient(transport=transport, trust_env=False) as client,
            streamable_http_client(
                entry.url,
                http_client=client,
                max_sse_event_size=2 * entry.max_reply_bytes,  # `_Body` has the true cap
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        entry, loop = self._entry, asyncio.get_running_loop()
        secrets = {k: v.read() for k, v in entry.env.items() if not isinstance(v, str)}
        plain = {k: v for k, v in entry.env.items() if isinstance(v, str)}
        self._secrets = lambda: tuple(secrets.values())
        reading, writing = os.pipe()
        os.set_blocking(reading, False)

        def keep_the_end() -> None:
            with suppress(BlockingIOError):
                self._stderr = (self._stderr + os.read(reading, 2**16))[-(2**16) :]

        with os.fdopen(reading, "rb"), os.fdopen(writing, "wb"):
            loop.add_reader(reading, keep_the_end)
            try:
                async with stdio.running(entry, plain | secrets, writing, self._doubt) as pipes:
                    self._pipes = pipes
                    yield pipes, pipes
            finally:
                loop.remove_reader(reading)
                keep_the_end()

    @contextmanager
    def _failing(self, *, acting: bool = False) -> Iterator[None]:
        """Raise whatever goes wrong as `AgentFailed`. `acting`: the block calls a tool."""
        try:
            yield
        except AgentFailed:
            raise
        except Exception as error:
            self._doubt()
            slug, detail, sent, said = self._explained(error)
            said = said.encode(errors="replace").decode()  # JSON can carry a lone surrogate
            found = {"error": scrub(said, self._secrets())[:MAX_CAUSE_LENGTH]}
            raise AgentFailed(slug, detail, acted=acting and sent, found=found) from None

    def _explained(self, error: BaseException) -> tuple[str, str, bool, str]:
        """A problem's slug and detail, whether a tool may have run, and the cause."""
        down, bad, server = "agent-unavailable", "agent-error", "the tool server"
        match error:
            case BaseExceptionGroup():
                return self._explained(error.exceptions[0])
            case ConnectionClosedError(__cause__=cause) | _Broken(__cause__=cause) if cause:
                return self._explained(cause)
            case TimeoutError() if not error.args:
                limit = f"{self._entry.list_timeout_s:g} s (list_timeout_s)"
                detail = f"{server} did not answer within {limit}"
                return "agent-timeout", detail, True, self._with_stderr(detail)
            case ConnectionClosedError() if self._pipes and self._pipes.failure:
                return self._explained(self._pipes.failure)
            case ConnectionClosedError():
                said = "its program ended" if self._entry.command else error.message
                return down, f"the connection to {server} broke", True, self._with_stderr(said)
            case SessionNotFoundError():
                return down, f"{server} has restarted", False, "it no longer knows the session"
            case MCPError():
                detail = f"{server} answered with error {error.code}"
                detail = _NEEDS_INPUT if error.code in _ASKS_BACK else detail
                said = f"error {error.code}: {error.message}"
                return bad, detail, error.code not in _NOT_BEGUN, said
            case _Status(status=status):
                said = f"HTTP {status}" + "; check auth in tools.yaml" * (status in (401, 403))
                sent = status >= 500 and status not in REFUSED
                return down, f"{server} answered HTTP {status}", sent, said
            case http.TooLarge():
                return bad, f"{error} (max_reply_bytes)", True, str(error)
            case ValidationError() | a2a.Malformed() | DocumentError() | orjson.JSONEncodeError():
                return bad, f"the reply of {server} is not valid MCP", True, _fault_in(error)
            case http.NoCredentials() | Mistake():
                return down, f"the harness has no credentials for {server}", False, str(error)
        if self._entry.command and self._client.done():
            return bad, f"the reply of {server} is not valid MCP", True, str(error)
        if self._entry.command:
            return down, f"{server} cannot be started", True, self._with_stderr(str(error))
        sent = not http.never_sent(error)
        detail = f"the connection to {server} broke" if sent else f"{server} cannot be reached"
        return down, detail, sent, http.describe(error)

    def _with_stderr(self, cause: str) -> str:
        wrote = " ".join(scrub(self._stderr.decode(errors="replace"), self._secrets()).split())
        return f"{cause}; it last wrote {wrote[-500:]!r}" if wrote else cause


def _fault_in(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return error.cause if isinstance(error, DocumentError) else str(error)


class _Broken(httpx2.TransportError):
    """Carries its cause through the SDK, which fails one request for it and stays open."""


class _Status(httpx2.TransportError):
    """An HTTP status that the SDK would report without its number."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


class _Transport(httpx2.AsyncBaseTransport):
    """Sends the SDK's requests as an agent's are sent: same client, credentials and proxy rules."""

    def __init__(self, link: Link, cap: int, lost: Callable[[], None]) -> None:
        self._link = link
        self._cap = cap
        self._lost = lost

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        headers = {
            name: value
            for name, value in request.headers.items()
            if name.startswith("mcp-") or name in ("accept", "content-type", "last-event-id")
        }
        if has_tokens(sent := request.content):
            _, parcels = IN_HAND.get()
            try:
                sent = await heavy((parcels or Parcels()).unpacked, sent)
            except KeyError:
                raise _Broken("its call was given up") from None
        try:
            async with asyncio.timeout(CLOSE_S if request.method == "DELETE" else None):
                url = str(request.url)
                reply = await self._link.send(request.method, url, headers, sent)
        except (http.NoCredentials, *http.NETWORK_ERRORS) as error:
            raise _Broken("it was not answered") from error
        status = reply.status_code
        # Some servers of 2025 answer 500 to the request that asks which versions they speak.
        failed = status >= 500 and headers.get("mcp-method") != "server/discover"
        if failed or status in (401, 403, 408, 413, 429):
            reply.close()
            raise _Status(status)
        # A session's own stream lasts for as long as the server does.
        lasting = request.method == "GET" and reply.is_success
        body = _Body(reply, self._cap, self._lost if lasting else None)
        kept = [(k, v) for k, v in reply.headers.items() if k.lower() in _OF_A_REPLY]
        return httpx2.Response(status, headers=kept, stream=body)

    async def aclose(self) -> None:
        await self._link.close()


_OF_A_REPLY = frozenset({"content-type", "location", "mcp-session-id"})


def _lighter(written: bytes, parcels: Parcels | None) -> bytes:
    """What is wrong with a message is for the SDK to say."""
    if len(written) <= ON_THE_LOOP_BYTES or parcels is None:
        return written
    with suppress(DocumentError):
        match parse(written):
            case {"result": dict(result)} as message:
                return orjson.dumps(message | {"result": parcels.packed_result(result)})
    return written


def _lighter_events(lines: bytes, parcels: Parcels | None) -> bytes:
    return _LARGE_EVENT.sub(lambda found: b"data: " + _lighter(found[1], parcels), lines)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, reply: http.Response, cap: int, ended: Callable[[], None] | None) -> None:
        self._reply = reply
        self._left = self._cap = cap
        self._ended = ended

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Whole lines of a stream, or else the whole body, so that a large result is packed."""
        is_stream = self._reply.headers.get("content-type", "").lower().startswith("text/event")
        lighter, held = _lighter_events if is_stream else _lighter, bytearray()
        share, parcels = IN_HAND.get()

        async def light(written: bytes) -> bytes:
            if share:
                await share.take_values(written)
            return await aside(len(written), lighter, written, parcels)

        try:
            async for chunk in self._reply.chunks:
                self._left -= len(chunk)
                if self._left < 0:
                    raise http.TooLarge(self._cap)
                if share:
                    await share.take(len(chunk))
                if is_stream and (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1):
                    lines, held = bytes(held + chunk[:end]), bytearray(chunk[end:])
                    yield await light(lines)
                else:
                    held += chunk
            rest, held = bytes(held), bytearray()
            yield await light(rest)
        except (http.TooLarge, *http.NETWORK_ERRORS) as error:
            raise _Broken("its reply was cut off") from error

    async def aclose(self) -> None:
        """The SDK leaves a stream at its answer. Read to its end, the connection is reused."""
        if self._ended:
            self._ended()
        with closing(self._reply), suppress(*http.NETWORK_ERRORS):
            async with asyncio.timeout(END_OF_STREAM_S):
                await anext(aiter(self._reply.chunks), None)
