"""An agent that has delegated has acted, even if its status says that it did nothing."""

import asyncio
from contextlib import suppress

import pytest
from support import wire_agent

from dd_harness.domain.events import AgentFailed, Call
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.agents_file import AgentEntry

served, wire = wire_agent.served, wire_agent.wire


@pytest.mark.parametrize(
    ("delegated", "repeatable", "sent"), [(True, False, 1), (True, True, 3), (False, False, 3)]
)
async def test_a_refused_call_is_sent_again_only_if_that_is_safe(wire, delegated, repeatable, sent):
    wire.replies = [503]
    agent = RemoteAgent(AgentEntry(name="wire", url=wire.url, retry={"first_wait_s": 0.001}))
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]}
    deadline = asyncio.get_running_loop().time() + 60
    call = Call(message, deadline, "", repeatable=repeatable, delegated=lambda: delegated)
    with suppress(AgentFailed):
        await anext(agent.call(call))
    await agent.close()
    assert len(wire.calls) == sent
