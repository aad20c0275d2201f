"""The privacy gate where one run feeds another: guards, delegation and held results."""

import asyncio
import base64
import json

from support.accounts import QUESTION, REF, account, ask, citing, say, the_input
from support.parts import make_conductor

from dd_harness import Principal, Request
from dd_harness.testing import PERMISSIVE, ScriptedAgent

EMAIL = "ada@uni-x.org"
STEWARD = Principal("urn:steward", "Steward", roles=frozenset({"steward"}))


def profile(privacy, **agents):
    terms = {name: {"action_class": "advise", **more} for name, more in agents.items()}
    return {**PERMISSIVE, "privacy": privacy, "agents": terms}


def ledger(runs):
    return "".join(file.read_text() for file in runs.glob("ledger/*/*.jsonl"))


async def test_a_redacted_result_that_passed_its_checks_is_released_once_approved(tmp_path):
    record = {"id": "R", "contact": "desk@repository-x.org"}
    agents = (
        ScriptedAgent("cites", citing(record), grounding_mode="retrieval"),
        ScriptedAgent(
            "reads", lambda call: account([the_input(call)]), grounding_mode="input_only"
        ),
    )
    held = {"review_results": True}
    rules = profile({"stored": "redact"}, cites=held, reads=held)
    async with make_conductor(
        tmp_path, *agents, profile=rules, sources={REF: [record]}
    ) as conductor:
        ended = []
        for name in ("cites", "reads"):
            waiting = await conductor.invoke(Request(name, {**QUESTION, "text": EMAIL}))
            await conductor.parts.reviews.decide(waiting.id, STEWARD, "approve", "fine")
            async with asyncio.timeout(30):
                while (run := await conductor.read(waiting.id)).state == "working":
                    await asyncio.sleep(0.01)
            ended.append(run.envelope)
    assert [envelope.outcome.status for envelope in ended] == ["succeeded"] * 2
    assert ended[0].evidence[0].content == record
    assert EMAIL not in ledger(tmp_path)


async def test_a_file_in_a_guard_s_question_is_screened(tmp_path):
    file = base64.b64encode(f"name,email\nAda,{EMAIL}\n".encode()).decode()
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"raw": file}]}
    guard = ScriptedAgent("guard", "pass", boundary="external")
    guards = {"guards": [{"agent": "guard", "on": "input"}]}
    rules = profile({"external": "redact", "stored": "redact"}, agent=guards)
    async with make_conductor(
        tmp_path, ScriptedAgent("agent", "ok"), guard, profile=rules
    ) as conductor:
        assert (await conductor.invoke(say("", message=message))).state == "completed"
    (part,) = json.loads(guard.calls[0].message["parts"][0]["text"])["parts"]
    assert base64.b64decode(part["raw"]) == b"name,email\nAda,[email removed]\n"
    assert file not in ledger(tmp_path)


async def test_a_child_s_answer_is_screened_for_an_external_parent(tmp_path):
    heard = []

    async def delegate(call):
        heard.append(await call.grant.delegate("child", say("who?").input))
        return account([the_input(call)])

    parent = ScriptedAgent("agent", delegate, grounding_mode="delegation", boundary="external")
    rules = profile({"external": "redact"}, agent={}, child={})
    async with make_conductor(
        tmp_path, parent, ScriptedAgent("child", EMAIL), profile=rules
    ) as conductor:
        await conductor.invoke(ask())
    assert heard[0]["payload"]["message_text"] == "[email removed]"


async def test_json_escapes_in_text_hide_nothing_and_stay_json(tmp_path):
    agent = ScriptedAgent("agent", "ok", boundary="external")
    text = json.dumps(["j\u00f6rg@uni-x.org", "card\u00a04111111111111111"])
    async with make_conductor(
        tmp_path, agent, profile=profile({"external": "redact"}, agent={})
    ) as conductor:
        await conductor.invoke(say(text))
    sent = json.loads(agent.calls[0].message["parts"][0]["text"])
    assert sent == ["[email removed]", "card\u00a0[card removed]"]


async def test_a_finding_s_place_is_screened(tmp_path):
    def answer(call):
        return account(
            [the_input(call)], by={EMAIL: {"grounded_on": [the_input(call, quote="?!")]}}
        )

    agent = ScriptedAgent("agent", answer, grounding_mode="input_only")
    async with make_conductor(
        tmp_path, agent, profile=profile({"stored": "redact"}, agent={})
    ) as conductor:
        assert (await conductor.invoke(ask())).envelope.problem.slug == "grounding-violation"
    assert EMAIL not in ledger(tmp_path)
