"""Whatever an agent answers, the run ends clearly; and a request is repeated only where safe."""

import asyncio
import gzip
import json
import time
from email.utils import formatdate

import pytest
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    RedirectResponse,
    Response,
    StreamingResponse,
)
from support import wire_agent
from support.wire_agent import chunk, error, framed, governed, never, status, stream, task, until

from dd_harness.base.retry import retry_after

served, wire = wire_agent.served, wire_agent.wire

GOOD = json.dumps(framed(task())).encode()
WORKING = task("", "WORKING")
BROKEN = ConnectionError("the double hangs up")


def endless(piece, media_type, pause=0):
    async def pieces():
        for _ in range(100_000):
            yield piece
            await asyncio.sleep(pause)

    return lambda seen: StreamingResponse(pieces(), media_type=media_type)


def busy(http, retry_after):
    return Response(status_code=http, headers={"Retry-After": retry_after})


RUBBISH = {
    "html": (HTMLResponse("<html>their words</html>"), "not JSON"),
    "empty": (Response(b""), "not JSON"),
    "truncated": (Response(GOOD[:-9]), "not JSON"),
    "not utf-8": (Response(GOOD.replace(b"answer", b"\xff")), "not UTF-8"),
    "nan": (Response(GOOD.replace(b'"answer"', b"NaN")), "NaN"),
    "duplicate": (Response(b'{"their words": 1, "their words": 2}'), "duplicate key"),
    "surrogate": (Response(GOOD.replace(b"answer", rb"\ud800")), "lone surrogate"),
    "deep": (Response(b"[" * 20_000), "nesting"),
    "not rpc": (JSONResponse({"their words": 1}), "not a JSON-RPC response"),
    "null": (JSONResponse(framed(None)), "must be an object"),
    "odd state": (task(state="their words"), "not a task state"),
    "odd error": (JSONResponse({"error": "their words"}), "not a JSON-RPC response"),
    "gzip": (Response(gzip.compress(GOOD), headers={"Content-Encoding": "gzip"}), "compressed"),
    "redirect": (RedirectResponse("/elsewhere"), "redirects are not followed"),
    "too large": (task("x" * 40_000), "over the cap of 32768 bytes"),
    "endless body": (endless(b" " * 4096, "application/json"), "over the cap"),
    "endless line": (endless(b"x" * 4096, "text/event-stream"), "over the cap"),
    "endless comments": (endless(b": ping\n\n" * 500, "text/event-stream"), "over the cap"),
    "empty stream": (stream(), "ended before its task"),
    "stream ends early": (stream(WORKING), "ended before its task"),
    "rubbish event": (stream(WORKING, b"data: their words\n\n"), "not JSON"),
    "500": (HTMLResponse("their words", 500), "HTTP 500"),
    "404": (404, "HTTP 404"),
    "error in a 500": (error(-32603, "their words", 500), "error -32603"),
}


@pytest.mark.parametrize(("reply", "said"), RUBBISH.values(), ids=RUBBISH)
async def test_rubbish_fails_the_run_clearly_and_is_not_sent_for_again(
    tmp_path, wire, caplog, reply, said
):
    wire.replies = [reply]
    async with governed(tmp_path, wire.url, max_reply_bytes=2**15, idempotent=True) as harness:
        problem = await harness.problem()
        assert problem["slug"] == "agent-error" and said in problem["detail"]
        assert "their words" not in str(problem)
        assert wire.methods.count("SendStreamingMessage") == 1
        wire.replies = [task()]
        assert await harness.problem() is None
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize(
    "reply",
    [never, endless(b" ", "application/json", 0.01), endless(b":\n\n", "text/event-stream", 0.01)],
    ids=["silence", "dribble", "keep-alives"],
)
async def test_one_deadline_covers_the_whole_reply(tmp_path, wire, reply):
    wire.replies = [reply]
    async with governed(tmp_path, wire.url, timeout_s=0.2) as harness:
        await harness.agent.card()
        problem = await harness.problem()
    assert (problem["slug"], problem["effect"]) == ("agent-timeout", "unknown")


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
async def test_a_stream_reads_the_same_however_it_is_framed(tmp_path, wire, end):
    lines = [
        b"data:" + line for line in json.dumps(framed(task("é")), indent=1).encode().split(b"\n")
    ]
    raw = b"\xef\xbb\xbf" + end.join([lines[0], b": note", b"id: 1", *lines[1:], b"", b""])
    wire.replies = [stream(*(raw[at : at + 7] for at in range(0, len(raw), 7)))]
    async with governed(tmp_path, wire.url) as harness:
        assert (await harness.view()).output.parts == [{"text": "é"}]


