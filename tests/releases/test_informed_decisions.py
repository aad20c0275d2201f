"""What stewards and publishers are told before they decide, and what does not stop them."""

import asyncio

import pytest
from support.issuer import issuer
from support.releasing import Releasing, atlas, cases, question, records

from dd_harness.testing import ScriptedAgent

PROFILE = {
    "profile_id": "test",
    "version": 1,
    "agents": {"atlas": "advise", "other": "deposit"},
    "actions_requiring_approval": ["deposit"],
    "roles": {"auditor": ["urn:ada"]},
}
RULE = {"id": "r", "when": "input.text == 'Australia'", "then": "deny", "reason": "Not that."}
RULE |= {"agents": ["atlas"], "exceptions": {"max_days": 9, "max_uses": 9}}
VERIFY = {"decision": "verify", "reason": "Looked up."}


@pytest.fixture(scope="module")
def provider():
    with issuer() as running:
        yield running


@pytest.fixture
def deployment(tmp_path, provider):
    return Releasing(tmp_path, provider, profile=PROFILE)


@pytest.fixture
async def people(deployment):
    async with deployment.running(atlas, ScriptedAgent("other", "Done.")) as running:
        yield running


def edited(**changes):
    return {"base": "current", "profile": PROFILE | changes}


async def reloaded(people, **changes):
    people.deployment.edit("profile.yaml", **changes)
    await people.conductor.reload()


async def test_with_none_published_a_release_is_compared_with_the_files_as_loaded(people):
    async def told(**body):
        return await people.do("sam", "/releases", body)

    assert (await told())["statements"] == []
    [added] = (await told(**edited(rules=[RULE])))["statements"]
    assert added.startswith("the rule r is added, as rule 1 of 1")
    assert (
        "other no longer needs approval"
        in (await told(**edited(actions_requiring_approval=[])))["loosens"]
    )
    assert (await told(**edited(roles={})))["loosens"] == ["urn:ada no longer has the role auditor"]
    fewer = await told(**edited(agents={"other": "deposit"}))
    assert fewer["statements"] == ["atlas is no longer permitted"]
    spare = {"name": "spare", "url": "http://127.0.0.1:1", "disabled": True}
    people.deployment.write("agents.yaml", {"agents": [spare]})  # and not reloaded
    assert (await told())["statements"][0].startswith("the agent spare is added")


async def test_a_published_release_says_what_it_changed_and_can_be_proposed_anew(people):
    first = await people.release(note="No Australia.", **edited(rules=[RULE]))
    shown = await people.do("pat", f"/releases/{first}")
    assert (shown["as_published"], shown["against"], len(shown["statements"])) == (True, None, 1)
    second = await people.release(**edited())
    assert (await people.do("pat", f"/releases/{first}"))["statements"] == shown["statements"]
    again = await people.do("sue", "/releases", {"note": "Once more."} | edited(rules=[RULE]))
    said = (
        again["id"],
        again["state"],
        again["note"],
        again["proposed_by"]["name"],
        again["against"],
    )
    assert said == (first, "proposed", "Once more.", "sue", second)
    assert [(one["by"]["name"], one["note"]) for one in again["earlier"]] == [
        ("sam", "No Australia.")
    ]
    assert [one["id"] for one in (await people.do("pat", "/releases"))["items"]] == [first, second]
    await people.evaluate(first)
    await people.do("pat", f"/releases/{first}/publish", {})
    assert (await people.ask("Land0"))["release"] == first


async def test_a_draft_of_a_profile_that_is_no_longer_in_force_is_refused(people):
    draft = edited(version=2) | {
        "edited_from": (await people.do("sue", "/profile"))["policy_digest"]
    }
    await people.do("sue", "/releases", draft)
    await people.release(**edited(rules=[RULE]))
    assert "has changed since this was edited" in await people.refusal("sue", "/releases", draft)


async def test_a_mistyped_action_class_is_refused_or_flagged(people):
    declared = edited(agents=PROFILE["agents"] | {"atlas": "advize"})
    assert "declares the action class 'advise'" in await people.refusal(
        "sam", "/releases", declared
    )
    plain = await people.do(
        "sam", "/releases", edited(agents=PROFILE["agents"] | {"other": "depsit"})
    )
    assert "other no longer needs approval" in plain["loosens"]
    assert plain["warnings"] == ["'deposit' requires approval, but no agent has that action class"]


