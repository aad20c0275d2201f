"""What an approval binds, who may give one, held results, and the assessor."""

import asyncio
import json
from dataclasses import replace

import pytest
from support.accounts import account, ask, say, the_input
from support.stewards import ADA, APPROVAL, SAM, SUE, office, person, rule, slug

from dd_harness.base.errors import Refused
from dd_harness.conductor.approvals import governing
from dd_harness.conductor.reviews import Review, ReviewSearch
from dd_harness.domain.card import Card
from dd_harness.domain.events import AgentFailed, Result, Status
from dd_harness.domain.principal import Principal
from dd_harness.domain.request import Request
from dd_harness.ledger.view import owner_of
from dd_harness.testing import ScriptedAgent
from dd_sdk import content_hash

SECRET = "zebra-crossing"
HOLD = {"agent": {"action_class": "advise", "review_results": True}}


class Changing(ScriptedAgent):
    """An agent that can be upgraded, or go down."""

    version, down, coming = "1.0.0", False, ()

    async def card(self):
        if self.down:
            raise AgentFailed("agent-unavailable", "it is down")
        if self.coming:
            self.version = self.coming.pop(0)
        return Card.of((await super().card()).document | {"version": self.version})


@pytest.fixture
def agent():
    return Changing("agent", SECRET)


def contract(name="agent", status="succeeded", card=None, **payload):
    def answer(call):
        said = account([the_input(call)], status=status, **payload)
        said["result"]["outcome"]["statement"] = f"Trust me: {SECRET}"
        return said

    return ScriptedAgent(name, answer, grounding_mode="none", **(card or {}))


async def refusal(awaitable):
    with pytest.raises(Refused) as refused:
        await awaitable
    return refused.value.slug


async def test_an_approval_names_what_it_binds_and_serves_one_call(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL) as o:
        run = await o.call()
        assert (run.state, agent.calls) == ("waiting", [])
        done = await o.decide(run)
        (decision,) = done.envelope.reviews
        assert decision["binds"] == {
            "terms_digest": content_hash(governing(o.profile, "agent", ADA, None)),
            "request_digest": say("hello").digest(),
            "agent_version": "1.0.0",
            "policy_digest": o.profile.digest,
        }
        assert (done.state, decision["second_person"]) == ("completed", "proven")
        assert await refusal(o.decide(run, who=SUE)) == "review-closed"
        assert (await o.call()).state == "waiting"
        assert len(agent.calls) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2, "max_turns": 7, "review_expires_s": 60},
        {"agents": {"agent": "advise", "other": {"action_class": "read", "max_reads": 5}}},
        {"rules": [rule("deny", agents=["other"]), rule("deny", id="o", mode="observe")]},
        {"actions_requiring_approval": ["advise", "deposit"], "roles": {"admin": [SUE.id]}},
        {"budgets": [{"per": "agent", "window": "day", "calls": 9}]},
    ],
)
async def test_a_change_to_something_else_leaves_the_approval_whole(tmp_path, agent, change):
    async with office(tmp_path, agent, **APPROVAL) as o:
        run = await o.call()
        o.amend(**change)
        review = await o.review(run)
        assert (review["profile_changed"], review["changes"], review["accept"]) == (False, [], None)
        assert ((await o.decide(run)).state, len(agent.calls)) == ("completed", 1)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({}, "the agent's version, from 1.0.0 to 2.0.0"),
        ({"agents": {"agent": {"action_class": "advise", "max_reads": 5}}}, "the agent's terms"),
        ({"rules": [rule("refer")]}, "the rules for this agent"),
        ({"privacy": {"external": "redact"}}, "the privacy policy"),
        ({"roles": {"admin": [ADA.id]}}, "the requester's roles"),
        ({"actions_requiring_approval": []}, "the need for approval"),
    ],
)
async def test_the_steward_is_told_of_a_change_before_deciding(tmp_path, agent, change, told):
    async with office(tmp_path, agent, **APPROVAL) as o:
        run = await o.call()
        o.amend(**change)
        agent.version = "1.0.0" if change else "2.0.0"
        review = await o.review(run)
        assert (review["changes"], review["profile_changed"]) == ([told], bool(change))
        with pytest.raises(Refused, match=f"{told}.*{review['accept']}"):
            await o.decide(run)
        assert ((await o.review(run))["decisions"], agent.calls) == ([], [])
        done = await o.decide(run, accept=review["accept"])
        assert (done.state, len(agent.calls)) == ("completed", 1)
        assert done.envelope.reviews[0]["accepted"] == [told]


