"""Workflows and their agents, for tests."""

import asyncio
import inspect

from dd_harness import Principal, Request
from dd_harness.ledger.record import Record
from dd_harness.testing import ScriptedAgent
from dd_harness.workflows.agent import Workflow
from dd_harness.workflows.replay import replay
from support.accounts import account, the_input

STEWARD = Principal("urn:steward", "Steward", roles=frozenset({"steward"}))


def flow(*steps, name="flow", output=None, **more):
    document = {"name": name, "accepts": "Job", "steps": list(steps), "output": output or {}}
    return Workflow.restored(document | more)


def job(name="flow", key=None, **fields):
    return Request(name, {"schema_class": "Job", **fields}, key)


def worker(name, work=None, **options):
    """A contract agent whose payload is `work`, or what that function makes of its input."""

    async def reply(call):
        said = work(sent(call)) if callable(work) else work
        said = await said if inspect.isawaitable(said) else said
        return account([the_input(call)], **(said or {}))

    return ScriptedAgent(name, reply, grounding_mode="input_only", **options)


def sent(call):
    return call.message["parts"][0]["data"]["input"]


def broken(_):
    raise RuntimeError("broken")


def steps_of(run):
    return {step["id"]: step for step in run.document["workflow"]["steps"]}


def statuses(run):
    return {name: step["status"] for name, step in steps_of(run).items()}


async def until(check):
    async with asyncio.timeout(60):
        while True:
            found = check()
            if found := (await found if inspect.isawaitable(found) else found):
                return found
            await asyncio.sleep(0.01)


async def ended(conductor, invocation_id):
    async def look():
        run = await conductor.read(invocation_id)
        return run.state not in ("working", "waiting") and run

    return await until(look)


async def replays(conductor, run):
    done = await replay(conductor.parts.store, await Record.load(conductor.parts.store, run.id))
    return done.differences == [] and done.report == run.document["workflow"]