@pytest.mark.parametrize(
    ("action", "gated", "typo"),
    [
        ("depsit", ["deposit"], "depsit"),
        ("Deposit", ["deposit"], "Deposit"),
        ("deposit", ["depsit"], "depsit"),
        ("submit", ["submit"], None),
        ("advise", ["deposit"], None),
        ("deposit", [], None),
    ],
)
async def test_a_typo_that_would_drop_an_approval_does_not_pass(people, action, gated, typo):
    agents = PROFILE["agents"] | {"other": action}
    release = await people.propose(**edited(agents=agents, actions_requiring_approval=gated))
    reasons = (await people.evaluate(release))["reasons"]
    assert len(reasons) == bool(typo)
    if typo:
        assert reasons[0].startswith("other would need no approval") and repr(typo) in reasons[0]
        assert typo in await people.refusal("pat", f"/releases/{release}/publish", {})


async def test_a_release_may_ask_for_approval_and_others_may_follow_it(people, deployment):
    gated = {"actions_requiring_approval": ["deposit", "advise"]}
    refers = edited(**gated, rules=[RULE | {"when": "true", "then": "refer"}])

    async def objection(**body):
        return (await people.evaluate(await people.propose(**body)))["reasons"][0]

    assert "0 of 2 passed" in await objection(**refers)
    deployment.edit("profile.yaml", **gated)
    deployment.pin(records(count=1))
    assert "1 of 2 passed" in await objection()
    deployment.pin(records())
    await people.release()
    assert (await people.ask("Land0"))["outcome"]["status"] == "referred"

    assert "0 of 2 passed" in await objection(**refers)
    later = await people.release(**edited(**gated, rules=[RULE]))
    [note] = (await people.do("pat", f"/releases/{later}"))["measured"]["notes"]
    assert note == "default: 2 not measured, as what is in force needs approval for the call"


async def test_a_case_that_expects_nothing_never_counts_towards_the_minimum(people, deployment):
    await reloaded(people, actions_requiring_approval=["deposit", "advise"])
    expected = {"waits": {"outcome": "referred"}, "idle": {}}
    listed = [{"id": name, "input": question(name), "expect": e} for name, e in expected.items()]
    deployment.write("cases.yaml", {"agent": "atlas", "cases": listed})
    evaluated = await people.evaluate(await people.propose())
    assert evaluated["reasons"] == ["the scenario 'default' has 1 measured cases, and needs 2"]
    assert evaluated["notes"] == []


async def test_a_release_may_follow_one_that_asks_for_approval_of_a_step(tmp_path, provider):
    profile = {"agents": {"atlas": "advise", "flow": "read"}}
    deployment = Releasing(tmp_path, provider, profile=profile, workflows="flows")
    steps = [{"id": "a", "agent": "atlas", "input": {"text": "input.text"}}]
    flow = {"name": "flow", "action_class": "read", "accepts": "Question", "steps": steps}
    (tmp_path / "flows").mkdir()
    deployment.write("flows/flow.yaml", flow | {"output": {"capital": "steps.a.payload.capital"}})
    deployment.write("cases.yaml", cases() | {"agent": "flow", "blind": True})
    async with deployment.running(atlas) as people:
        deployment.edit("profile.yaml", actions_requiring_approval=["advise"])
        await people.release()
        deployment.edit("profile.yaml", rules=[RULE])
        evaluated = await people.evaluate(await people.propose())
    assert evaluated["reasons"] == [] and "2 not measured" in evaluated["notes"][0]


