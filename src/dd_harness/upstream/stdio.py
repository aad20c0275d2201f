"""An MCP server's program, and its pipes as the streams that the SDK's client takes.

The SDK's own transport holds a line of any length, and parses it on the event loop.
"""

import asyncio
import json
import os
import signal
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

import anyio
import orjson
from anyio.abc import ByteReceiveStream, Process
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from dd_harness.base import http
from dd_harness.base.room import ON_THE_LOOP_BYTES, aside, heavy
from dd_harness.upstream.packing import IN_HAND, Parcels, has_tokens
from dd_harness.upstream.tools_file import ServerEntry

EXIT_S = 2.0
"""How long a program has to end once its input has, and again after SIGTERM."""
MAX_EXCESS_BYTES = 2**24
"""A reply that is over its cap by less fails only its call. A longer line ends the program."""

_WATCHED = (
    '(while kill -0 "$PPID" && kill -0 "$$"; do sleep 1; done; kill -s KILL -- "-$$")'
    ' </dev/null >/dev/null 2>&1 & exec "$@"'
)
"""Runs a command, and ends its process group once it or the harness is gone, however that came."""


@asynccontextmanager
async def running(
    entry: ServerEntry, env: Mapping[str, str], errors: int, ended: Callable[[], None]
) -> AsyncIterator["Pipes"]:
    """Only HOME, LOGNAME, PATH, SHELL, TERM and USER are added to `env`."""
    assert entry.command
    process = await anyio.open_process(
        ["/bin/sh", "-c", _WATCHED, entry.name, *entry.command],
        stderr=errors,
        env={**get_default_environment(), **env},
        cwd=entry.cwd,
        start_new_session=True,
    )
    try:
        yield Pipes(process, entry.max_reply_bytes, ended)
    finally:
        with anyio.CancelScope(shield=True):
            await _end(process)


async def _end(process: Process) -> None:
    """In the order that MCP gives: the end of its input, SIGTERM, SIGKILL."""
    assert process.stdin and process.stdout
    draining = asyncio.create_task(_drain(process.stdout))  # or it might wait to write
    await process.stdin.aclose()
    with anyio.move_on_after(EXIT_S):
        await process.wait()
    _signal_group(process, signal.SIGTERM)
    with anyio.move_on_after(EXIT_S):
        await process.wait()
        await asyncio.wait([draining])  # behind a wrapper such as npx, it is a child that works
    _signal_group(process, signal.SIGKILL)
    draining.cancel()
    await process.aclose()


def _signal_group(process: Process, signum: int) -> None:
    """Its children get it even if it has ended."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signum)


async def _drain(output: ByteReceiveStream) -> None:
    with suppress(anyio.ClosedResourceError, OSError):
        async for _ in output:
            pass


class Pipes:
    """The read stream and the write stream in one. `ended` is called when they close."""

    def __init__(self, process: Process, cap: int, ended: Callable[[], None]) -> None:
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, BufferedByteReceiveStream(process.stdout)
        self._cap = cap
        self._ended = ended
        self._parcels = WeakValueDictionary[str, Parcels]()
        """Of each call, by the id of its request."""
        self.failure: Exception | None = None
        """Why no more was read from a program that had not ended."""

    async def send(self, item: SessionMessage) -> None:
        message, (_, parcels) = item.message, IN_HAND.get()
        line = message.model_dump_json(by_alias=True, exclude_unset=True).encode()
        if parcels is not None and isinstance(message, types.JSONRPCRequest):
            self._parcels[str(message.id)] = parcels
            if has_tokens(line):
                line = await heavy(parcels.unpacked, line)
        try:
            await self._input.send(line + b"\n")
        except (anyio.BrokenResourceError, OSError):
            await self._output.aclose()  # which fails the calls that wait
            raise anyio.BrokenResourceError from None

    def __aiter__(self) -> "Pipes":
        return self

    async def __anext__(self) -> SessionMessage | Exception:
        await asyncio.sleep(0)  # what is buffered comes with no wait
        try:
            line = await self._output.receive_until(b"\n", self._cap + MAX_EXCESS_BYTES)
        except anyio.DelimiterNotFound:
            self.failure = http.TooLarge(self._cap)
            raise StopAsyncIteration from None
        except (anyio.IncompleteRead, OSError):
            raise StopAsyncIteration from None
        return await aside(len(line), self._message, line)

    async def __aenter__(self) -> "Pipes":
        return self

    async def __aexit__(self, *_: object) -> None:
        self._ended()

    def _message(self, line: bytes) -> SessionMessage | Exception:
        """The SDK passes over an error, such as that for a line of a program's log."""
        try:
            said = json.loads(line.decode(errors="replace"))
            match said:
                case {"method": _}:
                    orjson.dumps(said)  # an answer would quote it, and must be writable
                case {"id": name, "result": dict(result)} if len(line) > ON_THE_LOOP_BYTES:
                    if (parcels := self._parcels.get(str(name))) is not None:
                        said["result"] = parcels.packed_result(result)
            adapter = types.jsonrpc_message_adapter
            return SessionMessage(adapter.validate_python(said, by_name=False))
        except (ValueError, RecursionError, orjson.JSONEncodeError) as error:
            return error
