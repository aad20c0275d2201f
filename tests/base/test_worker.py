"""The ledger's thread outlasts those who wait for it, and keeps nothing of theirs."""

import asyncio
import threading
import weakref
from contextlib import closing

import pytest
from support.processes import eventually

from dd_harness.base.jobs import Worker


@pytest.fixture
def worker():
    with closing(Worker("test")) as one:
        yield one


async def test_a_waiter_may_give_up(worker):
    errors, going = [], threading.Event()
    asyncio.get_running_loop().set_exception_handler(lambda _, about: errors.append(about))
    worker.do(going.wait).cancel()
    going.set()
    with pytest.raises(ZeroDivisionError):
        await worker.do(lambda: 1 / 0)
    assert errors == []


def test_it_outlasts_a_loop_that_ends_while_it_works(worker):
    going, done = threading.Event(), []

    async def ask(work, timeout_s):
        await asyncio.wait([worker.do(work)], timeout=timeout_s)

    asyncio.run(ask(going.wait, 0))
    going.set()
    asyncio.run(ask(lambda: done.append(True), 10))
    assert done


async def test_it_lets_go_of_what_it_has_written(worker):
    written = {"words that may be erased"}
    await worker.do(written.copy)
    left, written = weakref.ref(written), None
    await asyncio.to_thread(eventually, lambda: left() is None)
    assert left() is None
