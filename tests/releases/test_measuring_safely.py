"""What is in force holds while a proposal is measured, however the proposal is put."""

import asyncio
import json

import pytest
import yaml
from support.accounts import say
from support.issuer import issuer
from support.parts import make_conductor
from support.releasing import Releasing, atlas, cases, question, records

from dd_harness import Refused
from dd_harness.releases.feedback import Remark, attach
from dd_harness.testing import TEST_PRINCIPAL, ScriptedAgent

PROFILE = {"profile_id": "test", "version": 2}
BOTH = {"atlas": "advise", "depositor": "deposit"}
GUARDED = {"atlas": {"action_class": "advise", "guards": [{"agent": "depositor", "on": "input"}]}}


@pytest.fixture(scope="module")
def provider():
    with issuer() as running:
        yield running


def rule(name, then, when="true"):
    return {"id": name, "agents": ["depositor"], "when": when, "then": then, "reason": "Why."}


def with_a_case(deployment, agent, text, **more):
    said = {"schema_class": "Message", "message_text": text}
    extra = {"id": "extra", "agent": agent, "input": said, **more}
    deployment.edit("cases.yaml", cases=[*cases()["cases"], extra])


REFER, UNLESS_ADMIN = rule("r", "refer"), rule("r", "refer", "!('admin' in principal.roles)")


@pytest.mark.parametrize(
    ("live", "proposed", "calls"),
    [
        ({"rules": [REFER]}, {}, 0),
        ({"rules": [REFER]}, {"rules": [rule("first", "allow"), REFER]}, 0),
        ({"rules": [rule("first", "deny"), REFER]}, {}, 0),
        ({"rules": [UNLESS_ADMIN]}, {"rules": [UNLESS_ADMIN], "roles": {"admin": ["SAM"]}}, 0),
        ({"rules": [REFER]}, {"rules": [REFER], "agents": BOTH | GUARDED}, 0),
        ({"actions_requiring_approval": ["deposit"]}, {"agents": GUARDED}, 0),
        ({"rules": [rule("first", "deny")]}, {}, 0),
        ({"agents": {"atlas": "advise"}}, {}, 0),
        ({"agents": {"atlas": "advise"}}, {"agents": GUARDED}, 0),
        ({"rules": [rule("first", "allow"), REFER]}, {}, 2),  # once for each side
    ],
)
async def test_only_what_now_needs_no_steward_is_called(tmp_path, provider, live, proposed, calls):
    acting = {"evaluable_actions": ["advise", "deposit"]}
    deployment = Releasing(tmp_path, provider, profile={"agents": BOTH} | live, **acting)
    with_a_case(deployment, "depositor", "Deposit it.")
    depositor = ScriptedAgent("depositor", "pass")
    async with deployment.running(atlas, depositor) as people:
        sam = (await people.ask("Land0", "sam"))["acting_for"]["principal_id"]
        proposed = json.loads(json.dumps(proposed).replace("SAM", sam))
        await people.evaluate(await people.propose(profile=PROFILE | {"agents": BOTH} | proposed))
    assert len(depositor.calls) == calls


@pytest.mark.parametrize(
    ("live", "proposed", "heard"),
    [
        (
            {"phone": "redact", "phone_regions": ["GB"]},
            {"phone": "redact"},
            ["[phone removed]"] * 2,
        ),
        ({"phone": "refuse", "phone_regions": ["GB"]}, {"phone": "redact"}, []),
    ],
)
async def test_the_external_policy_holds_in_full(tmp_path, provider, live, proposed, heard):
    agents = {"agents": {"atlas": "advise", "abroad": "advise"}}
    deployment = Releasing(tmp_path, provider, profile=agents | {"privacy": {"external": live}})
    with_a_case(deployment, "abroad", "02079460123")
    abroad = ScriptedAgent("abroad", "ok", boundary="external")
    async with deployment.running(atlas, abroad) as people:
        profile = PROFILE | agents | {"privacy": {"external": proposed}}
        await people.evaluate(await people.propose(profile=profile))
    assert [call.message["parts"][0]["text"] for call in abroad.calls] == heard


async def test_the_ledger_keeps_nothing_that_it_now_may_not(tmp_path, provider):
    agents = {"agents": {"atlas": "advise", "clerk": "advise"}}
    deployment = Releasing(tmp_path, provider, profile=agents | {"privacy": {"stored": "redact"}})
    with_a_case(deployment, "clerk", "Who?", expect={"payload": {"message_text": "Nobody"}})
    async with deployment.running(atlas, ScriptedAgent("clerk", "rita@example.org")) as people:
        evaluated = await people.evaluate(await people.propose(profile=PROFILE | agents))
    assert "rita@example.org" not in json.dumps([evaluated, deployment.entries()])


