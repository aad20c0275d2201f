"""An evaluation of a deployment's files, as the command and the route both ask for it."""

import asyncio
import logging
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from dd_harness.conductor import Conductor
from dd_harness.errors import HarnessError, Refused
from dd_harness.evaluation.cases import Dataset, held_path, load_dataset
from dd_harness.evaluation.dispatch import as_job
from dd_harness.evaluation.report import Report
from dd_harness.evaluation.running import (
    CONCURRENCY,
    MAX_CONCURRENCY,
    Progress,
    Subject,
    Ticket,
    evaluate,
)
from dd_harness.identity.principal import Principal
from dd_harness.policy.options import Name
from dd_harness.settings import Settings
from dd_harness.snapshots import live_snapshot, load_snapshot

log = logging.getLogger(__name__)


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    dataset: Annotated[
        Annotated[Name, Tag("name")] | Annotated[Dataset, Tag("given")],
        Discriminator(lambda given: "name" if isinstance(given, str) else "given"),
    ] = Field(description="A dataset, or the name of one in `evals_dir`.")
    baseline_agent: Name | None = Field(
        None, description="Answers every case as the baseline. Unset: the published release."
    )
    concurrency: int = Field(CONCURRENCY, strict=True, ge=1, le=MAX_CONCURRENCY)


async def carry_out(
    conductor: Conductor, settings: Settings, caller: Principal, order: Order, progress: Progress
) -> Report:
    """The candidate is the files as they now are, whether or not they have been reloaded."""
    return await as_job(conductor, partial(_measure, conductor, settings, caller, order, progress))


async def _measure(
    conductor: Conductor,
    settings: Settings,
    caller: Principal,
    order: Order,
    progress: Progress,
    ticket: Ticket,
) -> Report:
    dataset = order.dataset
    if isinstance(dataset, str):
        dataset = await asyncio.to_thread(_held, settings, dataset)
    async with AsyncExitStack() as stack:
        # Snapshots of its own, since a reload closes the conductor's while this still runs.
        loaded = []
        compared = conductor.snapshot.release and not order.baseline_agent
        for load in (load_snapshot, live_snapshot) if compared else (load_snapshot,):
            try:
                loaded.append(await asyncio.to_thread(load, settings, conductor.snapshot.own))
            except HarnessError as error:
                raise Refused("invalid-params", str(error)) from None
            stack.push_async_callback(loaded[-1].close, conductor.snapshot)
        candidate = Subject(loaded[0], await loaded[0].digest(), "the files")
        baseline = None
        if name := order.baseline_agent:
            if name not in loaded[0].agents or name not in loaded[0].profile.agents:
                raise Refused("invalid-params", f"the profile permits no agent named {name!r}")
            baseline = Subject(loaded[0], candidate.configuration, f"the agent {name}", name)
        elif compared:
            baseline = Subject(loaded[1], await loaded[1].digest(), f"release {loaded[1].release}")
        return await evaluate(
            conductor,
            dataset,
            caller,
            candidate,
            baseline,
            evaluable=settings.evaluable_actions,
            ticket=ticket,
            held=isinstance(order.dataset, str),
            concurrency=order.concurrency,
            progress=progress,
        )


def _held(settings: Settings, name: str) -> Dataset:
    path = held_path(settings.evals_dir, name)
    try:
        return load_dataset(path)
    except HarnessError as error:  # the cause quotes the file, which may be blind
        log.error("%s", error)
        detail = f"the dataset {name!r} has a mistake; the harness's log names it"
        raise Refused("invalid-params", detail) from None
