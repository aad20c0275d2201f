"""What a later turn takes from those before it is exact, and goes when they are erased."""

from support import wire_agent
from support.wire_agent import governed

from dd_harness.ledger import once
from dd_harness.ledger.erasure import Erasure, erase
from dd_harness.testing import TEST_PRINCIPAL

served, wire = wire_agent.served, wire_agent.wire


def paused_with(value):
    reply = wire_agent.task(state="INPUT_REQUIRED")
    reply["task"]["artifacts"] = [{"artifactId": "a", "parts": [{"data": {"done": value}}]}]
    return reply


async def test_a_number_that_becomes_a_boolean_is_a_change(tmp_path, wire):
    async with governed(tmp_path, wire.url) as site:
        task = None
        for value in (0, False, True, 1):
            wire.replies = [paused_with(value)]
            live = await site.view(task_id=task)
            task = live.task_id
            for seen in (live, await site.conductor.read(live.id, TEST_PRINCIPAL)):
                assert repr(seen.output.parts[0]["data"]["done"]) == repr(value)


async def test_an_erasure_takes_a_task_s_words_out_of_memory(tmp_path, wire):
    async with governed(tmp_path, wire.url) as site:
        wire.replies = [paused_with(0)]
        first = await site.view("my private words")
        wire.replies = [wire_agent.task()]
        last = await site.view(task_id=first.task_id)
        await site.conductor.read(last.id, TEST_PRINCIPAL)
        assert "my private words" in repr(once._REMEMBERED)
        wanted = Erasure(run=last.id, reason="Asked")
        assert (await erase(site.conductor.parts.store, None, wanted, TEST_PRINCIPAL)).erased == 2
        assert "my private words" not in repr(once._REMEMBERED)
