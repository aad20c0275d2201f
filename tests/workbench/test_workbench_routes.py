"""What the workbench asks of the server, with no browser."""

import re
import subprocess
import sys
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from support.accounts import ISC, MIT
from support.doubles import serving
from support.issuer import Issuer
from support.processes import ROOT, Deployment
from support.wire_agent import WireAgent, task
from support.workbench import with_workbench

from dd_harness import Settings
from dd_harness.transport import login
from dd_harness.workbench.demo_issuer import CLIENT_ID, DemoIssuer
from dd_harness.workbench.files import STATIC

VERIFIER = "v" * 43
ME = {"steward": ["urn:test:researcher"]}
SOURCES = {
    "licences/all:1": [MIT, ISC],
    "licences/all:2": [MIT | {"osi": False}, {"id": "0BSD"}],
    "closed:1": {"records": [ISC], "scope": "closed"},
}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """Behind a proxy, with three answered runs, one that failed and one that was refused."""
    with WireAgent().serving() as agent:
        deployment = Deployment(
            tmp_path_factory.mktemp("web"),
            {"agent": agent.url, "other": agent.url},
            profile={"agents": {"agent": "advise"}, "roles": ME},
            sources=SOURCES,
            harness_url="https://gw.example/ai",
            grant_url="http://harness.internal:8100",
        )
        with with_workbench(deployment), httpx.Client(base_url=deployment.url) as client:
            operator = Settings.from_env(config=deployment.config).operator_token()
            client.headers["Authorization"] = f"Bearer {operator}"  # no other caller holds a role
            agent.replies = [task(), task(), task(), task(state="FAILED")]
            for name, text in [*(("agent", text) for text in "abcd"), ("other", "e")]:
                deployment.envelope(name, {"schema_class": "Message", "message_text": text})
            yield client


@pytest.fixture(scope="module")
def signing(tmp_path_factory):
    """The demo's issuer as any other, in front of a server with `--workbench`."""
    with serving(lambda url: DemoIssuer(url).app) as issuer:
        oidc = {"oidc_issuer": issuer, "oidc_client_id": CLIENT_ID}
        deployment = Deployment(tmp_path_factory.mktemp("signing"), **oidc)
        with with_workbench(deployment), httpx.Client(base_url=deployment.url) as client:
            yield client


def authorize(client, **changes):
    way = client.get("/workbench/sign-in").json()
    asked = {
        "client_id": way["client_id"],
        "redirect_uri": str(client.base_url.join("/workbench/")),
        "code_challenge": create_s256_code_challenge(VERIFIER),
        "code_challenge_method": "S256",
        "nonce": create_s256_code_challenge(VERIFIER),
        "person": "steward",
    }
    return httpx.get(way["authorization_endpoint"], params=asked | changes)


def proof(client, **changes):
    back, _, query = authorize(client, **changes).headers["location"].partition("?")
    return {"code": dict(parse_qsl(query))["code"], "code_verifier": VERIFIER, "redirect_uri": back}


def test_without_the_flag_no_page_is_served(tmp_path):
    with Deployment(tmp_path) as server:
        for path in ("/", "/workbench", "/workbench/", "/workbench/app.js", "/workbench/sign-in"):
            assert httpx.get(server.url + path).status_code == 404
        assert httpx.get(f"{server.url}/runs", headers={"Host": "a.example"}).status_code == 403


def test_every_file_is_public_and_comes_with_the_policy(signing):
    for path in (path for path in STATIC.rglob("*") if path.is_file()):
        address = f"/workbench/{path.relative_to(STATIC)}"
        reply = signing.get(address)
        assert reply.content == path.read_bytes()
        policy = reply.headers["content-security-policy"]
        assert "default-src 'none'" in policy and not re.search(r"unsafe|http|\*|data:", policy)
        assert signing.get(address, headers={"If-None-Match": reply.headers["etag"]}).content == b""
    assert signing.get("/workbench/%2e%2e/files.py").status_code == 404
    assert signing.get("/overview").status_code == 401


