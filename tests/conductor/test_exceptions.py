"""Exceptions to rules."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
from support.accounts import say
from support.stewards import ADA, APPROVAL, SAM, SUE, office, person, rule, slug

from dd_harness.base.errors import Refused
from dd_harness.conductor.exceptions import ExceptionSearch, Proposal
from dd_harness.testing import ScriptedAgent

DENY = rule("deny", exceptions={"max_days": 30, "max_uses": 5})


@pytest.fixture
async def o(tmp_path):
    agents = ScriptedAgent("agent", "done"), ScriptedAgent("other", "done")
    profile = {"rules": [DENY], "denial_circuit": {"enabled": False}, "apps": [SAM.id]}
    async with office(tmp_path, *agents, **profile) as o:
        yield o


async def propose(o, **changes):
    asked = {"rule": "r", "principal": ADA.id, "days": 7, "uses": 2, "reason": "A deadline."}
    proposal = Proposal(**{**asked, "evidence": ["ticket 12"], **changes})
    return (await o.conductor.parts.exceptions.propose(o.profile, SAM, proposal))["id"]


async def decide(o, name, decision="approve", who=SUE):
    return await o.conductor.parts.exceptions.decide(o.profile, who, name, decision, "Agreed.")


async def granted(o, **changes):
    return (await decide(o, await propose(o, **changes)))["id"]


async def described(o, name):
    return await o.conductor.parts.exceptions.describe(o.profile, SUE, name)


async def test_it_takes_a_second_steward_and_runs_then_name_it(o):
    name = await propose(o)
    assert slug(await o.call()) == "policy-denied"
    for own in (SAM, person("ada", "steward")):
        with pytest.raises(Refused, match="own work"):
            await decide(o, name, who=own)
    await decide(o, name)
    run = await o.call()
    assert (run.state, run.envelope.checks.rules[0]["exception"]) == ("completed", name)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"days": 30.5}, "30 days and 5 uses"),
        ({"uses": 6}, "30 days and 5 uses"),
        ({"rule": "none"}, "no such rule"),
        ({"agent": "none"}, "does not cover"),
    ],
)
async def test_a_proposal_keeps_within_the_ceiling(o, asked, cause):
    with pytest.raises(Refused, match=cause):
        await propose(o, **asked)


async def test_it_covers_one_principal_and_the_agent_that_it_names(o):
    await granted(o, agent="agent")
    through_app = say("hi", message={"metadata": {"dd.on_behalf_of": ADA.id}})
    others = [(say("hi", "other"), ADA), (None, SUE), (None, replace(ADA, tenant="b"))]
    for request, who in [*others, (through_app, SAM)]:
        assert slug(await o.call(request, who)) == "policy-denied"
    assert (await o.call()).state == "completed"


async def test_its_uses_hold_under_concurrent_calls(o):
    name = await granted(o, uses=3)
    runs = await asyncio.gather(*(o.call() for _ in range(20)))
    assert Counter(map(slug, runs)) == {None: 3, "policy-denied": 17}
    one = await described(o, name)
    assert (one["state"], one["used"]) == ("spent", 3)


async def test_it_expires(o, monkeypatch):
    name = await granted(o)
    monkeypatch.setattr("dd_harness.conductor.exceptions.stamp", lambda: "9999")
    assert slug(await o.call()) == "policy-denied"
    assert (await described(o, name))["state"] == "expired"


@pytest.mark.parametrize(
    "change", [{"when": "1 == 1"}, {"exceptions": {"max_days": 1, "max_uses": 5}}]
)
async def test_it_lapses_when_its_rule_changes_also_for_a_waiting_run(o, change):
    o.amend(**APPROVAL)
    name, waiting = await granted(o), await o.call()
    o.amend(rules=[DENY | change])
    assert (await described(o, name))["state"] == "lapsed"
    assert slug(await o.call()) == "policy-denied"
    accept = (await o.review(waiting))["accept"]
    assert slug(await o.decide(waiting, accept=accept)) == "policy-denied"


@pytest.mark.parametrize("revoked", [False, True])
async def test_a_run_that_waits_keeps_its_one_use_unless_that_is_revoked(o, revoked):
    o.amend(**APPROVAL)
    name, waiting = await granted(o, uses=1), await o.call()
    if revoked:
        await decide(o, name, "revoke", SAM)
    assert slug(await o.decide(waiting)) == ("policy-denied" if revoked else None)
    assert (await described(o, name))["used"] == 1


async def test_revoking_reaches_a_call_that_is_under_way(tmp_path):
    async def revoke(call):
        await decide(o, name, "revoke")
        return "done"

    async with office(
        tmp_path, ScriptedAgent("agent", revoke), rules=[DENY | {"on": "result"}]
    ) as o:
        name = await granted(o)
        assert slug(await o.call()) == "policy-denied"


@pytest.mark.parametrize("first", ["reject", "revoke"])
async def test_what_was_turned_down_cannot_be_approved(o, first):
    await decide(o, name := await propose(o), first)
    with pytest.raises(Refused, match="already"):
        await decide(o, name)
    assert slug(await o.call()) == "policy-denied"


async def test_the_list_is_paged_filtered_and_the_tenants_own(o):
    names, book = (
        [await propose(o), await granted(o), await propose(o)],
        o.conductor.parts.exceptions,
    )

    async def page(who=SUE, **search):
        found = await book.page(o.profile, who, ExceptionSearch(**search))
        return [one["id"] for one in found["items"]], found["next"]

    assert await page(limit=2) == (names[:2], names[1])
    assert await page(cursor=names[1]) == (names[2:], None)
    assert await page(state="approved") == ([names[1]], None)
    stranger = replace(SUE, tenant="b")
    assert await page(stranger) == ([], None)
    with pytest.raises(Refused, match="no exception"):
        await decide(o, names[0], who=stranger)
