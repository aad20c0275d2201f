"""Background tasks get the whole of a grace, whenever they begin."""

import asyncio

from dd_harness.base.jobs import Background


async def test_a_task_that_begins_during_the_grace_may_end():
    background, begun = Background(), []

    async def first():
        await asyncio.sleep(0)
        begun.append(background.spawn(asyncio.sleep(0.01, "ended")))

    background.spawn(first())
    await background.close(grace_s=30)
    assert begun[0].result() == "ended"


async def test_a_task_that_outlasts_the_grace_is_cancelled():
    background = Background()
    endless = background.spawn(asyncio.Event().wait())
    await background.close(grace_s=0.01)
    assert endless.cancelled()


async def test_winding_down_lasts_while_tasks_end_and_then_cancels_the_rest():
    background = Background()
    ending = [background.spawn(asyncio.sleep(0.05 * n, n)) for n in range(6)]
    endless = background.spawn(asyncio.Event().wait())
    await background.wind_down(patience_s=0.2)
    assert [task.result() for task in ending] == list(range(6))
    assert endless.cancelled()
