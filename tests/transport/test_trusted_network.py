"""With no issuer, the configured principal's roles stay on the server's own machine."""

import httpx
import pytest
from starlette.responses import Response
from support.parts import make_conductor
from support.processes import Deployment, command
from support.wire_agent import WireAgent

from dd_harness import Settings
from dd_harness.domain.principal import Asserted
from dd_harness.server import build_app
from dd_harness.testing import PERMISSIVE, TEST_PRINCIPAL
from dd_harness.transport.http import Site
from dd_harness.transport.listener import OwnSiteOnly
from dd_harness.transport.local_access import MarkRemote

ROLES = ("admin", "auditor", "publisher", "steward")
MINE = {"roles": {role: ["urn:test:researcher"] for role in ROLES}}
ONLY_ADMINS = {"id": "a", "when": "!('admin' in principal.roles)", "then": "deny", "reason": "No."}
MESSAGE = {"schema_class": "Message", "message_text": "hello"}


@pytest.fixture(scope="module")
def trusting(tmp_path_factory):
    with WireAgent().serving() as agent:
        profile = MINE | {"rules": [ONLY_ADMINS]}
        folder = tmp_path_factory.mktemp("trusting")
        with Deployment(folder, {"agent": agent.url}, profile=profile, trusted_network=True) as one:
            yield one


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_listening_beyond_loopback_needs_an_issuer_or_a_trusted_network(tmp_path, host):
    deployment = Deployment(tmp_path)
    done = deployment.command("serve", "--host", host, "--port", "0")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "trusted_network" in done.stderr and "oidc_issuer" in done.stderr
    assert not deployment.runs.exists()


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "X-Real-IP", "Via"])
def test_a_caller_through_a_proxy_holds_no_role_on_routes_or_in_rules(trusting, header):
    passed = {header: "127.0.0.1"}
    assert httpx.get(f"{trusting.url}/whoami").json()["roles"] == list(ROLES)
    assert httpx.get(f"{trusting.url}/whoami", headers=passed).json()["roles"] == []
    for path in ("erase", "rotate-key", "reload"):
        refused = httpx.post(f"{trusting.url}/admin/{path}", json={}, headers=passed)
        assert refused.status_code == 403 and "through a proxy" in refused.json()["detail"]
    assert trusting.envelope("agent", MESSAGE)["outcome"]["status"] == "succeeded"
    denied = trusting.envelope("agent", MESSAGE, headers=passed)
    assert denied["problem"]["type"].endswith("policy-denied")


@pytest.mark.parametrize(
    ("peer", "host", "roles"),
    [
        ("127.0.0.1", "localhost", ["admin"]),
        ("::1", "[::1]", ["admin"]),
        ("192.0.2.7", "localhost", []),
        ("127.0.0.1", "gw.example", []),
    ],
)
async def test_both_the_peer_and_the_name_it_asks_for_must_be_local(tmp_path, peer, host, roles):
    profile = {**PERMISSIVE, "roles": {"admin": [TEST_PRINCIPAL.id]}}
    async with make_conductor(tmp_path, profile=profile) as conductor:
        settings = Settings(runs=tmp_path)
        app = build_app(Site(conductor.parts, Asserted(TEST_PRINCIPAL), "http://h", settings))
        transport = httpx.ASGITransport(MarkRemote(app, settings), client=(peer, 1))
        async with httpx.AsyncClient(transport=transport) as client:
            assert (await client.get(f"http://{host}/whoami")).json()["roles"] == roles


def test_behind_a_proxy_that_adds_no_header_only_the_deployment_s_commands_hold_roles(tmp_path):
    with Deployment(tmp_path, profile=MINE, harness_url="https://gw.example/ai") as deployment:
        guessed = {"Authorization": f"Bearer {'0' * 32}"}
        assert httpx.get(f"{deployment.url}/whoami", headers=guessed).json()["roles"] == []
        elsewhere = command("store", "rotate-key", "--url", deployment.url)
        assert elsewhere.returncode == 2 and "403" in elsewhere.stderr
        here = deployment.command("store", "rotate-key")
        assert here.returncode == 0, here.stderr
    assert "unauthenticated and https://gw.example/ai" in deployment.log


@pytest.mark.parametrize(
    ("host", "signed_in", "status"),
    [
        ("192.0.2.7:8100", False, 200),
        ("gw.example", False, 200),
        ("a.example", False, 403),
        ("a.example", True, 200),
    ],
)
async def test_beyond_loopback_with_no_issuer_a_stranger_s_name_is_refused(host, signed_in, status):
    app = OwnSiteOnly(Response(), ["https://gw.example"], loopback=False, signed_in=signed_in)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        assert (await client.get(f"http://{host}/runs")).status_code == status
