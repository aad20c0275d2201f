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
                peaks.append(shared.held["bytes"])
                await asyncio.sleep(0)

    async with asyncio.timeout(10):
        await asyncio.gather(*(reply() for _ in range(10)))
    assert shared.held["bytes"] == 2 * MIB
    assert max(peaks) <= 42 * MIB


async def test_tables_that_block_each_other_end_while_other_replies_come_and_go(monkeypatch):
    monkeypatch.setattr(room, "STALLED_S", 0.2)
    shared = Room(32 * MIB)
    await Share(shared).take(2 * MIB)

    async def table():
        with closing(Share(shared)) as share:
            await share.take(2 * MIB)
            for _ in range(2):
                await share.take(16 * MIB, "values")
                await asyncio.sleep(0)

    tables = asyncio.gather(table(), table())
    async with asyncio.timeout(10):
        while not tables.done():
            with closing(Share(shared)) as text:
                await text.take(2 * MIB)
                await asyncio.sleep(0.001)
    assert shared.held == {"bytes": 2 * MIB, "values": 0}


async def test_bodies_that_wait_for_bytes_and_for_values_do_not_wait_for_each_other():
    shared = Room(6 * MIB)

    async def stream(*order):
        with closing(Share(shared)) as share:
            await share.take(MIB + 1)
            for of in order:
                await share.take(3 * MIB, of)
                await asyncio.sleep(0)

    async with asyncio.timeout(room.STALLED_S / 2):
        await asyncio.gather(stream("bytes", "values"), stream("values", "bytes"))
    assert not shared.shares
