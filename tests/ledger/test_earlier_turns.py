"""What a later turn takes from those before it is exact, and goes when they are erased."""

import asyncio
import errno

import pytest
from support import wire_agent
from support.parts import build_conductor
from support.processes import Deployment
from support.wire_agent import governed

from dd_harness import Request, Settings
from dd_harness.base import cached
from dd_harness.base.errors import Refused
from dd_harness.checks import passages
from dd_harness.ledger import crates, keys, once
from dd_harness.ledger.erasure import Erasure, erase
from dd_harness.ledger.segments import Segments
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


async def test_an_erasure_that_meets_a_disk_error_empties_memory_too(tmp_path, wire, monkeypatch):
    """It is recorded, so the ledger finishes it by itself, and nobody need ask again."""

    def broken(*_):
        raise OSError(errno.EIO, "Input/output error")

    async with governed(tmp_path, wire.url) as site:
        wire.replies = [paused_with(0)]
        first = await site.view("my private words")
        wire.replies = [wire_agent.task()]
        last, store = await site.view(task_id=first.task_id), site.conductor.parts.store
        await site.conductor.read(last.id)
        assert "my private words" in repr(once._REMEMBERED)
        with monkeypatch.context() as disk, pytest.raises(Refused):
            disk.setattr(Segments, "sync", broken)
            await erase(store, None, Erasure(run=last.id, reason="Asked"), TEST_PRINCIPAL)
        assert await store.writable()
        assert "my private words" not in site.ledger
        assert "my private words" not in repr(once._REMEMBERED)


async def test_an_erasure_takes_the_ids_and_words_out_of_every_cache(tmp_path, wire):
    async with governed(tmp_path, wire.url) as site:
        wire.replies = [wire_agent.task()]
        run, store = await site.view(), site.conductor.parts.store
        words = cached.until_erasure(8)(str.upper)
        words("my private words")
        await erase(store, None, Erasure(run=run.id, reason="Asked"), TEST_PRINCIPAL)
        caches = words, passages._stem, passages._label, passages._pinned, crates._local
        assert [one.cache_info().currsize for one in (*caches, keys._pseudonym)] == [0] * 6


@pytest.mark.full
async def test_so_does_an_erasure_by_another_process(tmp_path, wire, database):
    deployment = Deployment(tmp_path, {"wire": wire.url}, database_url=database)
    asked = {"schema_class": "Message", "message_text": "my private words"}
    async with build_conductor(Settings.from_env(config=deployment.config)) as conductor:
        wire.replies = [paused_with(0)]
        first = await conductor.invoke(Request("wire", asked))
        wire.replies = [wire_agent.task()]
        last = await conductor.invoke(Request("wire", asked, task_id=first.task_id))
        await conductor.read(last.id)
        assert "my private words" in repr(once._REMEMBERED)
        erasing = "runs", "erase", last.id, "--reason", "Asked"
        assert (await asyncio.to_thread(deployment.command, *erasing)).returncode == 0
        async with asyncio.timeout(30):
            while "my private words" in repr(once._REMEMBERED):
                await asyncio.sleep(0.05)
        assert (await conductor.read(last.id)).earlier == {}