async def test_accepting_one_change_accepts_no_later_one(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL) as o:
        run = await o.call()
        agent.version = "2.0.0"
        read = await o.review(run)
        agent.version = "3.0.0"
        assert await refusal(o.decide(run, accept=read["accept"])) == "review-changed"
        assert slug(await o.decide(run, "reject")) == "review-rejected"


async def test_a_change_after_the_decision_refers_the_run_again(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL) as o:
        run = await o.call()
        first = await o.review(run)
        agent.coming = ["1.0.0", "2.0.0"]
        assert ((await o.decide(run)).state, agent.calls) == ("waiting", [])
        assert (await o.review(run))["changed"] == ["agent_version"]
        stale = o.desk.decide(run.id, SUE, "approve", "I read the first.", first["asked_at"])
        assert await refusal(stale) == "review-closed"
        assert ((await o.decide(run)).state, len(agent.calls)) == ("completed", 1)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"rules": [rule("deny")]}, "policy-denied"),
        ({"agents": {}}, "agent-not-permitted"),
        ({"roles": {}}, "policy-denied"),
    ],
)
async def test_the_profile_as_it_then_stands_can_deny(tmp_path, agent, change, problem):
    publishers = [rule("deny", "!('publisher' in principal.roles)")]
    before = {"rules": publishers, "roles": {"publisher": [ADA.id]}}
    async with office(tmp_path, agent, **APPROVAL, **before) as o:
        run = await o.call()
        o.amend(**change)
        ended = await o.decide(run, accept=(await o.review(run))["accept"])
        assert (slug(ended), agent.calls) == (problem, [])


async def test_an_app_that_is_struck_off_gets_nothing_by_an_approval(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL, apps=[ADA.id]) as o:
        run = await o.call(say("hi", message={"metadata": {"dd.on_behalf_of": "eve"}}))
        o.amend(apps=[], actions_requiring_approval=[])
        ended = await o.decide(run, accept=(await o.review(run))["accept"])
        assert (slug(ended), agent.calls) == ("policy-denied", [])


async def test_an_approval_expires_unused(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL, approval_expires_s=1e-6) as o:
        assert (slug(await o.decide(await o.call())), agent.calls) == ("review-expired", [])


async def test_silence_never_approves(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL, review_expires_s=1e-3) as o:
        run = await o.call()
        await asyncio.sleep(0.002)
        assert await refusal(o.decide(run)) == "review-closed"
        ended = await o.once(run, lambda state: state != "waiting")
        assert (ended.state, slug(ended), agent.calls) == ("rejected", "review-expired", [])
        assert (await o.review(run))["review"] == "expired"


async def test_a_cancelled_review_cannot_be_decided(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL) as o:
        run = await o.call()
        await o.conductor.parts.recovery.cancel(
            owner_of(o.conductor.parts.store.keys, ADA), run.task_id, None
        )
        assert await refusal(o.decide(run)) == "review-closed"
        assert ((await o.review(run))["review"], agent.calls) == ("cancelled", [])


@pytest.mark.parametrize(
    ("asker", "named", "steward"),
    [
        (SAM, None, SAM),
        (ADA, SAM.id, SAM),
        (ADA, "SAM", SAM),
        (ADA, " sam ", SAM),
        (ADA, "émile", person("%C3%89mile", "steward")),
        (SAM, "someone", SAM),
    ],
)
async def test_nobody_decides_what_they_asked_for(tmp_path, agent, asker, named, steward):
    async with office(tmp_path, agent, **APPROVAL, apps=[ADA.id, SAM.id]) as o:
        metadata = {"dd.on_behalf_of": named} if named else {}
        run = await o.call(say("hi", message={"metadata": metadata}), asker)
        for decision in ("approve", "reject"):
            assert await refusal(o.decide(run, decision, steward)) == "own-work"
        assert await refusal(o.desk.claim(run.id, steward)) == "own-work"
        done = await o.decide(run, who=SUE)
        assert done.envelope.reviews[0]["second_person"] == ("asserted" if named else "proven")


async def test_a_delegation_does_not_get_round_a_review(tmp_path):
    async def delegate(call):
        child = await o.conductor.invoke(say("deposit it", "depositor"), SAM, parent=live())
        return f"{slug(child)}"

    def live():
        return next(iter(o.conductor.parts.live.runs.values()))

    depositor = ScriptedAgent("depositor", "done", action_class="deposit")
    agents = ScriptedAgent("agent", delegate), depositor
    async with office(tmp_path, *agents, actions_requiring_approval=["deposit"]) as o:
        run = await o.call(who=SAM)
        assert (run.envelope.payload["message_text"], depositor.calls) == ("policy-denied", [])
        assert (await o.desk.page(SUE, ReviewSearch(state="all")))["items"] == []


