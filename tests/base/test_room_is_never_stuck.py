"""Large replies that fill the room do not wait for an older stream to end."""

import asyncio
from contextlib import closing

from dd_harness.base import room
from dd_harness.base.room import Room, Share

MIB = 2**20


async def test_replies_that_block_each_other_end_while_an_older_stream_lasts(monkeypatch):
    monkeypatch.setattr(room, "STALLED_S", 0.01)
    shared, peaks = Room(32 * MIB), []
    await Share(shared).take(2 * MIB)

    async def reply():
        with closing(Share(shared)) as share:
            for _ in range(10):
                await share.take(MIB)
                peaks.append(shared.held)
                await asyncio.sleep(0)

    async with asyncio.timeout(10):
        await asyncio.gather(*(reply() for _ in range(10)))
    assert shared.held == 2 * MIB
    assert max(peaks) <= 42 * MIB