@pytest.mark.parametrize("closed", [{"tenants": ["south"]}, {"scope": "secret"}])
async def test_a_sent_pin_opens_no_data(tmp_path, provider, closed):
    deployment = Releasing(tmp_path, provider, oidc_tenant_claim="org", release_tenant="north")
    asked = {"id": "a", "input": question("Australia"), "expect": {"payload": {"capital": "?"}}}
    async with deployment.running(atlas) as people:
        await people.release()
        deployment.edit("cases.yaml", cases=[asked])
        deployment.pin(records("Confidential"), **closed)
        [pin] = yaml.safe_load((tmp_path / "sources.yaml").read_text())["sources"]
        opened = {"sources": {"sources": [{k: v for k, v in pin.items() if k not in closed}]}}
        reply = await people.send("sam", "/releases", opened)
        assert reply.status_code == 403, await people.evaluate(reply.json()["id"])
        await people.propose(sources={"sources": [pin]})
        deployment.pin(records())  # now only the kept copy has that data
        assert "does not have the source" in await people.refusal("sam", "/releases", opened)


async def test_a_correction_of_an_approved_run_holds_no_release_up(tmp_path, provider):
    refer = {"id": "r", "when": "input.text == 'Australia'", "then": "refer", "reason": "Why."}
    deployment = Releasing(tmp_path, provider, profile={"rules": [refer]})
    async with deployment.running(atlas) as people, asyncio.timeout(60):
        run = (await people.ask("Australia"))["invocation_id"]
        await people.do("sue", f"/reviews/{run}", {"decision": "approve", "reason": "Fine."})
        said = {"expect": {"payload": {"capital": "Canberra"}}}
        while not (reply := await people.send("rita", f"/runs/{run}/feedback", said)).is_success:
            await asyncio.sleep(0.02)
        await people.decide(reply.json())
        deployment.pin(records("Canberra"))
        assert (await people.evaluate(await people.propose()))["passed"]


async def test_a_correction_of_a_denied_call_withdraws_nothing(tmp_path, provider):
    profile = {"agents": BOTH, "rules": [rule("never", "deny")]}
    deployment = Releasing(tmp_path, provider, profile=profile)
    depositor = ScriptedAgent(
        "depositor", "Withdrawn.", grounding_mode="none", action_class="deposit"
    )
    async with deployment.running(atlas, depositor) as people:
        denied = await people.ask("Withdraw it.", agent="depositor")
        assert "never" in denied["problem"]["detail"]
        said = {"expect": {"outcome": "succeeded"}}
        await people.decide(
            await people.do("rita", f"/runs/{denied['invocation_id']}/feedback", said)
        )
        evaluated = await people.evaluate(await people.propose(profile=PROFILE | {"agents": BOTH}))
    result = evaluated["report"]["cases"][-1]["candidate"]
    assert (depositor.calls, result["verdict"]) == ([], "PASSED")
    assert result["admission"]["decision"] == "allowed"
    assert "the profile in force denies it" in result["admission"]["unperformed"]


@pytest.mark.parametrize(("evaluable", "calls"), [({}, 0), ({"evaluable_actions": ["deposit"]}, 1)])
async def test_the_setting_holds_for_the_files_too(tmp_path, provider, evaluable, calls):
    deployment = Releasing(tmp_path, provider, profile={"agents": BOTH}, **evaluable)
    case = {"id": "a", "input": {"schema_class": "Message", "message_text": "Deposit it."}}
    depositor = ScriptedAgent("depositor", "Done.")
    async with deployment.running(atlas, depositor) as people:
        dataset = {"name": "sent", "agent": "depositor", "cases": [case]}
        report = await people.do("sam", "/evaluations", {"dataset": dataset})
    assert len(depositor.calls) == calls == 1 - report["total"]["candidate"]["admission_only"]


async def test_a_run_with_more_than_its_input_is_no_case(tmp_path):
    parts = [{"text": "Check this."}, {"data": {"rows": 3}}]
    async with make_conductor(tmp_path, ScriptedAgent("agent", "Fine.")) as conductor:
        message = {"messageId": "m", "role": "ROLE_USER", "parts": parts}
        run = await conductor.invoke(say("Check this.", message=message))
        about = conductor.parts.store, conductor.parts.snapshot.profile, TEST_PRINCIPAL, run.id
        with pytest.raises(Refused, match="cannot hold the files, data parts or project"):
            await attach(*about, Remark(expect={"outcome": "abstained"}))
        assert (await attach(*about, Remark(rating="down"))).state == "rated"