async def test_a_service_never_decides_and_an_asserted_steward_is_marked(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL) as o:
        run = await o.call()
        assert await refusal(o.decide(run, who=replace(SAM, kind="service"))) == "forbidden"
        done = await o.decide(run, who=Principal("urn:x:sam", "Sam", roles=SAM.roles))
        assert done.envelope.reviews[0]["second_person"] == "asserted"


async def test_racing_decisions_give_one_winner_and_at_most_one_call(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL, denial_circuit={"enabled": False}) as o:
        approved = 0
        for turn in range(6):
            run, order = await o.call(), ["approve", "reject"][:: 1 if turn % 2 else -1]
            racing = (o.decide(run, d, who) for d in order for who in (SAM, SUE))
            ends = await asyncio.gather(*racing, return_exceptions=True)
            (won,) = [end for end in ends if not isinstance(end, Refused)]
            assert [end.slug for end in ends if end is not won] == ["review-closed"] * 3
            (decision,) = won.envelope.reviews
            approved += decision["decision"] == "approve"
        assert len(agent.calls) == approved == 3


async def test_a_held_result_is_released_once_without_calling_the_agent_again(tmp_path, agent):
    async with office(tmp_path, agent, agents=HOLD, **APPROVAL) as o:
        run = await o.call()
        assert (await o.decide(run)).state == "waiting"
        review = await o.review(run)
        assert (review["stage"], review["changed"]) == ("result", [])
        assert review["held"]["payload"]["message_text"] == SECRET
        assert SECRET not in json.dumps(await o.review(run, ADA))
        done = await o.decide(run)
        assert (done.envelope.payload["message_text"], len(agent.calls)) == (SECRET, 1)
        assert [one["stage"] for one in done.envelope.reviews] == ["request", "result"]


@pytest.mark.parametrize("since", [{"version": "2.0.0"}, {"down": True}])
async def test_a_held_result_stays_that_of_the_agent_that_gave_it(tmp_path, agent, since):
    async with office(tmp_path, agent, agents=HOLD) as o:
        run = await o.call()
        vars(agent).update(since)
        done = await o.decide(run)
        assert (done.state, done.envelope.agent_version) == ("completed", "1.0.0")


@pytest.mark.parametrize("on", ["request", "result"])
async def test_a_held_result_that_is_then_denied_says_the_agent_acted(tmp_path, agent, on):
    async with office(tmp_path, agent, agents=HOLD) as o:
        run = await o.call()
        o.amend(rules=[rule("deny", on=on)])
        done = await o.decide(run, accept=(await o.review(run))["accept"])
        assert (slug(done), done.envelope.problem.effect) == ("policy-denied", "unknown")
        assert SECRET not in json.dumps([done.document, done.as_caller().spans])


async def test_a_rule_holds_only_the_results_that_it_names(tmp_path):
    embargo = [rule("refer", "payload.months > 24", on="result")]
    short, long = contract("short", months=24), contract("long", months=25)
    async with office(tmp_path, short, long, rules=embargo) as o:
        assert (await o.call(ask("short"))).state == "completed"
        run = await o.call(ask("long"))
        assert (run.state, run.envelope.payload) == ("waiting", None)
        assert ((await o.decide(run)).envelope.payload["months"], len(long.calls)) == (25, 1)


@pytest.mark.parametrize("decision", ["approve", "reject"])
async def test_of_an_agents_own_referral_the_caller_is_told_the_decision(tmp_path, decision):
    terms = {"agent": {"action_class": "advise", "review_referrals": True}}
    async with office(tmp_path, contract(status="referred"), agents=terms) as o:
        run = await o.call(ask())
        assert SECRET in json.dumps((await o.review(run))["held"])
        done = await o.decide(run, decision, reason="Come and see us.")
        assert done.envelope.outcome.statement == "Come and see us."
        assert SECRET not in json.dumps([run.document, done.document])


def assessment(verdict):
    return {"verdict": verdict, "findings": [SECRET], "risk": "low", "rationale": SECRET}


def assessing(runs, agent, judge, **profile):
    named = {"agent": "judge", "action_classes": ["advise"], "timeout_s": 30}
    profile = {"agents": {"agent": "advise"}, "assessor": named, **APPROVAL, **profile}
    return office(runs, agent, judge, **profile)


