"""Ten times the input costs about ten times the work and bytes, for each sort of input.

Work is the lines of Python that a real server runs, so the machine's speed does not matter.
"""

import sys
from dataclasses import replace

import pytest
from support.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the meter reads /proc")

SIZES = {
    **dict.fromkeys(("artifacts", "grounded", "appends", "statuses", "messages"), 200),
    **dict.fromkeys(("contract-out", "table-to-tool", "stdio-table", "table-to-stdio"), 30_000),
    "tokens": 200,
    **dict.fromkeys(("contract-in", "contract-prose", "mcp-in"), 2_000),
    **dict.fromkeys(("table-in", "table-out", "tool-text", "tool-table", "model"), 30_000),
    "turns": 5,
    "private": 5_000,
}
AT_MOST = 12


@pytest.fixture(scope="module")
def scale():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        import scale

        yield scale


@pytest.fixture(scope="module")
def agent(scale):
    with scale.agent() as server:
        yield server


@pytest.fixture(scope="module")
def measured(scale, agent):
    with scale.metered(agent.url, {}, counting=True) as measure:
        yield measure


def check_linear(measure, row, size):
    measure(row, size)  # some modules are imported on first use
    small, large = measure(row, size), measure(row, 10 * size)
    for name in ("lines", "stored", "received"):
        assert 0 < large[name] <= AT_MOST * small[name], name


@pytest.mark.parametrize("name", [name for name in SIZES if name != "private"])
def test_cost_grows_as_the_input_does(scale, measured, name):
    check_linear(measured, scale.ROWS[name], SIZES[name])


def test_cost_grows_as_the_input_does_under_the_privacy_gate(scale, agent):
    with scale.metered(agent.url, scale.PRIVATE, counting=True) as measure:
        for name in ("private", "artifacts"):
            check_linear(measure, scale.ROWS[name], SIZES[name])


def test_rules_for_other_agents_cost_a_call_nothing(scale, agent, measured):
    row = scale.ROWS["rules"]
    with scale.metered(agent.url, row.profile, counting=True) as measure:
        measure(row, 1)
        assert measure(row, 10)["lines"] < 1.2 * measured(row, 10)["lines"]


def test_a_run_does_not_hold_the_large_results_that_its_agent_has_had(scale, measured):
    row = scale.ROWS["tools-in-turn"]
    few, many = measured(row, 3), measured(row, 23)
    assert many["peak"] - few["peak"] < 20 * 3_000_000 / 2


def test_pages_of_large_tasks_are_bounded_in_bytes_and_leave_none_out(scale, measured):
    async def list_all(caller, count):
        made = [await caller.say("text 1", scale.work.file(1_500_000)) for _ in range(count)]
        listed, token = [], ""
        while len(listed) < count:
            before = caller.received
            page = await caller.rpc("ListTasks", {"pageToken": token})
            assert caller.received - before < 4.1 * 2**20
            listed += [task["id"] for task in page["tasks"]]
            token = page["nextPageToken"]
        assert listed[:count] == made[::-1]

    measured(replace(scale.ROWS["calls"], send=list_all), 5)
