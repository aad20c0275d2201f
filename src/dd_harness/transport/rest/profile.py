"""The routes that show the profile in force and its catalogue, and try another on past runs."""

import asyncio
from collections import Counter
from typing import Any

from pydantic import BaseModel, Field
from starlette.routing import BaseRoute

from dd_harness.audit.catalogue import Catalogue, describe
from dd_harness.audit.replay import Outcome, Replayed, Replayer
from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.ledger.record import Record
from dd_harness.ledger.view import OVERSEERS, visible_to
from dd_harness.transport import http
from dd_harness.transport.rest.operations import Given, Operations, validated

MAX_REPLAYED = 5000
MAX_LISTED = 200


class ProfileInForce(BaseModel):
    policy_bundle_ref: str
    policy_digest: str
    release: str | None = Field(description="Null where the server runs from its files.")
    document: dict[str, Any] = Field(description="Without defaults, comments or layout.")
    agents: list[str] = Field(description="Every configured agent, permitted or not.")


class WhatIf(Given):
    profile: dict[str, Any] = Field(description="A whole profile.")
    runs: int = Field(500, strict=True, ge=1, le=MAX_REPLAYED, description="The newest so many.")


class Otherwise(BaseModel):
    invocation_id: str
    agent_id: str
    started: str
    was: str = Field(description="Under the profile in force.")
    would_be: str
    why: str


class Consequences(BaseModel):
    same: int
    different: int
    unreplayable: int = Field(description="Erased, under way, or lacking what the checks need.")
    items: list[Otherwise] = Field(description=f"The newest {MAX_LISTED} that differ.")
    warnings: list[str] = Field(description="What the profile allows, but is more likely a slip.")


def routes(site: http.Site) -> list[BaseRoute]:
    api, harness, store = Operations(site), site.harness, site.harness.store
    replaying = asyncio.Lock()

    @api.route(
        "GET", "/profile", "Read the profile", who=OVERSEERS | {"publisher"}, reply=ProfileInForce
    )
    async def get_profile(caller: Principal) -> ProfileInForce:
        """It may name people of every tenant, so it is for the `release_tenant` alone."""
        if caller.tenant != site.settings.release_tenant:
            raise Refused("forbidden", "the profile is shown to the release_tenant alone")
        snapshot = harness.snapshot
        return ProfileInForce(
            policy_bundle_ref=snapshot.profile.ref,
            policy_digest=snapshot.profile.digest,
            release=snapshot.release,
            document=snapshot.profile.document,
            agents=list(snapshot.agents),
        )

    @api.route(
        "POST", "/profile/replay", "Try a profile on past runs", who=OVERSEERS, reply=Consequences
    )
    async def replay_runs(caller: Principal, body: WhatIf) -> Consequences:
        """The tenant's runs that it decides otherwise than the one in force. It calls no agent."""
        profile, tally = validated(Profile, body.profile), Counter[str]()
        pins = [source.pin for source in harness.snapshot.sources]
        replayer = Replayer(store, pins, site.settings.path("runs"), site.settings.database_url)
        in_force, items = harness.snapshot.profile, list[Otherwise]()
        async with replaying:
            for row in await store.runs(visible_to(store.keys, caller), limit=body.runs):
                await asyncio.sleep(0)  # calls go first
                record = Record(await store.entries(row.id))
                draft = await replayer.replay(record, profile)
                was = draft.recorded
                if record.opening.get("policy_digest") != in_force.digest:
                    was = (await replayer.replay(record, in_force)).replayed
                if not (was and draft.replayed):
                    tally["unreplayable"] += 1
                elif was.outcome == draft.replayed.outcome:
                    tally["same"] += 1
                else:
                    tally["differs"] += 1
                    if len(items) < MAX_LISTED:
                        items.append(_otherwise(draft, was, draft.replayed))
        return Consequences(
            same=tally["same"],
            different=tally["differs"],
            unreplayable=tally["unreplayable"],
            items=items,
            warnings=profile.warnings(),
        )

    return api.routes


def _otherwise(done: Replayed, was: Outcome, would_be: Outcome) -> Otherwise:
    return Otherwise(
        invocation_id=done.invocation_id,
        agent_id=done.agent_id,
        started=done.started,
        was=was.outcome,
        would_be=would_be.outcome,
        why=would_be.why,
    )


def catalogue_routes(site: http.Site) -> list[BaseRoute]:
    api = Operations(site)

    @api.route("GET", "/api/harnesses", "Read the catalogue", who="principal", reply=Catalogue)
    async def get_catalogue(caller: Principal) -> Catalogue:
        """Every permitted agent and every gate, from the configuration and cards now in force."""
        return await describe(site.harness.snapshot, caller)

    return api.routes