@pytest.mark.parametrize("refusal", [429, 503, error(-32603, http=503)])
async def test_a_refusal_is_retried_with_the_same_message(tmp_path, wire, refusal):
    wire.replies = [refusal, refusal, task()]
    async with governed(tmp_path, wire.url) as harness:
        assert await harness.problem() is None
    assert len(wire.calls) == 3 and len({seen.body for seen in wire.calls}) == 1


@pytest.mark.parametrize("attempts", [1, 4])
async def test_retries_are_bounded(tmp_path, wire, attempts):
    wire.replies = [503]
    retry = {"attempts": attempts, "first_wait_s": 0}
    async with governed(tmp_path, wire.url, retry=retry) as harness:
        problem = await harness.problem()
    assert problem["slug"] == "agent-unavailable" and "effect" not in problem
    assert len(wire.calls) == attempts


@pytest.mark.parametrize("lost", [502, 504, stream(b": hello\n\n", BROKEN)])
async def test_what_may_have_acted_is_repeated_only_for_an_idempotent_agent(tmp_path, wire, lost):
    wire.replies = [lost, lost, task()]
    async with governed(tmp_path, wire.url) as harness:
        assert (await harness.problem())["effect"] == "unknown"
        assert len(wire.calls) == 1
    async with governed(tmp_path, wire.url, idempotent=True) as harness:
        assert await harness.problem() is None
        assert len(wire.calls) == 3


async def test_a_later_refusal_does_not_hide_that_the_agent_may_have_acted(tmp_path, wire):
    wire.replies = [502, 503]
    async with governed(tmp_path, wire.url, idempotent=True) as harness:
        assert (await harness.problem())["effect"] == "unknown"


async def test_a_stream_that_breaks_after_an_event_is_not_repeated(tmp_path, wire):
    async with governed(tmp_path, wire.url, idempotent=True) as harness:

        async def heard():
            await until(
                lambda: any(r.releasing for r in [*harness.conductor.parts.live.runs.values()])
            )

        wire.replies = [stream(WORKING, chunk("one"), heard, BROKEN), task()]
        assert (await harness.problem(early=True))["slug"] == "agent-unavailable"
    assert wire.methods.count("SendStreamingMessage") == 1


async def test_a_failed_poll_is_repeated_but_its_message_is_not(tmp_path, wire):
    wire.card = {"capabilities": {}}
    wire.replies = [WORKING, 502, task()["task"], WORKING, 503]
    async with governed(tmp_path, wire.url) as harness:
        assert await harness.problem() is None
        assert wire.methods == ["SendMessage", "GetTask", "GetTask"]
        assert (await harness.problem())["effect"] == "unknown"


async def test_retry_after_is_waited_out(tmp_path, wire):
    times = []
    wire.gate = lambda seen: times.append(time.monotonic())
    wire.replies = [busy(429, "0.3"), task()]
    async with governed(tmp_path, wire.url) as harness:
        assert await harness.problem() is None
    assert times[-1] - times[-2] >= 0.29


@pytest.mark.parametrize(
    "asked", ["3600", formatdate(time.time() + 86400, usegmt=True)], ids=["seconds", "date"]
)
async def test_a_retry_after_past_the_deadline_fails_at_once(tmp_path, wire, asked):
    wire.replies = [busy(503, asked), task()]
    async with governed(tmp_path, wire.url) as harness:
        assert (await harness.problem())["slug"] == "agent-unavailable"
    assert len(wire.calls) == 1


@pytest.mark.parametrize(
    ("asked", "seconds"),
    [
        ("120", 120),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 7),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 7),
        ("Sun Nov  6 08:49:37 1994", 7),
        ("Sat, 05 Nov 1994 08:49:37 GMT", 0),
        *((rubbish, None) for rubbish in ("", "-1", "nan", "soon", "²", "1.2.3")),
    ],
)
def test_retry_after_is_seconds_or_a_date_by_the_servers_clock(asked, seconds):
    assert retry_after({"retry-after": asked, "date": "Sun, 06 Nov 1994 08:49:30 GMT"}) == seconds


async def test_a_call_cancelled_while_it_waits_is_never_sent(tmp_path, wire):
    wire.replies = [busy(503, "0.3"), task()]
    async with governed(tmp_path, wire.url) as harness:
        wire.gate = lambda seen: wire.calls and loop.call_soon_threadsafe(harness.cancel) and None
        loop = asyncio.get_running_loop()
        assert (await harness.problem())["slug"] == "run-cancelled"
        await asyncio.sleep(0.4)
    assert len(wire.calls) == 1


async def test_a_stream_that_stays_open_after_its_task_ends_does_not_hold_the_run(tmp_path, wire):
    wire.replies = [stream(WORKING, chunk("one"), status("COMPLETED"), never)]
    async with governed(tmp_path, wire.url) as harness:
        assert (await harness.view()).output.parts == [{"text": "one"}]
