"""A conductor in this process with people around it, for tests of reviews."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from support.accounts import say
from support.parts import make_conductor


def person(name, *roles, **more):
    return Principal(
        f"https://id.test/{name}", name, "person", "authenticated", "", frozenset(roles), **more
    )


ADA, SAM, SUE = person("ada"), person("sam", "steward"), person("sue", "steward")
APPROVAL = {"actions_requiring_approval": ["advise"]}


def rule(then, when="true", **more):
    return {"id": "r", "when": when, "then": then, "reason": "The rule says so.", **more}


class Office:
    def __init__(self, conductor):
        self.conductor, self.desk = conductor, conductor.parts.reviews

    @property
    def profile(self):
        return self.conductor.parts.snapshot.profile

    def amend(self, **changes):
        """As a reload with another profile."""
        profile = Profile.model_validate(self.profile.document | changes)
        self.conductor.parts.snapshots.current = replace(
            self.conductor.parts.snapshot, profile=profile
        )

    async def call(self, request=None, who=ADA, **more):
        return await self.conductor.invoke(request or say("hello"), who, **more)

    async def decide(self, run, decision="approve", who=SAM, reason="Looked at.", accept=None):
        """The run, once it has ended or waits again."""
        await self.desk.decide(run.id, who, decision, reason, accept=accept)
        return await self.once(run, lambda state: state != "working")

    async def once(self, run, holds):
        """The run as an overseer sees it, when its state is one that `holds`."""
        async with asyncio.timeout(30):
            while not holds((seen := await self.conductor.read(run.id, SAM)).state):
                await asyncio.sleep(0.005)
        return seen

    async def review(self, run, who=SAM):
        return await self.desk.describe(await self.desk.referred(run.id, who), who)


@asynccontextmanager
async def office(runs, *agents, **profile):
    rules = {"profile_id": "test", "version": 1, **profile}
    async with make_conductor(runs, *agents, profile=rules) as conductor:
        yield Office(conductor)


def slug(run):
    return run.envelope.problem and run.envelope.problem.slug
