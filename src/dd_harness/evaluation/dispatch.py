"""Runs an evaluation as a job, so that it is ended even if the process that runs it is lost.

The job holds only its id. The cases are users' content, and the candidate is this process's
files, so another replica that is given the job cannot go on: it records the interruption.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from dd_harness.conductor import Conductor
from dd_harness.errors import Refused
from dd_harness.evaluation import stored
from dd_harness.evaluation.running import ATTEND_EVERY_S, Ticket

T = TypeVar("T")

JOB = "evaluation"
MAX_WAIT_S = 30
"""For the job to begin."""

_here: dict[str, tuple[Ticket, asyncio.Event, asyncio.Task[Any]]] = {}


def define_job(conductor: Conductor) -> None:
    conductor.jobs.define(JOB, partial(_see_through, conductor))


async def as_job(conductor: Conductor, work: Callable[[Ticket], Awaitable[T]]) -> T:
    """What the work gives. Cancelling this cancels the work."""
    ticket, taken = Ticket(), asyncio.Event()
    if conductor.closing:
        raise Refused("overloaded", "the harness is shutting down")
    if not conductor.started:  # a command, which does no jobs
        return await work(ticket)

    async def once_taken() -> T:
        await conductor.jobs.defer_here(JOB, ticket.id, evaluation=ticket.id)
        try:
            await asyncio.wait_for(taken.wait(), MAX_WAIT_S)
        except TimeoutError:
            raise Refused("overloaded", "the evaluation's job did not begin; try again") from None
        return await work(ticket)

    task = asyncio.create_task(once_taken())
    _here[ticket.id] = ticket, taken, task
    task.add_done_callback(lambda _: _here.pop(ticket.id))
    return await task


async def _see_through(conductor: Conductor, evaluation: str) -> None:
    if evaluation in _here:
        ticket, taken, task = _here[evaluation]
        taken.set()
        try:
            await asyncio.wait([task])
        finally:
            ticket.cut_off.set()
            await asyncio.wait([task])
    while True:
        with suppress(Refused):  # the ledger is away
            return await stored.end_if_open(conductor.store, evaluation)
        await asyncio.sleep(ATTEND_EVERY_S)
