"""Posts to webhooks, for push notifications and review notices alike."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from dd_harness.base import http
from dd_harness.base.retry import retry_after

TIMEOUT_S = 10.0
PAUSES_S = (0.5, 2.0, 8.0)
"""Between attempts, unless `Retry-After` asks for longer."""
PATIENCE_S = 60.0
"""No attempt begins later than this after the first."""


class Post(NamedTuple):
    url: str
    headers: Mapping[str, str]
    body: bytes


class Sender:
    def __init__(self) -> None:
        self._client = http.Client(proxied=True)

    async def deliver(self, wanted: Callable[[], Awaitable[Post | None]]) -> str | None:
        """Try until the webhook takes the post. If it never does, return why, without its URL.

        `wanted` is asked before each attempt, and gives `None` if the post is no longer to be sent.
        """
        deadline, pauses = time.monotonic() + PATIENCE_S, iter(PAUSES_S)
        while post := await wanted():
            try:
                async with (
                    asyncio.timeout(TIMEOUT_S),
                    self._client.exchange("POST", *post) as reply,
                ):
                    if reply.is_success:
                        return None
                    cause, asked_s = f"HTTP {reply.status_code}", retry_after(reply.headers) or 0
                    if reply.status_code < 500 and reply.status_code not in (408, 429):
                        return cause
            except http.NETWORK_ERRORS as error:
                cause, asked_s = type(error).__name__, 0  # its text may name the host
            pause = max(next(pauses, PATIENCE_S), asked_s)
            if time.monotonic() + pause >= deadline:
                return cause
            await asyncio.sleep(pause)
        return None

    async def close(self) -> None:
        await self._client.aclose()