async def test_a_new_step_that_needs_approval_excuses_no_case_that_passes_today(tmp_path, provider):
    profile = {"agents": {"atlas": "advise", "other": "read", "flow": "advise"}}
    profile["actions_requiring_approval"] = ["read"]
    deployment = Releasing(tmp_path, provider, profile=profile, workflows="flows")
    steps = [{"id": "a", "agent": "atlas", "input": {"text": "input.text"}}]
    flow = {"name": "flow", "action_class": "advise", "accepts": "Question", "steps": steps}
    (tmp_path / "flows").mkdir()
    deployment.write("flows/flow.yaml", flow | {"output": {"capital": "steps.a.payload.capital"}})
    deployment.write("cases.yaml", cases() | {"agent": "flow"})
    async with deployment.running(atlas, ScriptedAgent("other", "Done.")) as people:
        await people.release()
        steps.append({"id": "b", "agent": "other", "input": {"message_text": "'Note it.'"}})
        deployment.write("flows/flow.yaml", flow | {"output": {"capital": "'Wrong'"}})
        release = await people.propose()
        evaluated = await people.evaluate(release)
        assert "the scenario 'default' has 0 measured cases, and needs 2" in evaluated["reasons"]
        waiting = [case | {"expect": {"outcome": "referred"}} for case in cases()["cases"]]
        deployment.write("cases.yaml", {"agent": "flow", "cases": waiting})
        assert (await people.evaluate(release))["reasons"] == []


async def test_a_draft_answers_only_for_what_it_decides_otherwise_than_the_profile_in_force(people):
    async def tried(*rules):
        found = await people.do("sue", "/profile/replay", {"profile": PROFILE | {"rules": rules}})
        return [(one["was"], one["would_be"]) for one in found["items"]]

    for text in ("Australia", "Land0"):
        await people.ask(text)
    await reloaded(people, rules=[RULE])
    assert await tried(RULE) == []
    assert await tried() == [("policy-denied", "succeeded")]
    assert await tried(RULE | {"when": "true"}) == [("succeeded", "policy-denied")]


@pytest.mark.parametrize("published", [False, True])
async def test_a_correction_stops_only_a_release_that_breaks_it(people, deployment, published):
    if published:
        await people.release()
    await people.decide(await people.correct())
    await people.decide(await people.correct("Land1, please", "Town1"))
    deployment.edit("cases.yaml", max_regressions=5)
    urgent = await people.evaluate(
        await people.propose(**edited(rules=[RULE | {"agents": ["other"]}]))
    )
    assert urgent["passed"] and "1 not mended" in urgent["notes"][0]
    breaks = edited(rules=[RULE | {"when": "input.text.endsWith('please')"}])
    [reason] = (await people.evaluate(await people.propose(**breaks)))["reasons"]
    assert reason == "verified corrections: 1 that pass under what is in force now fail"


async def test_results_that_a_steward_would_review_are_scored(people, deployment):
    reviewed = {"action_class": "advise", "review_results": True}
    await people.release(**edited(agents={"atlas": reviewed}))
    assert (await people.ask("Land0"))["outcome"]["status"] == "referred"
    deployment.edit("profile.yaml", agents={"atlas": reviewed})
    deployment.pin(records(count=1))
    assert "1 of 2 passed" in (await people.evaluate(await people.propose()))["reasons"][0]


async def test_a_correction_that_is_left_out_says_so(people):
    run = (await people.ask("Australia"))["invocation_id"]
    said = await people.decide(
        await people.do("rita", f"/runs/{run}/feedback", {"expect": {"cited": []}})
    )
    assert said["left_out"] is None
    release = await people.propose(**edited(agents={"other": "deposit"}))
    [note] = (await people.evaluate(release))["notes"]
    assert note.startswith(f"the verified correction {said['id']} is left out")
    assert (await people.do("pat", f"/releases/{release}"))["measured"]["notes"] == [note]
    await reloaded(people, agents={"other": "deposit"})
    assert "does not permit" in (await people.do("rita", f"/feedback/{said['id']}"))["left_out"]


@pytest.mark.parametrize(
    ("expect", "holds"),
    [
        ({"payload": {"capital": "Perth"}}, False),
        ({"payload": {"/capital": "Perth"}}, False),
        ({"outcome": "abstained"}, False),
        ({"problem": "policy-denied"}, False),
        ({"outcome": "succeeded", "cited": ["Australia"]}, True),
        ({"payload": {"/capital": "Canberra"}}, True),
    ],
)
async def test_two_corrections_of_one_question_are_both_verified_only_if_they_agree(
    people, expect, holds
):
    first, second = await people.correct(), await people.correct(who="rob", expect=expect)
    await people.decide(first)
    path = f"/feedback/{second['id']}"
    assert (await people.do("sue", path))["contradicts"] == ([] if holds else [first["id"]])
    assert (await people.do("rob", path))["contradicts"] == []
    if not holds:
        assert first["id"] in await people.refusal("sue", path, VERIFY)
        await people.decide(first, "retire")
    await people.decide(second)


