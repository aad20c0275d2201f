"""Lets callers that ask at about the same time share one sync, or one statement."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from dd_harness.background import Background

Asked = TypeVar("Asked")
Answer = TypeVar("Answer")

MAX_TURNS = 8
"""Of the event loop, for which a group stays open while callers keep coming."""


class Grouped(Generic[Asked, Answer]):
    """One group is served at a time. A caller never joins one that has begun."""

    def __init__(
        self,
        serve: Callable[[list[Asked]], Awaitable[Sequence[Answer | Exception]]],
        background: Background,
        at_most: int | None = None,
    ) -> None:
        self._serve = serve
        self._background = background
        self._at_most = at_most
        self._waiting: list[tuple[Asked, asyncio.Future[Answer]]] = []
        self._serving: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        """How many wait for a later group."""
        return len(self._waiting)

    def ask(self, asked: Asked) -> asyncio.Future[Answer]:
        """A caller that gives up is served all the same."""
        answer: asyncio.Future[Answer] = asyncio.Future()
        self._waiting.append((asked, answer))
        if self._serving is None or self._serving.done():
            self._serving = self._background.spawn(self._serve_all())
        return answer

    async def _serve_all(self) -> None:
        while self._waiting:
            await self._let_others_join()
            group = self._waiting[: self._at_most]
            del self._waiting[: len(group)]
            outcomes: Sequence[Answer | Exception]
            try:
                outcomes = await self._serve([asked for asked, _ in group])
            except Exception as error:
                outcomes = [error] * len(group)
            for (_, answer), outcome in zip(group, outcomes, strict=True):
                if answer.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    answer.set_exception(outcome)
                else:
                    answer.set_result(outcome)

    async def _let_others_join(self) -> None:
        """Only for work that is ready, never on a timer. A large group costs less for each."""
        for _ in range(MAX_TURNS):
            before = len(self._waiting)
            await asyncio.sleep(0)
            if len(self._waiting) == before:
                return
