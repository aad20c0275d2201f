"""Calls a harness from Python, with or without asyncio."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, Self, TypeVar, Unpack, overload

import httpx

from dd_sdk import calls
from dd_sdk.calls import CallError, Endpoint, Input, Options, Pending, Result, Rpc, Steps, TaskRef

__all__ = ["AsyncClient", "CallError", "Client", "Pending", "Result"]

T = TypeVar("T")

TIMEOUT_S = 3660.0
"""Just over the hour that the harness allows an agent by default."""
"""How long one request may take. The harness ends a run at its agent's own, shorter deadline."""
_POOL = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2)
"""Idle connections go sooner than the server drops them, so no call meets a closing one."""


class Client:
    """Calls the harness at `url`. `token` is a bearer token, or a function that gives one."""

    def __init__(
        self,
        url: str,
        token: str | Callable[[], str | None] | None = None,
        *,
        timeout: float = TIMEOUT_S,
        headers: Mapping[str, str] | None = None,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._endpoint = Endpoint(url, headers, timeout)
        self._token = token
        self._http = httpx.Client(limits=_POOL, transport=transport)

    @overload
    def call(
        self, agent_id: str, input: Input, *, background: Literal[True], **ids: Unpack[Options]
    ) -> Pending: ...
    @overload
    def call(
        self,
        agent_id: str,
        input: Input,
        *,
        background: Literal[False] = False,
        **ids: Unpack[Options],
    ) -> Result: ...
    def call(
        self, agent_id: str, input: Input, *, background: bool = False, **ids: Unpack[Options]
    ) -> Result | Pending:
        """Run an agent. Also takes `idempotency_key`, `context_id` and a paused `task_id`."""
        return self._run(calls.call(agent_id, input, background, **ids))

    def wait(self, task: TaskRef, timeout: float | None = None) -> Result:
        """A task's final envelope, or `TimeoutError` after `timeout` seconds."""
        return self._run(calls.wait(task, timeout))

    def cancel(self, task: TaskRef) -> Result:
        """End a task that is under way, paused, or waiting for a steward."""
        return self._run(calls.cancel(task))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, steps: Steps[T]) -> T:
        reply = None
        while True:
            try:
                step = steps.send(reply)
            except StopIteration as end:
                result: T = end.value
                return result
            reply = self._do(step)

    def _do(self, step: Rpc | float) -> httpx.Response | CallError | None:
        if not isinstance(step, Rpc):
            time.sleep(step)
            return None
        token = self._token() if callable(self._token) else self._token
        try:
            return self._http.send(self._endpoint.request(step, token))
        except httpx.RequestError as error:
            return self._endpoint.failure(error)


class AsyncClient:
    """`Client` for asyncio. Its token source may be async too."""

    def __init__(
        self,
        url: str,
        token: str | Callable[[], Awaitable[str | None] | str | None] | None = None,
        *,
        timeout: float = TIMEOUT_S,
        headers: Mapping[str, str] | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._endpoint = Endpoint(url, headers, timeout)
        self._token = token
        self._http = httpx.AsyncClient(limits=_POOL, transport=transport)

    @overload
    async def call(
        self, agent_id: str, input: Input, *, background: Literal[True], **ids: Unpack[Options]
    ) -> Pending: ...
    @overload
    async def call(
        self,
        agent_id: str,
        input: Input,
        *,
        background: Literal[False] = False,
        **ids: Unpack[Options],
    ) -> Result: ...
    async def call(
        self, agent_id: str, input: Input, *, background: bool = False, **ids: Unpack[Options]
    ) -> Result | Pending:
        return await self._run(calls.call(agent_id, input, background, **ids))

    async def wait(self, task: TaskRef, timeout: float | None = None) -> Result:
        return await self._run(calls.wait(task, timeout))

    async def cancel(self, task: TaskRef) -> Result:
        return await self._run(calls.cancel(task))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, steps: Steps[T]) -> T:
        reply = None
        while True:
            try:
                step = steps.send(reply)
            except StopIteration as end:
                result: T = end.value
                return result
            reply = await self._do(step)

    async def _do(self, step: Rpc | float) -> httpx.Response | CallError | None:
        if not isinstance(step, Rpc):
            await asyncio.sleep(step)
            return None
        given = self._token() if callable(self._token) else self._token
        token = await given if inspect.isawaitable(given) else given
        try:
            return await self._http.send(self._endpoint.request(step, token))
        except httpx.RequestError as error:
            return self._endpoint.failure(error)