async def test_of_contradicting_corrections_verified_at_once_one_stands(people):
    given = [await people.correct(capital=name) for name in ("Perth", "Darwin", "Hobart")]
    replies = await asyncio.gather(
        *(people.send("sue", f"/feedback/{one['id']}", VERIFY) for one in given)
    )
    assert sorted(reply.status_code for reply in replies) == [200, 400, 400]


async def test_a_person_has_one_rating_and_ratings_never_keep_a_correction_out(people):
    run = (await people.ask("Australia"))["invocation_id"]
    path = f"/runs/{run}/feedback"
    clicks = await asyncio.gather(*(people.do("rita", path, {"rating": "up"}) for _ in range(25)))
    assert len({one["id"] for one in clicks}) == 1
    for rating in (["down", "up"] * 10)[:19]:
        await people.do("rita", path, {"rating": rating})
    await people.do("rita", path, {"expect": {"outcome": "abstained"}})
    listed = (await people.do("sue", f"/feedback?run={run}"))["items"]
    assert [(one["state"], one["rating"]) for one in listed] == [("rated", "down"), ("open", None)]


async def test_a_mistake_is_told_without_raw_values(people):
    path = f"/runs/{(await people.ask('Australia'))['invocation_id']}/feedback"
    assert (await people.refusal("rita", path, {"expect": {}})).startswith(
        "invalid-params: expect is empty"
    )
    unnamed = {"profile": PROFILE | {"rules": [RULE | {"id": ""}]}}
    assert "rules[0].id is empty" in await people.refusal("sue", "/profile/replay", unnamed)


def exception(principal):
    return {
        "rule": "r",
        "principal": principal,
        "days": 1,
        "uses": 5,
        "reason": "r",
        "evidence": ["e"],
    }


async def test_an_exception_names_an_id_which_can_be_picked(people, provider):
    await reloaded(people, rules=[RULE, RULE | {"id": "seen", "mode": "observe"}])
    await people.ask("Australia")
    await people.ask("Land0", "rob")
    choices, rita = await people.do("sam", "/exception-choices"), provider.principal_id("rita")
    assert [(one["id"], one["agents"]) for one in choices["rules"]] == [("r", ["atlas"])]
    assert [one["name"] for one in choices["people"]] == ["rita", "rob"]
    for wrong in ("rita", "Rita", rita.upper()):
        assert f"did you mean {rita!r}" in await people.refusal(
            "sam", "/exceptions", exception(wrong)
        )
    assert "not the id" in await people.refusal("sam", "/exceptions", exception("Zoe Newcomer"))
    assert "observed" in await people.refusal(
        "sam", "/exceptions", exception(rita) | {"rule": "seen"}
    )
    for principal, name in ((rita, "rita"), (provider.principal_id("zoe"), None)):
        assert (await people.do("sam", "/exceptions", exception(principal)))[
            "principal_name"
        ] == name


@pytest.mark.parametrize("by", ["reload", "release"])
async def test_a_lapsed_exception_stays_so_and_can_be_revoked(people, provider, by):
    await reloaded(people, rules=[RULE])
    made = await people.do("sam", "/exceptions", exception(provider.principal_id("rita")))
    path = f"/exceptions/{made['id']}"
    await people.do("sue", path, {"decision": "approve", "reason": "Agreed."})
    assert (await people.ask("Australia"))["outcome"]["status"] == "succeeded"
    for rules in ([], [RULE]):
        await (
            reloaded(people, rules=rules)
            if by == "reload"
            else people.release(**edited(rules=rules))
        )
    assert (await people.ask("Australia"))["problem"]["type"] == "/problems/policy-denied"
    assert (await people.do("sue", path))["state"] == "lapsed"
    assert (await people.do("sam", path, {"decision": "revoke", "reason": "Over."}))[
        "state"
    ] == "revoked"


async def test_measuring_a_release_ends_no_exception(people, provider):
    await reloaded(people, rules=[RULE])
    made = await people.do("sam", "/exceptions", exception(provider.principal_id("rita")))
    await people.ready(**edited())
    assert (await people.do("sue", f"/exceptions/{made['id']}"))["state"] == "proposed"
