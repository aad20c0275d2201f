"""Releases, which are north's alone, and feedback."""

import json

from support.accounts import say

from transport.routes import MARK, OVERSEERS, READERS, SIGNED_IN, Row

CORRECTION = {"expect": {"outcome": "succeeded"}, "comment": MARK}
VERIFY = {"decision": "verify", "reason": MARK}
RELEASERS = OVERSEERS | {"publisher"}


async def done(world, who, path, body=None):
    reply = await world.send(who, "POST", path, body or {})
    assert reply.is_success, reply.text
    return reply.json()


async def a_release(world):
    case = {"id": "c", "agent": "agent", "input": say("x").input, "expect": CORRECTION["expect"]}
    world.site.settings.release_dataset.write_text(json.dumps({"cases": [case]}))
    profile = world.site.harness.snapshot.profile
    changed = profile.document | {"version": int(profile.version) + 1}
    body = {"base": "current", "profile": changed, "note": MARK}
    return {"id": (await done(world, "proposer", "/releases", body))["id"]}


async def a_measured_release(world):
    release = await a_release(world)
    world.measured = await done(world, "proposer", f"/releases/{release['id']}/evaluate")
    return release


async def a_published_release(world):
    release = await a_measured_release(world)
    await done(world, "publisher", f"/releases/{release['id']}/publish")
    return release


async def a_run(world):
    return {"id": (await world.call(MARK)).id}


async def a_correction(world):
    path = f"/runs/{(await a_run(world))['id']}/feedback"
    return {"id": (await done(world, "owner", path, CORRECTION))["id"]}


async def a_verified_correction(world):
    correction = await a_correction(world)
    await done(world, "steward", f"/feedback/{correction['id']}", VERIFY)
    return correction


async def a_fixed_correction(world):
    correction = await a_verified_correction(world)
    await a_published_release(world)
    return correction


async def a_case(world):
    await a_verified_correction(world)
    return {}


def the_fix(world):
    return {name: world.measured[name] for name in ("release", "evaluation")}


ROWS = [
    Row("GET /releases", RELEASERS, private=True),
    Row("POST /releases", {"steward"}, body={}),
    Row("GET /releases/{id}", RELEASERS, a_release),
    Row("GET /releases/{id}/diff", RELEASERS, a_release),
    Row("POST /releases/{id}/evaluate", {"steward", "publisher"}, a_release, {}),
    Row("POST /releases/{id}/publish", {"publisher"}, a_measured_release, {}),
    Row("POST /runs/{id}/feedback", READERS, a_run, CORRECTION),
    Row("GET /feedback", SIGNED_IN, private=True),
    Row("GET /feedback/{id}", READERS, a_correction),
    Row("POST /feedback/{id}", {"steward"}, a_correction, VERIFY),
    Row("POST /feedback/{id}/resolve", {"steward"}, a_fixed_correction, the_fix),
    Row("POST /feedback/export", OVERSEERS | {"outsider"}, a_case, {}),
    Row(
        "POST /releases/{id}/rollback",
        {"publisher"},
        a_published_release,
        {"reason": MARK, "withdraw": True},
    ),
]
