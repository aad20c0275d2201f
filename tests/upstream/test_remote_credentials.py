"""The harness's credentials reach the agent and nobody else; a caller's reach no agent."""

import asyncio
import base64
import json
import ssl
from urllib.parse import parse_qs, unquote

import pytest
import trustme
from starlette.responses import JSONResponse, RedirectResponse, Response
from support import wire_agent
from support.wire_agent import WireAgent, chunk, error, governed, status, stream, task

from dd_harness.domain.events import AgentFailed

served, wire = wire_agent.served, wire_agent.wire

SECRET = "k3y/0f+the.harness-9f8e7d6c5b4a"
BEARER = {"bearer": {"env": "AGENT_TOKEN"}}


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("AGENT_TOKEN", SECRET)


def needing(header, value):
    return lambda seen: seen.headers.get(header) != value and 401


@pytest.mark.parametrize(
    ("auth", "header", "value"),
    [
        (BEARER, "authorization", f"Bearer {SECRET}"),
        ({"api_key": {"env": "AGENT_TOKEN"}}, "x-api-key", SECRET),
        ({"api_key": {"env": "AGENT_TOKEN", "header": "api-key"}}, "api-key", SECRET),
    ],
)
async def test_credentials_go_with_the_card_the_call_and_the_cancel(
    tmp_path, wire, auth, header, value
):
    wire.gate = needing(header, value)
    async with governed(tmp_path, wire.url, auth=auth) as harness:
        assert await harness.problem() is None
        await harness.agent.cancel("t")
    assert [seen.headers[header] for seen in wire.fetches + wire.calls] == [value] * 3


@pytest.mark.parametrize(
    "saved",
    [
        f"{SECRET}\n".encode(),
        f"{SECRET} \r\n\r\n".encode("utf-8-sig"),
        f"{SECRET}\r\n".encode("utf-16"),
        f"Bearer {SECRET}".encode(),
    ],
    ids=["echo", "notepad", "powershell", "with its scheme"],
)
async def test_a_secret_file_reads_the_same_however_it_was_saved(tmp_path, wire, saved):
    (file := tmp_path / "token").write_bytes(saved)
    wire.gate = needing("authorization", f"Bearer {SECRET}")
    async with governed(tmp_path, wire.url, auth={"bearer": {"file": file}}) as harness:
        assert await harness.problem() is None


async def test_a_rotated_file_is_used_as_soon_as_the_old_secret_is_refused(tmp_path, wire):
    (file := tmp_path / "token").write_text("the-old-secret")
    async with governed(tmp_path, wire.url, auth={"bearer": {"file": file}}) as harness:
        await harness.view()
        file.write_text(SECRET)
        wire.gate = needing("authorization", f"Bearer {SECRET}")
        wire.replies = [task(f"the-old-secret {SECRET}")]
        assert (await harness.view()).output.parts == [
            {"text": "[secret removed] [secret removed]"}
        ]


async def test_a_refused_secret_is_not_sent_again(tmp_path, wire):
    wire.replies = [401]
    async with governed(tmp_path, wire.url, auth=BEARER) as harness:
        assert "does not accept the harness's credentials" in (await harness.problem())["detail"]
    assert len(wire.calls) == 1


ESCAPED = json.dumps({"detail": SECRET}).replace("k", "\\u006b").replace("/", "\\/")
PADDED = "x" * 65 + SECRET
ECHOES = {
    "answer": task(f"you sent Bearer {SECRET}"),
    "pieces": stream(*map(chunk, (SECRET[:9], SECRET[9:20], SECRET[20:])), status("COMPLETED")),
    "error": error(-32602, f"bad token {SECRET}"),
    "error, cut short": error(-32602, "x" * 1985 + SECRET),
    "http error": Response("x" * 285 + SECRET, 500),
    "escaped": Response(ESCAPED, 403),
    "redirect": RedirectResponse(f"/login?token={SECRET}"),
    "duplicate key": Response(f'{{"{PADDED}": 1, "{PADDED}": 2}}'),
}


@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
async def test_an_echoed_secret_reaches_no_caller_ledger_or_log(tmp_path, wire, caplog, echo):
    caplog.set_level("DEBUG")
    wire.replies, wire.card = [echo], {"version": SECRET}
    async with governed(tmp_path, wire.url, auth=BEARER) as harness:
        view = await harness.view(early=True)
        everywhere = f"{view.document} {view.output} {harness.ledger} {caplog.text}"
    assert "[secret removed]" in everywhere
    assert not [at for at in range(len(SECRET) - 9) if SECRET[at : at + 10] in everywhere]


@pytest.fixture(scope="module")
def issuing():
    with WireAgent().serving() as issuer:
        yield issuer


@pytest.fixture
def issuer(issuing):
    issuing.reset().replies = [lambda seen: token(f"access-token-{len(issuing.calls)}")]
    return issuing


def token(value, expires_in="3600"):
    return JSONResponse({"access_token": value, "token_type": "Bearer", "expires_in": expires_in})


