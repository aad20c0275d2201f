"""Proxy variables, webhooks' retries and client credentials, against servers on loopback."""

import base64
import os
from contextlib import aclosing

import pytest

from dd_harness.base import http, webhooks
from dd_harness.upstream.oauth import code_challenge, form_request

from .test_outbound import OK, answering


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def elsewhere(monkeypatch):
    """Loopback stands for another host."""
    monkeypatch.setattr(http, "is_loopback", lambda host: False)


async def get(url, proxied=True):
    async with aclosing(http.Client(proxied=proxied)) as client, client.exchange("GET", url):
        pass


@pytest.mark.parametrize("form", ["http://me:pass%40word@{}", "me:pass%40word@{}"])
async def test_a_request_goes_through_the_proxy_with_its_password(form, elsewhere, monkeypatch):
    async with answering(OK) as proxy, answering(OK) as server:
        monkeypatch.setenv("HTTP_PROXY", form.format(proxy.host))
        await get(f"http://{server.host}/keys")
    assert server.heads == []
    assert proxy.heads[0].startswith(f"GET http://{server.host}/keys ".encode())
    assert b"Proxy-Authorization: Basic " + base64.b64encode(b"me:pass@word") in proxy.heads[0]


@pytest.mark.parametrize("why", ["local", "listed", "loopback"])
async def test_a_request_goes_round_the_proxy(why, request, monkeypatch):
    if why != "loopback":
        request.getfixturevalue("elsewhere")
    monkeypatch.setenv("NO_PROXY", "example.org, 127.0.0.1" if why == "listed" else "example.org")
    async with answering(OK) as proxy, answering(OK) as server:
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.host}")
        await get(f"http://{server.host}/", proxied=why != "local")
    assert (len(proxy.heads), len(server.heads)) == (0, 1)


async def test_a_request_that_the_proxy_refuses_was_never_sent(elsewhere, monkeypatch):
    async with answering(OK.replace(b"200", b"407")) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hush@{proxy.host}")
        with pytest.raises(http.NETWORK_ERRORS) as raised:
            await get(f"https://{proxy.host}/")
    assert http.never_sent(raised.value)
    assert http.describe(raised.value) == "the proxy answers HTTP 407"


async def test_no_cookie_is_kept():
    async with answering(OK.replace(b"OK\r\n", b"OK\r\nset-cookie: a=b\r\n"), OK) as seen:
        for _ in range(2):
            async with seen.pool.exchange("GET", f"http://localhost:{seen.host.split(':')[1]}/"):
                pass
    assert b"a=b" not in seen.heads[1]


@pytest.mark.parametrize(("asked", "waits", "cause"), [(7, [7], None), (3600, [], "HTTP 429")])
async def test_a_webhook_is_left_alone_for_as_long_as_it_asks(asked, waits, cause, monkeypatch):
    async def sleep(seconds):
        slept.append(seconds)

    async def post():
        return webhooks.Post(f"http://{seen.host}/", {}, b"")

    slept, sender = [], webhooks.Sender()
    async with answering(OK.replace(b"200 OK", b"429 No\r\nretry-after: %d" % asked), OK) as seen:
        with monkeypatch.context() as patch:
            patch.setattr(webhooks.asyncio, "sleep", sleep)
            assert await sender.deliver(post) == cause
        await sender.close()
    assert (slept, len(seen.heads)) == (waits, len(waits) + 1)


def test_basic_client_credentials_are_form_encoded():
    headers, body = form_request("urn:app", "ab+cd é", "client_secret_basic", {"code": "c"})
    pair = base64.b64decode(headers["Authorization"].removeprefix("Basic "))
    assert (pair, body) == (b"urn%3Aapp:ab%2Bcd+%C3%A9", b"code=c")


def test_the_code_challenge_is_that_of_rfc_7636():
    verifier = "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk"
    assert code_challenge(verifier) == "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM"
