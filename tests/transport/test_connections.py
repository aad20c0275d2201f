"""A connection that is slow, silent or too large is ended, and others are served meanwhile."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.issuer import issuer
from support.processes import Deployment, eventually
from support.watched import HTTP, SCRAPE_TOKEN, Scrape, call, envelope_in, hold, post
from support.wire_agent import WireAgent, task

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def peers():
    with issuer() as provider, WireAgent().serving() as wire:
        yield provider, wire


def serve(tmp_path_factory, peers, **settings):
    provider, wire = peers
    agents = {"agent": {"url": wire.url, "max_reply_bytes": 2**24}}
    settings |= {"metrics_token": SCRAPE_TOKEN, **provider.settings}
    with Deployment(tmp_path_factory.mktemp("c"), agents, **settings) as made:
        made.ada, made.wire = provider.headers("ada"), wire
        yield made
    assert "Traceback" not in made.log


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, peers):
    yield from serve(tmp_path_factory, peers, client_timeout_s=1)


@pytest.fixture(scope="module")
def small(tmp_path_factory, peers):
    limits = {"max_connections": 8, "max_body_bytes": 50_000, "max_reading_bytes": 100_000}
    yield from serve(tmp_path_factory, peers, client_timeout_s=600, **limits)


@pytest.fixture
def connect(peers):
    peers[1].reset()
    with ExitStack() as stack:

        def connected(harness, data=b""):
            peer = stack.enter_context(socket.socket())
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
            peer.settimeout(30)
            peer.connect(("127.0.0.1", int(harness.url.rpartition(":")[2])))
            peer.sendall(data)
            return peer

        yield connected


def head(length, headers=None):
    more = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
    fixed = "POST /a2a HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{fixed}Content-Length: {length}\r\n{more}\r\n".encode()


def until_closed(peer, dribble=b""):
    heard = b""
    try:
        for _ in range(600):
            if not select.select([peer], [], [], 0.05)[0]:
                peer.sendall(dribble)
            elif data := peer.recv(2**16):
                heard += data
            else:
                return heard
    except ConnectionError:
        return heard
    raise AssertionError("the connection stayed open")


def test_silent_and_dribbling_connections_are_ended_but_a_slow_agent_is_waited_for(
    impatient, connect
):
    released = hold(impatient.wire)
    with ThreadPoolExecutor(8) as pool:
        patient = pool.submit(post, impatient, call("agent"), impatient.ada)
        eventually(lambda: impatient.wire.calls)
        cases = [
            (b"", b"", b""),
            (HEALTH + b"\r\n", b"\r\n", b"200"),
            (HEALTH + b"X-Slow: ", b"a", b"408"),
            (head(9999, impatient.ada), b" ", b"408"),
            (head(9999), b" ", b"401"),
        ]
        heard = pool.map(lambda case: until_closed(connect(impatient, case[0]), case[1]), cases)
        try:
            assert [(h[9:12], h.count(b"HTTP/1.1")) for h in heard] == [
                (status, bool(status)) for *_, status in cases
            ]
        finally:
            released.set()
        assert envelope_in(patient.result())["outcome"]["status"] == "succeeded"


def test_a_reply_or_a_stream_that_is_never_read_is_dropped(impatient, connect):
    impatient.wire.replies = [task("word " * 1_600_000)]
    for method in ("SendMessage", "SendStreamingMessage"):
        body = json.dumps(call("agent", method=method)).encode()
        connect(impatient, head(len(body), impatient.ada) + body)
    eventually(
        lambda: Scrape(impatient)("dd_connections_dropped_total", reason="unread-reply") == 2
    )


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (HEALTH + b"X: " + b"a" * 60_000 + b"\r\nConnection: close\r\n\r\n", b"200"),
        (HEALTH + b"X: " + b"a" * 70_000 + b"\r\n\r\n", b"431"),
        (HEALTH + b"X: " + b"a" * 1_000_000, b"431"),
        (HEALTH + b"X: a\r\n" * 200, b"431"),
        (b"GET /" + b"a" * 70_000, b"431"),
        (b"hello\r\n\r\n", b"400"),
    ],
    ids=["large", "too-large", "endless", "too-many", "long-url", "not-http"],
)
def test_a_head_has_a_limit(small, connect, sent, status):
    assert until_closed(connect(small, sent))[9:12] == status


def test_a_refused_body_is_not_read_for_ever(small, connect):
    peer = connect(small, head(2**40))
    assert peer.recv(12) == b"HTTP/1.1 401"
    with pytest.raises(ConnectionError):
        for _ in range(128):
            peer.sendall(bytes(2**20))


def test_a_client_that_sends_too_much_before_it_reads_still_gets_its_answer(small):
    assert post(small, call("agent", "a" * 8_000_000), small.ada).status_code == 413


def test_pipelined_requests_are_not_queued(small, connect):
    heard = until_closed(connect(small, (HEALTH + b"\r\n") * 500))
    assert heard.count(b"HTTP/1.1 200") == 1 and b"connection: close" in heard


def test_idle_connections_make_room_for_a_caller(small, connect):
    idle = [connect(small) for _ in range(24)]
    assert envelope_in(post(small, call("agent"), small.ada))["outcome"]["status"] == "succeeded"
    assert b"retry-after: 1" in until_closed(idle[0])
    assert Scrape(small)("dd_connections") <= 8


def test_when_every_connection_is_at_work_the_next_is_told_to_come_back(small):
    released = hold(small.wire.reset())
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(post, small, call("agent"), small.ada) for _ in range(8)]
        try:
            eventually(lambda: len(small.wire.calls) == 8)
            reply = HTTP.get(f"{small.url}/healthz")
        finally:
            released.set()
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert [c.result().status_code for c in calls] == [200] * 8


def test_unfinished_bodies_share_one_limit_and_the_oldest_goes(small, connect):
    unfinished = [connect(small, head(50_000, small.ada) + b" " * 40_000) for _ in range(3)]
    (dropped,), _, _ = select.select(unfinished, [], [], 30)
    assert b"too many requests at once" in until_closed(dropped)
    assert post(small, call("agent", "a " * 20_000), small.ada).status_code == 200
