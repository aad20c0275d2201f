"""The circuit breaker stops calls to a failing agent, and only to a failing one."""

import asyncio
import threading
from contextlib import ExitStack

import pytest
from starlette.responses import HTMLResponse
from support import wire_agent
from support.wire_agent import WireAgent, error, governed, status, stream, task, until

from dd_harness.domain.principal import Principal
from dd_harness.upstream.breaker import Breaker, BreakerOptions

served, wire = wire_agent.served, wire_agent.wire

ONCE = {"attempts": 1}


def person(name):
    return Principal(f"urn:example:{name}", name)


@pytest.mark.parametrize("reply", [500, 502, 503, 504, stream(ConnectionError())])
async def test_one_callers_bad_inputs_stop_nobody_else(tmp_path, wire, reply):
    wire.replies = [*[reply] * 8, task()]
    async with governed(tmp_path, wire.url, retry=ONCE, breaker={"open_s": 600}) as harness:
        for _ in range(8):
            assert "breaker" not in (await harness.problem(principal=person("ada")))["detail"]
        assert await harness.problem(principal=person("bob")) is None


async def test_an_agent_that_has_restarted_is_used_at_once(tmp_path):
    agent, keys = WireAgent(), {"retry": ONCE, "breaker": {"open_s": 600}}
    with ExitStack() as running:
        running.enter_context(agent.serving())
        async with governed(tmp_path, agent.url, **keys) as harness:
            assert await harness.problem() is None
            running.close()
            assert all(await asyncio.gather(*(harness.problem() for _ in range(8))))
            assert harness.agent.health == "open"
            assert (await harness.problem())["slug"] == "agent-unavailable"
            running.enter_context(agent.serving(int(agent.url.rpartition(":")[2])))
            assert await asyncio.gather(*(harness.problem() for _ in range(4))) == [None] * 4


async def test_an_open_circuit_sends_nothing(tmp_path, wire):
    wire.replies, breaker = [500], {"failures": 2, "open_s": 600}
    async with governed(tmp_path, wire.url, breaker=breaker, card_refresh_s=0.001) as harness:
        for name in ("ada", "bob"):
            await harness.view(principal=person(name))
        assert harness.agent.health == "open"
        for _ in range(5):
            problem = await harness.problem()
            assert (problem["slug"], problem["retryable"]) == ("agent-unavailable", True)
            assert "circuit breaker is open" in problem["detail"] and "effect" not in problem
    assert len(wire.calls) == 2 and len(wire.fetches) <= 4


async def test_a_probe_closes_the_circuit_once_the_agent_is_back(tmp_path, wire):
    wire.replies, breaker = [503, 503, task()], {"failures": 1, "open_s": 0.05}
    async with governed(tmp_path, wire.url, breaker=breaker, retry=ONCE) as harness:
        for _ in range(2):
            assert "HTTP 503" in (await harness.problem())["detail"]
            await until(lambda: harness.agent.health == "half-open")
        assert await harness.problem() is None
        assert harness.agent.health == "up"


async def test_a_time_out_trips_it_although_a_late_answer_comes(tmp_path, wire):
    late = threading.Event()
    wire.replies = [stream(task("", "WORKING"), lambda: until(late.is_set), status("COMPLETED"))]
    wire.gate = lambda seen: b"CancelTask" in seen.body and error(-32002)
    breaker = {"failures": 1, "open_s": 600}
    async with governed(tmp_path, wire.url, breaker=breaker, timeout_s=1) as harness:
        await harness.agent.card()
        assert (await harness.problem())["slug"] == "agent-timeout"
        assert harness.agent.health == "open"
        await until(lambda: "CancelTask" in wire.methods)
        late.set()
        await until(lambda: '"kind":"late"' in harness.ledger)
        assert harness.agent.health == "open"


@pytest.mark.parametrize(
    "reply",
    [400, 403, 413, 429, error(-32602), error(-32603), task(state="FAILED"), HTMLResponse("?")],
)
async def test_what_a_callers_request_can_cause_does_not_trip_it(tmp_path, wire, reply):
    wire.replies = [reply]
    async with governed(tmp_path, wire.url, breaker={"failures": 1}, retry=ONCE) as harness:
        assert await harness.problem()
        assert harness.agent.health == "up"


async def test_a_cancel_does_not_trip_it_even_if_the_agent_then_breaks(tmp_path, wire):
    told = lambda: until(lambda: "CancelTask" in wire.methods)  # noqa: E731
    wire.replies = [stream(task("", "WORKING"), told, ConnectionError()), error(-32002)]
    async with governed(tmp_path, wire.url, breaker={"failures": 1}) as harness:
        run = asyncio.create_task(harness.problem())
        await until(lambda: wire.calls)
        harness.cancel()
        assert (await run)["slug"] == "run-cancelled"
        await until(lambda: harness.agent.health != "up")
        assert harness.agent.health == "down"
        wire.replies = [task()]
        assert await harness.problem() is None


class Clocked(Breaker):
    now = 0

    def __init__(self, failures):
        super().__init__("a", BreakerOptions(failures=failures, open_s=10), lambda: self.now)

    def see(self, *outcomes):
        for healthy in outcomes:
            self.report(self.admit(), healthy)
        return self.state


def test_only_failures_in_a_row_open_it():
    assert Clocked(2).see(False, True, False, True) == "closed"
    assert Clocked(2).see(False, None, False) == "open"
    assert Clocked(0).see(*[False] * 50) == "closed"


def test_one_probe_passes_in_each_interval():
    breaker = Clocked(1)
    breaker.see(False)
    for breaker.now in (10, 20):
        assert [breaker.admit() is not None for _ in range(3)] == [True, False, False]


def test_a_probe_that_shows_nothing_makes_way_for_the_next():
    breaker = Clocked(1)
    breaker.see(False)
    breaker.now = 10
    assert [breaker.see(outcome) for outcome in (None, False)] == ["half-open", "open"]


def test_a_probe_by_a_caller_who_failed_before_holds_nobody_up():
    breaker = Clocked(2)
    for caller in ("ada", "ada", "bob"):
        assert breaker.state == "closed"
        breaker.report(breaker.admit(), False, caller)
    assert breaker.state == "open"
    breaker.now = 10
    breaker.report(breaker.admit(), False, "ada")
    assert breaker.state == "half-open"


def test_calls_from_before_it_opened_neither_close_nor_reopen_it():
    breaker = Clocked(1)
    first, second = breaker.admit(), breaker.admit()
    breaker.see(False)
    breaker.report(first, True)
    assert breaker.state == "open" and breaker.outdated(second)
    breaker.now = 10
    breaker.see(True)
    breaker.report(second, False)
    assert breaker.state == "closed"
