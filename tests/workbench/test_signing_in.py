"""A served harness, and people who sign in at a real provider process."""

import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
import trustme
from a2a.client import A2ACardResolver
from pydantic import BaseModel
from support.doubles import serving
from support.issuer import issuer
from support.processes import Deployment, eventually, free_port

import dd_sdk
from dd_sdk import CallError, Client

CLIENT = "portal"
QUESTION = {"schema_class": "Question", "text": "hello"}


class Question(BaseModel):
    text: str


class Echo(dd_sdk.Grounded):
    text: str


@dd_sdk.agent("echo", grounding_mode="none")
def echo(question: Question, run: dd_sdk.Run) -> Echo:
    return Echo(text=question.text, grounded_on=[run.cite_input()])


@pytest.fixture(scope="module")
def provider():
    port = free_port()
    command = [sys.executable, "-m", "oidc_provider_mock", "--port", str(port)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    url = f"http://127.0.0.1:{port}"

    def up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/.well-known/openid-configuration").is_success

    try:
        eventually(up, timeout=90)
        yield url
    finally:
        process.kill()
        process.wait()


def sign_in(provider, sub, client=CLIENT, **claims):
    """The authorization-code flow, as a browser and an app go through it."""
    asked = {"client_id": client, "redirect_uri": "http://127.0.0.1/callback"}
    with httpx.Client(base_url=provider, timeout=60) as http:
        http.put(f"/users/{sub}", json=claims).raise_for_status()
        query = {**asked, "response_type": "code", "scope": "openid profile"}
        back = http.post("/oauth2/authorize", params=query, data={"sub": sub}).headers["location"]
        form = {**asked, "grant_type": "authorization_code", "code": httpx.URL(back).params["code"]}
        return http.post("/oauth2/token", data=form, auth=(client, "secret")).json()


@pytest.fixture(scope="module")
def heard():
    """Everything that the agent was sent."""
    return []


@pytest.fixture(scope="module")
def agent_url(heard):
    app = dd_sdk.asgi_app(echo)

    async def listening(scope, receive, send):
        async def received():
            heard.append(message := await receive())
            return message

        heard.append(scope.get("headers"))
        await app(scope, received, send)

    with serving(lambda url: listening) as url:
        yield url


@pytest.fixture(scope="module")
def harness(tmp_path_factory, provider, agent_url):
    folder, signing_in = tmp_path_factory.mktemp("oidc"), {"oidc_client_id": CLIENT}
    with Deployment(folder, {"echo": agent_url}, oidc_issuer=provider, **signing_in) as served:
        yield served


def test_a_run_acts_for_the_person_who_signed_in(harness, provider):
    token = sign_in(provider, "0000-0002-1825-0097", name="Josiah Carberry")["id_token"]
    with Client(harness.url, token) as client:
        result = client.call("echo", QUESTION)
    assert result.outcome.status == "succeeded"
    assert result.document["acting_for"] == {
        "principal_id": f"{provider}/0000-0002-1825-0097",
        "name": "Josiah Carberry",
        "principal_kind": "person",
        "assurance": "authenticated",
    }


@pytest.mark.parametrize("path", ["/a2a", "/agents/echo/a2a"])
@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer nonsense", "Basic YTpi"])
def test_a_missing_or_bad_token_gets_401_and_makes_no_run(harness, path, authorization):
    before = len(harness.entries())
    reply = httpx.post(harness.url + path, json={}, headers={"Authorization": authorization})
    assert reply.status_code == 401
    assert reply.headers["www-authenticate"].startswith("Bearer")
    assert reply.headers["content-type"] == "application/problem+json"
    assert reply.json()["type"] == "/problems/unauthenticated"
    assert len(harness.entries()) == before


@pytest.mark.parametrize(
    ("client_id", "kind", "reason"),
    [("another-app", "id_token", "audience"), (CLIENT, "access_token", "opaque")],
)
def test_the_providers_other_tokens_are_refused(harness, provider, client_id, kind, reason):
    token = sign_in(provider, "ada", client_id)[kind]
    with Client(harness.url, token) as client, pytest.raises(CallError, match=reason) as refused:
        client.call("echo", QUESTION)
    assert (refused.value.slug, refused.value.status) == ("unauthenticated", 401)


async def test_the_public_card_tells_a_stock_client_where_to_sign_in(harness, provider):
    async with httpx.AsyncClient(timeout=60) as http:
        card = await A2ACardResolver(http, harness.url).get_agent_card()
    (required,) = card.security_requirements
    (name,) = required.schemes
    discovery = card.security_schemes[name].open_id_connect_security_scheme.open_id_connect_url
    assert httpx.get(discovery).json()["issuer"] == provider


def test_tasks_and_idempotency_keys_belong_to_one_person(harness, provider):
    tokens = [sign_in(provider, name)["id_token"] for name in ("ada", "bob")]
    with Client(harness.url, tokens[0]) as ada, Client(harness.url, tokens[1]) as bob:
        hers = ada.call("echo", QUESTION, idempotency_key="k")
        assert ada.wait(hers.task_id).document == hers.document
        for attempt in (bob.wait, bob.cancel):
            with pytest.raises(CallError, match="task-not-found"):
                attempt(hers.task_id)
        assert bob.call("echo", QUESTION, idempotency_key="k").task_id != hers.task_id


def test_a_token_reaches_no_file_log_or_agent(harness, provider, heard):
    good, bad = (sign_in(provider, "carol", app)["id_token"] for app in (CLIENT, "another-app"))
    with Client(harness.url, good) as client:
        client.call("echo", QUESTION | {"text": "a-marker"})
    with Client(harness.url, bad) as client, pytest.raises(CallError) as refused:
        client.call("echo", QUESTION)
    stored = b""
    for file in harness.folder.rglob("*"):
        with suppress(IsADirectoryError, FileNotFoundError):
            stored += file.read_bytes()
    assert b"a-marker" in stored and "a-marker" in repr(heard)
    assert "carol" not in repr(heard)
    for part in (*good.split(".")[1:], *bad.split(".")[1:]):
        assert part.encode() not in stored
        assert part not in repr(heard) + str(refused.value)


def test_an_issuer_that_is_down_does_not_stop_start_up(tmp_path, agent_url):
    with issuer() as idp:
        idp.go_down()
        with (
            Deployment(tmp_path, {"echo": agent_url}, **idp.settings) as harness,
            Client(harness.url, lambda: idp.token("ada")) as client,
        ):
            with pytest.raises(CallError, match="issuer-unavailable") as refused:
                client.call("echo", QUESTION)
            error = refused.value
            assert (error.status, error.retryable, error.retry_after_s) == (503, True, 1)
            assert "the issuer's keys cannot be read" in harness.log


def test_check_trusts_a_private_ca_only_when_told_and_explains_a_token(tmp_path):
    ca, trusted, served = trustme.CA(), tmp_path / "ca.pem", tmp_path / "issuer.pem"
    ca.cert_pem.write_to_path(trusted)
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(served)
    with issuer(ssl_certfile=str(served)) as idp:
        deployment, expired = Deployment(tmp_path, **idp.settings), idp.token("ada", exp=1)
        untrusted = deployment.command("check", COLUMNS=400)
        told = deployment.command("check", "--token", expired, SSL_CERT_FILE=trusted, COLUMNS=400)
    assert "CERTIFICATE_VERIFY_FAILED" in untrusted.stdout
    assert "1 signing key" in told.stdout and "has expired" in told.stdout
    assert expired not in told.stdout + told.stderr