def oauth(issuer, **keys):
    client = {"client_id": "harness", "client_secret": {"env": "AGENT_TOKEN"}}
    return {"oauth": {"token_url": f"{issuer.url}/token", **client, **keys}}


async def test_one_token_serves_many_calls_and_is_scrubbed(tmp_path, wire, issuer):
    wire.gate = needing("authorization", "Bearer access-token-1")
    wire.replies = [task("got access-token-1")]
    auth = oauth(issuer, scopes=["read", "ask"], audience="agents")
    async with governed(tmp_path, wire.url, auth=auth) as harness:
        for view in await asyncio.gather(*(harness.view() for _ in range(5))):
            assert view.output.parts == [{"text": "got [secret removed]"}]
    (asked,) = issuer.calls
    form = {"grant_type": ["client_credentials"], "scope": ["read ask"], "audience": ["agents"]}
    assert parse_qs(asked.body.decode()) == form
    basic = base64.b64decode(asked.headers["authorization"].removeprefix("Basic ")).decode()
    assert unquote(basic) == f"harness:{SECRET}"


async def test_the_client_secret_can_go_in_the_form(tmp_path, wire, issuer):
    auth = oauth(issuer, method="client_secret_post")
    async with governed(tmp_path, wire.url, auth=auth) as harness:
        assert await harness.problem() is None
    assert parse_qs(issuer.calls[0].body.decode())["client_secret"] == [SECRET]
    assert "authorization" not in issuer.calls[0].headers


async def test_an_expired_token_is_not_sent(tmp_path, wire, issuer):
    issuer.replies = [token("short-lived", 0.05), token("long-lived")]
    async with governed(tmp_path, wire.url, auth=oauth(issuer)) as harness:
        await harness.agent.card()
        await asyncio.sleep(0.06)
        await harness.view()
    assert [seen.headers["authorization"] for seen in wire.calls] == ["Bearer long-lived"]


async def test_a_revoked_token_is_replaced_but_not_for_every_call(tmp_path, wire, issuer):
    async with governed(tmp_path, wire.url, auth=oauth(issuer)) as harness:
        await harness.view()
        wire.gate = needing("authorization", "Bearer access-token-2")
        assert await harness.problem() is None
        wire.gate = lambda seen: 401
        assert all(await asyncio.gather(*(harness.problem() for _ in range(5))))
    assert len(issuer.calls) <= 3


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (JSONResponse({"error": "invalid_client", "x": SECRET}, 401), "HTTP 401 (invalid_client)"),
        (JSONResponse({"error": [SECRET]}, 400), "HTTP 400"),
        (Response("<html>"), "no access_token"),
        (token("two\r\nlines"), "no access_token"),
    ],
)
async def test_without_a_token_the_agent_is_not_called(tmp_path, wire, issuer, reply, said):
    issuer.replies = [reply]
    async with governed(tmp_path, wire.url, auth=oauth(issuer)) as harness:
        assert (await harness.problem())["slug"] == "agent-unavailable"
        assert said in harness.ledger and SECRET not in harness.ledger
    assert not wire.fetches and not wire.calls


async def test_a_private_authority_and_a_client_certificate(tmp_path):
    authority, pem = trustme.CA(), lambda name: tmp_path / f"{name}.pem"
    client = authority.issue_cert("harness.example")
    authority.cert_pem.write_to_path(pem("ca"))
    trustme.CA().cert_pem.write_to_path(pem("stranger"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem("server"))
    client.cert_chain_pems[0].write_to_path(pem("cert"))
    client.private_key_pem.write_to_path(pem("key"))
    own = {"cert": pem("cert"), "key": pem("key")}
    server = {"ssl_certfile": pem("server"), "ssl_ca_certs": pem("ca")}
    with WireAgent().serving(ssl_cert_reqs=ssl.CERT_REQUIRED, **server) as agent:
        for tls, said in (
            (own, "not trusted"),
            ({"ca": pem("stranger"), **own}, "not trusted"),
            ({"ca": pem("ca")}, "cannot be read"),
        ):
            async with governed(tmp_path / "runs", agent.url, tls=tls) as harness:
                with pytest.raises(AgentFailed) as failed:
                    await harness.agent.card()
                assert said in failed.value.failure.found["error"]
        assert not agent.fetches
        async with governed(tmp_path / "runs", agent.url, tls={"ca": pem("ca"), **own}) as harness:
            assert await harness.problem() is None


async def test_the_callers_headers_go_with_the_cancellation_of_their_task(tmp_path, wire):
    wire.replies = [task(state="INPUT_REQUIRED")]
    async with governed(tmp_path, wire.url, forward_headers=["X-Tenant"]) as harness:
        await harness.view(headers={"X-Tenant": "physics"})
        await harness.agent.cancel("t")
    assert [seen.headers["x-tenant"] for seen in wire.calls] == ["physics"] * 2
