"""Gives one run at a time to each agent whose calls do not say which run they are for."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from dd_harness.base.jobs import Background
from dd_harness.conductor.run import Run
from dd_harness.domain.events import Agent
from dd_harness.domain.failure import Failure

QUIET_S = 10.0
"""An agent that may still be at a run which has ended gets no other until it has made no call for
this long."""


def takes_turns(agent: Agent) -> bool:
    return agent.options.key_value is not None and not agent.options.traced


@dataclass
class _Turn:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    run: Run | None = None
    kept_for: str | None = None
    """A run that has ended, though its task may go on at any moment."""
    stray_at: float = 0
    """When the agent last made a call that belonged to no run, on the event loop's clock."""


class Turns:
    """An agent's `max_concurrency` bounds those who wait here."""

    def __init__(self) -> None:
        self._turns: dict[str, _Turn] = defaultdict(_Turn)
        self._resting = Background()

    async def take(self, run: Run) -> Failure | None:
        """Wait for the agent, for as long as a call may take. The call's own time starts anew."""
        turn, clock = self._turns[run.agent.name], asyncio.get_running_loop().time
        if turn.kept_for and turn.kept_for == run.place.previous:
            turn.run, turn.kept_for = run, None
            return None
        began, taking = clock(), asyncio.create_task(turn.lock.acquire())
        either: list[asyncio.Future[Any]] = [taking, run.stopped]
        try:
            await asyncio.wait(either, timeout=run.deadline - began, return_when="FIRST_COMPLETED")
        except asyncio.CancelledError:
            self._give_up(turn, taking)
            raise
        if run.stopped.done() or not taking.done():
            self._give_up(turn, taking)
            waited = f"the agent was busy for {run.timeout_s:g} s (timeout_s)"
            busy = f"{waited}; it takes one run at a time unless agents.yaml says `traced: true`"
            why = run.stopped.result() if run.stopped.done() else Failure("agent-unavailable", busy)
            return Failure(why.slug, why.detail)
        turn.run, run.deadline = run, run.deadline + clock() - began
        if run.parent and run.case.kind != "guard":
            run.deadline = min(run.deadline, run.parent.deadline)
        return None

    def holder(self, agent: str) -> Run | None:
        """The run that has the agent. Asking while it has none counts as a stray call."""
        turn = self._turns[agent]
        if turn.run and turn.run.takes_children and not turn.run.stopped.done():
            return turn.run
        turn.stray_at = asyncio.get_running_loop().time()
        return None

    def keep(self, agent: str, run_id: str) -> None:
        """Until `release`, only the next run of this one's task gets the agent."""
        turn = self._turns[agent]
        turn.run, turn.kept_for = None, run_id

    def is_kept(self, agent: str, run_id: str) -> bool:
        return self._turns[agent].kept_for == run_id

    async def seize(self, agent: str) -> None:
        """At start-up, when nobody has the agent."""
        await self._turns[agent].lock.acquire()

    def release(self, agent: str, *, idle: bool) -> None:
        """`idle`: the agent is known to have finished. Otherwise it must fall quiet first."""
        turn = self._turns[agent]
        turn.run = turn.kept_for = None
        if idle:
            turn.lock.release()
        else:
            self._resting.spawn(self._rest(turn))

    async def suspect(self, agent: str) -> None:
        """At start-up: the agent may still be at a run of the process before."""
        await self.seize(agent)
        self.release(agent, idle=False)

    async def close(self) -> None:
        await self._resting.close()

    async def _rest(self, turn: _Turn) -> None:
        clock = asyncio.get_running_loop().time
        turn.stray_at = clock()
        while (left := turn.stray_at + QUIET_S - clock()) > 0:
            await asyncio.sleep(left)
        turn.lock.release()

    def _give_up(self, turn: _Turn, taking: asyncio.Task[Any]) -> None:
        if not taking.cancel():
            turn.lock.release()
