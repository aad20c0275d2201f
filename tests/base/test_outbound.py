"""Outgoing HTTP, against a server that says exactly the bytes that it is given."""

import asyncio
from contextlib import aclosing, asynccontextmanager, closing
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from aiohttp.http import StreamWriter

from dd_harness.base import http

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
HANG_UP = b""


@asynccontextmanager
async def answering(*replies, close=False):
    """Gives each request's head the next reply, and reads no body."""
    left, writers = list(replies), []
    seen = SimpleNamespace(heads=[], connections=writers)

    async def serve(reader, writer):
        writers.append(writer)
        try:
            while left:
                seen.heads.append(await reader.readuntil(b"\r\n\r\n"))
                writer.write(reply := left.pop(0))
                if close or reply == HANG_UP:
                    writer.close()
                    return
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError, ConnectionError):
            return

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    seen.host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        async with aclosing(http.Client(proxied=False)) as seen.pool, asyncio.timeout(60):
            yield seen
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()


async def ask(seen, method="POST", headers=None, body=None, url="http://{}/"):
    async with seen.pool.exchange(method, url.format(seen.host), headers, body) as reply:
        return reply.status_code, await http.read(reply, 100)


async def test_a_request_says_only_what_it_must():
    async with answering(OK) as seen:
        await ask(seen, headers={"X-A": "1"}, body=b"abc", url="http://u:p@{}/a b?q=%2F#f")
    first, *headers = seen.heads[0].decode().strip().split("\r\n")
    assert first == "POST /a%20b?q=%2F HTTP/1.1"
    assert dict(header.split(": ") for header in headers) == {
        "Host": seen.host,
        "Authorization": "Basic dTpw",
        "User-Agent": f"dd-harness/{version('dd-harness')}",
        "Accept-Encoding": "identity",
        "X-A": "1",
        "Content-Length": "3",
    }


async def test_a_connection_is_used_again_and_keeps_no_header():
    async with answering(OK, OK) as seen:
        assert await ask(seen, headers={"X-Secret": "1"}) == await ask(seen) == (200, b"ok")
    assert len(seen.connections) == 1
    assert b"X-Secret" not in seen.heads[1]


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK,
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n",
    ],
    ids=["after a hint", "until the end", "in chunks"],
)
async def test_each_framing_of_a_reply_is_read(reply):
    async with answering(reply, close=True) as seen:
        assert await ask(seen) == (200, b"ok")


@pytest.mark.parametrize(
    ("reply", "said"),
    [(b"secret rubbish\r\n\r\n", "what it sends is not HTTP"), (OK[:-1], "before its reply ended")],
)
async def test_a_broken_reply_is_a_network_error_that_quotes_nothing(reply, said):
    async with answering(reply, close=True) as seen:
        with pytest.raises(http.NETWORK_ERRORS) as raised:
            await ask(seen)
    assert http.describe(raised.value).endswith(said)
    assert not http.never_sent(raised.value)


async def test_a_connection_with_half_a_reply_is_not_used_again():
    async with answering(OK[:-1], OK) as seen:
        async with seen.pool.exchange("POST", f"http://{seen.host}/"):
            pass
        assert await ask(seen) == (200, b"ok")
    assert len(seen.connections) == 2


async def test_a_refusal_is_heard_before_a_large_body_is_sent():
    async with answering(OK.replace(b"200", b"413")) as seen:
        assert await ask(seen, body=bytes(2**25)) == (413, b"ok")


@pytest.mark.parametrize("size", [200_000, 3 * 2**20])
async def test_a_large_body_is_one_write_so_that_no_early_refusal_is_lost(size, monkeypatch):
    writes, write = [], StreamWriter.write
    monkeypatch.setattr(StreamWriter, "write", lambda *a: writes.append(len(a[1])) or write(*a))
    async with answering(OK) as seen:
        assert await ask(seen, body=b"x" * size) == (200, b"ok")
    assert writes == [size]
    assert f"Content-Length: {size}".encode() in seen.heads[0]


async def test_only_a_request_that_changes_nothing_is_sent_again_by_itself():
    async with answering(HANG_UP, OK, HANG_UP, OK) as seen:
        assert await ask(seen, "GET") == (200, b"ok")
        with pytest.raises(http.NETWORK_ERRORS):
            await ask(seen, "POST")
    assert len(seen.heads) == 3


async def test_a_header_cannot_begin_another():
    async with answering(OK) as seen:
        with pytest.raises(ValueError, match=r"(?i)header"):
            await ask(seen, headers={"X-A": "1\r\nX-B: 2"})
    assert seen.heads == []


async def test_a_request_whose_tls_handshake_fails_was_never_sent():
    server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0)
    url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
    async with server, aclosing(http.Client(proxied=False)) as pool:
        with pytest.raises(http.NETWORK_ERRORS) as raised:
            await pool.send("POST", url)
    assert http.never_sent(raised.value)


async def test_a_reply_that_nobody_asked_for_is_not_given_to_the_next_request():
    async with answering(OK, OK, OK) as first, answering(OK) as second:
        await ask(first)
        first.connections[0].write(OK.replace(b"ok", b"no"))
        await ask(second)  # a whole exchange later, that has arrived
        assert await ask(first) == (200, b"ok")
    assert len(first.connections) == 2


async def test_a_request_that_is_given_up_is_sent_no_further():
    size, accepted = 2**25, asyncio.Queue()
    server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
    async with server, aclosing(http.Client(proxied=False)) as pool, asyncio.timeout(60):
        sending = asyncio.create_task(pool.send("POST", url, body=bytes(size)))
        reader, writer = await accepted.get()
        await reader.readuntil(b"\r\n\r\n")
        sending.cancel()
        await asyncio.wait([sending])
        with closing(writer), pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
            await reader.readexactly(size)
