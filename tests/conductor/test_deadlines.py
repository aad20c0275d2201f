"""How long an agent may take, and how long it may be silent."""

import pytest
from support.accounts import say

from dd_harness.domain.events import Status
from dd_harness.testing import ScriptedAgent, make_conductor
from dd_harness.upstream.agents_file import AgentOptions


def working(steps, pause_s):
    notes = ({"messageId": str(n), "role": "ROLE_AGENT", "parts": []} for n in range(steps))
    return [step for note in notes for step in (Status("working", note), pause_s)]


def test_the_defaults_are_five_minutes_of_silence_and_an_hour():
    assert (AgentOptions().patience_s, AgentOptions().timeout_s) == (300, 3600)
    assert AgentOptions(timeout_s=900).patience_s > 900


async def test_progress_keeps_a_call_alive(tmp_path):
    agent = ScriptedAgent("agent", [*working(75, 0.02), "done"], silence_s=1)
    async with make_conductor(tmp_path, agent) as conductor:
        assert (await conductor.invoke(say("go"))).state == "completed"


@pytest.mark.parametrize(
    ("script", "setting"), [([30], "silence_s"), (working(3000, 0.01), "timeout_s")]
)
async def test_a_call_that_is_stopped_names_the_setting(tmp_path, script, setting):
    agent = ScriptedAgent("agent", script, **{setting: 0.1})
    async with make_conductor(tmp_path, agent) as conductor:
        problem = (await conductor.invoke(say("go"))).envelope.problem
    assert (problem.slug, setting in problem.detail) == ("agent-timeout", True)