def test_the_way_to_the_pages_keeps_a_proxy_s_prefix(web):
    assert web.get("/").headers["location"] == web.get("/workbench").headers["location"]
    assert web.get("/").headers["location"] == "workbench/"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "GW.example"}, 200),
        ({"Host": "harness.internal:8100"}, 200),
        ({"Origin": "https://gw.example"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "a.example"}, 403),
        ({"Host": "a.example:9", "Origin": "http://a.example:9"}, 403),
        ({"Host": "127.0.0.1.a.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://a.example"}, 403),
        ({"Origin": "http://gw.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "http://a:b"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_the_server_s_own_hosts_and_origins_are_answered(web, headers, status):
    call = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {}}
    replies = [web.get(path, headers=headers) for path in ("/runs", "/workbench/", "/healthz")]
    replies.append(web.post("/a2a", json=call, headers=headers))
    assert {reply.status_code for reply in replies} == {status}
    assert ("DD_HARNESS_URL" in replies[0].text) == (status == 403)


def test_a_code_is_redeemed_once_and_only_with_its_verifier(signing):
    wrong = signing.post("/workbench/sign-in", json=proof(signing) | {"code_verifier": "w" * 43})
    assert wrong.status_code == 401 and "invalid_grant" in wrong.text
    right = signing.post("/workbench/sign-in", json=(given := proof(signing)))
    assert right.headers["cache-control"] == "no-store"
    bearer = {"Authorization": f"Bearer {right.json()['id_token']}"}
    assert signing.get("/whoami", headers=bearer).json()["acting_for"]["name"] == "First steward"
    assert signing.post("/workbench/sign-in", json=given).status_code == 401


def test_a_token_is_given_only_to_the_sign_in_whose_nonce_it_has(signing):
    """This is all that binds a code to its tab where the issuer ignores PKCE."""
    reply = signing.post("/workbench/sign-in", json=proof(signing, nonce="another tab's"))
    assert reply.status_code == 401 and "nonce" in reply.text and "eyJ" not in reply.text


@pytest.mark.parametrize(
    ("listed", "in_header"),
    [
        (None, True),
        (["client_secret_post", "client_secret_basic"], True),
        (["client_secret_post"], False),
    ],
)
def test_the_client_s_secret_is_sent_in_a_way_that_the_issuer_lists(listed, in_header, monkeypatch):
    async def token(request):
        sent.append((request.headers.get("authorization"), (await request.body()).decode()))
        return JSONResponse({"id_token": Issuer().token("ada")})

    sent = []
    monkeypatch.setenv("DD_OIDC_CLIENT_SECRET", "hush")
    with serving(lambda _: Starlette(routes=[Route("/", token, methods=["POST"])])) as url:
        document = {"token_endpoint": f"{url}/", "token_endpoint_auth_methods_supported": listed}
        login.redeemed(login.Provider(document).session("app", "id_token"), "code", VERIFIER, url)
    ((header, form),) = sent
    assert header == ("Basic YXBwOmh1c2g=" if in_header else None)
    assert ("client_secret=hush" in form) != in_header


@pytest.mark.parametrize(
    "change",
    [
        {"redirect_uri": "http://a.example/workbench/"},
        {"redirect_uri": "http://a.example\\@127.0.0.1/workbench/"},
        {"redirect_uri": "http://127.0.0.1/other/"},
        {"code_challenge_method": "plain"},
        {"code_challenge": ""},
        {"client_id": "other"},
    ],
)
def test_the_demo_s_issuer_signs_in_only_a_workbench_on_loopback(signing, change):
    assert authorize(signing, **change).status_code == 400


def test_the_demo_s_issuer_lets_nobody_in_silently_who_has_not_chosen(signing):
    answer = dict(parse_qsl(urlsplit(authorize(signing, prompt="none").headers["location"]).query))
    assert answer["error"] == "login_required" and "code" not in answer


def test_serve_does_not_even_import_the_demo_s_issuer():
    code = "import sys, dd_harness.cli.serve, dd_harness.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "dd_harness.workbench.files" in loaded
    assert "dd_harness.workbench.demo_issuer" not in loaded


@pytest.mark.parametrize("period", ["day", "week", "month"])
def test_the_overview_counts_runs_by_outcome_and_agent(web, period):
    figures = web.get("/overview", params={"period": period}).json()
    counted = {
        status: sum(bucket["counts"].get(status, 0) for bucket in figures["buckets"])
        for status in ("succeeded", "failed", "working")
    }
    assert counted == {"succeeded": 3, "failed": 2, "working": 0}
    agent, other = figures["agents"]["agent"], figures["agents"]["other"]
    assert (agent["runs"], agent["faults"], other["runs"], other["faults"]) == (4, 1, 1, 0)
    assert 0 < agent["median_ms"] <= agent["p95_ms"] and other["median_ms"] is None
    assert figures["total"]["cost"] is None and figures["ledger_writable"]


def test_sources_are_listed_searched_and_compared(web):
    def ids(**query):
        found = web.get("/sources/licences%2Fall%3A1/records", params=query).json()
        return [record["source_id"] for record in found["items"]]

    listed = [one["snapshot_refs"][0] for one in web.get("/sources").json()["items"]]
    assert listed == ["licences/all:1", "licences/all:2"]
    assert web.get("/sources/closed:1/records").status_code == 404
    assert (ids(), ids(limit=1), ids(q="café")) == (["ISC", "MIT"], ["ISC"], ["MIT"])
    assert (ids(source_id="MIT"), ids(source_id="License")) == (["MIT"], [])
    changes = web.get("/sources/licences/all:2/changes?against=licences/all:1").json()["items"]
    assert [tuple(change.values()) for change in changes] == [
        ("0BSD", "added", []),
        ("ISC", "removed", []),
        ("MIT", "changed", ["osi"]),
    ]


def test_another_profile_is_tried_on_past_runs(web):
    def tried(**changes):
        profile = web.get("/profile").json()["document"] | changes
        return web.post("/profile/replay", json={"profile": profile})

    rule = {"id": "b", "when": "input.message_text == 'b'", "then": "deny", "reason": "Not b."}
    assert (tried().json()["same"], tried().json()["different"]) == (5, 0)
    (one,) = tried(rules=[rule]).json()["items"]
    assert (one["was"], one["would_be"]) == ("succeeded", "policy-denied")
    assert (
        web.get(f"/runs/{one['invocation_id']}").json()["request"]["input"]["message_text"] == "b"
    )
    wrong = tried(rules=[rule | {"when": "input.("}])
    assert wrong.status_code == 400 and "the condition of 'b' is wrong" in wrong.text
    assert len(web.get("/runs").json()["items"]) == 5


@pytest.mark.full
def test_the_view_library_is_as_its_packages_have_it():
    subprocess.run([sys.executable, ROOT / "scripts/vendor_workbench.py", "--check"], check=True)