def judging(**payload):
    card = {"accepts": {"AssessmentQuestion": {"type": "object"}}, "action_class": "assess"}
    return contract("judge", card=card, **payload)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("verdict", "state"), [("approve", "completed"), ("reject", "rejected")])
async def test_the_assessor_settles_with_two_digests_and_unseen(tmp_path, verdict, state, plain):
    said, agent = assessment(verdict), ScriptedAgent("agent", "fine")
    judge = ScriptedAgent("judge", json.dumps(said)) if plain else judging(**said)
    async with assessing(tmp_path, agent, judge) as o:
        run = await o.call()
        assert (run.state, len(agent.calls)) == (state, verdict == "approve")
        (decision,) = run.envelope.reviews
        (part,) = judge.calls[0].message["parts"]
        asked = json.loads(part["text"]) if plain else part["data"]["input"]
        assert decision["asked_digest"] == content_hash(asked)
        assert decision["assessment_digest"] == content_hash(said)
        assert decision["second_person"] == "none"
        assert SECRET not in json.dumps([run.document, run.spans, await o.review(run, ADA)])
        kept = (await o.review(run))["assessment"]
        assert kept["rationale"] == SECRET
        assert await o.conductor.read(kept["invocation_id"], ADA) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: ScriptedAgent("judge", AgentFailed("agent-unavailable", "down")),
        lambda: ScriptedAgent("judge", "approve"),
        lambda: ScriptedAgent("other", "approve"),
        lambda: judging(verdict="approve"),
        lambda: judging(**assessment("unsure")),
        lambda: judging(**assessment(["approve"])),
        lambda: judging(status="abstained", **assessment("approve")),
    ],
)
async def test_the_assessors_failure_leaves_the_referral_with_people(tmp_path, agent, make):
    async with assessing(tmp_path, agent, judge := make()) as o:
        run = await o.call()
        assert len(judge.calls) == (judge.name == "judge")
        assert (await o.review(run))["assessment"]["asked_digest"]
        assert (run.state, agent.calls) == ("waiting", [])
        assert (await o.decide(run)).state == "completed"


@pytest.mark.parametrize(
    ("profile", "state"),
    [
        ({"rules": [rule("deny")]}, "rejected"),
        ({"assessor": {"agent": "judge", "action_classes": ["deposit"]}}, "waiting"),
    ],
)
async def test_the_assessor_is_asked_of_no_denial_and_no_other_class(
    tmp_path, agent, profile, state
):
    judge = judging(**assessment("approve"))
    async with assessing(tmp_path, agent, judge, **profile) as o:
        assert ((await o.call()).state, judge.calls, agent.calls) == (state, [], [])


async def test_an_approved_request_is_the_one_that_the_steward_read(tmp_path, agent):
    async with office(tmp_path, agent, **APPROVAL) as o:
        asked = Request("agent", {"schema_class": "Message", "message_text": "this"}, "key")
        run = await o.call(asked)
        assert await refusal(o.call(say("that", idempotency_key="key"))) == "idempotency-conflict"
        assert (await o.call(asked)).id == run.id
        assert (await o.review(run))["input"] == asked.input
        await o.decide(run)
        assert [call.message["parts"] for call in agent.calls] == [[{"text": "this"}]]


async def test_each_turn_of_a_task_has_its_own_review(tmp_path):
    asking = {"messageId": "q", "role": "ROLE_AGENT", "parts": [{"text": SECRET}]}
    agent = ScriptedAgent("agent", Result(Status("input-required", asking), ()), "done")
    async with office(tmp_path, agent, agents=HOLD, **APPROVAL) as o:
        first = await o.call()
        again = say("go on", task_id=first.task_id)
        for _ in ("request", "result"):
            assert await refusal(o.call(again)) == "unsupported-operation"
            paused = await o.decide(first)
        assert paused.state == "input-required"
        second = await o.call(again)
        assert (second.state, len(agent.calls)) == ("waiting", 1)
        assert [(await o.decide(second)).state for _ in range(2)] == ["waiting", "completed"]
        assert agent.calls[1].message["taskId"] == "agent-1"


async def test_an_erased_review_is_still_listed_with_no_content(tmp_path, agent):
    async with office(tmp_path, agent, agents=HOLD) as o:
        await o.decide(run := await o.call(), "reject", reason=SECRET)
        await o.conductor.parts.store.erase([run.id], [], {}, {})
        review = Review(**await o.review(run))
        assert (review.review, review.acting_for, review.input) == ("rejected", None, None)
        assert SECRET not in review.model_dump_json()
        assert len((await o.desk.page(SAM, ReviewSearch(state="closed")))["items"]) == 1
