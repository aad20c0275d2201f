"""The read routes and `dd-harness crate`, on a served ledger with signed-in callers."""

import asyncio
import io
import zipfile
from itertools import product
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import pytest
import requests
import schemathesis
from hypothesis import given, settings
from schemathesis.specs.openapi.checks import positive_data_acceptance
from support.issuer import issuer
from support.processes import Deployment
from support.stored_runs import RECORDS, SECRET, asking, conductor_on

from dd_harness.audit import conversations
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing
from dd_harness.ledger.crates import zipped
from dd_harness.testing import TEST_PRINCIPAL

CHAT = "chat/1 é?"
RUNS = {  # in the order made; name: who, agent, context
    "honest": ("ada", "honest", CHAT),
    "careless": ("ada", "careless", None),
    "barred": ("ada", "barred", None),
    "waiting": ("ada", "depositor", None),
    "plain": ("ada", "plain", CHAT),
    "bobs": ("bob", "honest", CHAT),
    "abroad": ("eve", "honest", CHAT),
}
ADAS = ["plain", "waiting", "barred", "careless", "honest"]
CLAIMS = {
    "auditor": {"roles": ["auditor"]},
    "steward": {"roles": ["steward"]},
    "admin": {"roles": ["admin"]},
    "eve": {"org": "abroad", "roles": ["auditor"]},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    def claims(who):
        return {"org": "home"} | CLAIMS.get(who, {})

    async def fill(runs_dir):
        async with conductor_on(runs_dir) as conductor:
            for name, (who, agent, context) in RUNS.items():
                caller = Principal(provider.principal_id(who), who, tenant=claims(who)["org"])
                runs[name] = await conductor.invoke(asking(agent, context_id=context), caller)

    def get(who, path, **query):
        return client.get(path, params=query or None, headers=provider.headers(who, **claims(who)))

    def names(who, path="/runs", **query):
        reply = get(who, path, **query)
        assert reply.status_code == 200, reply.text
        named = {seen.id: name for name, seen in runs.items()}
        return [named[item["invocation_id"]] for item in reply.json()["items"]]

    with issuer() as provider:
        runs, folder = {}, tmp_path_factory.mktemp("reading")
        served = Deployment(folder, **provider.settings, oidc_tenant_claim="org")
        asyncio.run(fill(served.runs))
        with served, httpx.Client(base_url=served.url, timeout=60) as client:
            yield SimpleNamespace(
                served=served,
                runs=runs,
                get=get,
                names=names,
                client=client,
                id_of=provider.principal_id,
                token=lambda who: provider.token(who, **claims(who)),
            )
        assert "Traceback" not in served.log


@pytest.mark.parametrize(
    ("who", "expected"),
    [
        ("ada", ADAS),
        ("bob", ["bobs"]),
        ("auditor", ["bobs", *ADAS]),
        ("steward", ["bobs", *ADAS]),
        ("admin", []),
        ("eve", ["abroad"]),
    ],
)
def test_each_reads_their_own_runs_and_an_overseer_the_tenants(site, who, expected):
    assert site.names(who) == expected
    for name, seen in site.runs.items():
        for tail in ("", "/crate"):
            reply = site.get(who, f"/runs/{seen.id}{tail}")
            assert reply.status_code == (200 if name in expected else 404)


@pytest.mark.parametrize("tail", ["", "/crate", "/withheld"])
def test_someone_elses_run_looks_like_none_at_all(site, tail):
    theirs, absent = site.runs["careless"].id, "017f22e2-79b0-7cc3-98c4-dc0c0c07398f"
    one, other = (site.get("eve", f"/runs/{run}{tail}") for run in (theirs, absent))
    assert one.status_code == 404
    assert one.text.replace(theirs, absent) == other.text


def test_every_route_that_asks_for_a_token_refuses_a_call_without(site):
    paths = site.client.get("/openapi.json").json()["paths"]
    guarded = [(m, p) for p, methods in paths.items() for m in methods if methods[m]["security"]]
    assert {"/runs", "/runs/{id}/crate", "/conversations/{id}"} <= {path for _, path in guarded}
    for method, path in guarded:
        reply = site.client.request(method, path)
        assert (reply.status_code, reply.headers["www-authenticate"][:6]) == (401, "Bearer")


def test_a_list_carries_summaries_only(site):
    reply, seen = site.get("auditor", "/runs", agent="careless"), site.runs["careless"]
    summary = {
        "invocation_id": seen.id,
        "agent_id": "careless",
        "state": "failed",
        "status": "failed",
        "problem": "grounding-violation",
        "started": seen.started,
        "updated": seen.updated,
        "acting_for": seen.document["acting_for"],
        "task_id": seen.task_id,
        "context_id": seen.context_id,
        "parent": None,
        "erased": False,
        "answer": "withheld",
    }
    assert reply.json() == {"items": [summary], "next": None}
    assert reply.headers["cache-control"] == "no-store"


def test_filters_narrow_the_list(site):
    middle = site.runs["barred"].started
    assert site.names("ada", status="failed") == ["barred", "careless"]
    assert site.names("ada", state="waiting") == ["waiting"]
    assert site.names("ada", since=middle) == ["plain", "waiting", "barred"]
    assert site.names("ada", until=middle) == ["careless", "honest"]
    assert site.names("ada", since="2020-01-01", until="2999-01-01T00:00:00+05:30") == ADAS
    assert site.names("ada", conversation=CHAT) == ["plain", "honest"]
    assert site.names("auditor", agent="honest") == ["bobs", "honest"]
    assert site.names("auditor", source=RECORDS[1]["id"]) == ["bobs", "honest"]
    assert site.names("auditor", principal=site.id_of("bob"), agent="honest") == ["bobs"]
    assert site.names("ada", principal=site.id_of("ada")) == ADAS
    assert site.names("ada", principal=site.id_of("bob")) == []
    assert site.names("auditor", principal=site.id_of("eve")) == []


def test_the_source_filter_does_not_tell_a_caller_what_a_withheld_answer_cited(site):
    assert site.names("auditor", source=SECRET) == ["careless"]
    assert site.names("ada", source=SECRET) == []
    assert site.names("ada", source="MIT", limit=1) == ["honest"]
    assert site.get("ada", "/runs", source="MIT", limit=1).json()["next"] is None


@pytest.mark.parametrize("limit", [1, 2, 3])
@pytest.mark.parametrize("path", ["/runs", "/conversations", f"/conversations/{quote(CHAT, '')}"])
def test_pages_join_up_to_the_whole_list(site, path, limit):
    items, more = [], {}
    while True:
        page = site.get("auditor", path, limit=limit, **more).json()
        assert 0 < len(page["items"]) <= limit
        items += page["items"]
        if page["next"] is None:
            break
        more = {"cursor": page["next"]}
    assert items == site.get("auditor", path).json()["items"]


def test_a_cursor_is_no_use_to_someone_else(site):
    cursor = site.get("ada", "/runs", limit=1).json()["next"]
    assert site.get("bob", "/runs", cursor=cursor).status_code == 400


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("limit=0", "limit is '0'"),
        ("limit=201", "200"),
        ("limit=1&limit=2", "given twice"),
        ("status=ok", "succeeded"),
        ("since=yesterday", "2026-03-01"),
        ("since=2026-03-01T09:00:00+01:00", "%2B"),
        ("until=0001-01-01T00:00:00%2B05:00", "until"),
        ("agnet=honest", "the names are: agent"),
        ("cursor=%ff%00", "cursor"),
        ("source=" + "x" * 3000, "2048"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_query_is_refused_by_name(site, query, said):
    reply = site.get("ada", f"/runs?{query}")
    assert (reply.status_code, reply.json()["type"]) == (400, "/problems/invalid-params")
    assert said in reply.json()["detail"]


def test_a_run_comes_with_its_envelope_request_spans_and_receipt(site):
    seen = site.runs["honest"]
    run = site.get("ada", f"/runs/{seen.id}").json()
    assert (run["envelope"], run["receipt"]) == (seen.document, seen.receipt)
    assert run["request"]["input"] == asking("honest").input
    assert "retrieval" in [span["name"] for span in run["spans"]]


def test_withheld_content_reaches_overseers_alone(site):
    path = f"/runs/{site.runs['careless'].id}"
    for tail in ("", "/crate", "/withheld"):
        assert SECRET.encode() not in site.get("ada", path + tail).content
    assert site.get("ada", f"{path}/withheld").status_code == 403
    for who in ("auditor", "steward"):
        withheld = site.get(who, f"{path}/withheld").json()
        assert SECRET in str(withheld["reply"])
        assert [finding["rule"] for finding in withheld["findings"]] == ["S1"]


def test_a_crate_that_was_never_stored_is_built_when_asked_for(site):
    reply = site.get("auditor", f"/runs/{site.runs['careless'].id}/crate")
    assert not (site.served.runs / "crates").exists()
    assert reply.headers["content-type"] == "application/zip"
    assert reply.content == zipped(site.runs["careless"])


def test_conversations_group_one_principals_runs(site):
    first, *others = site.get("ada", "/conversations").json()["items"]
    assert (first["context_id"], first["runs"]) == (CHAT, 2)
    assert first["started"] == site.runs["honest"].started
    assert first["last"]["invocation_id"] == site.runs["plain"].id
    assert [other["runs"] for other in others] == [1, 1, 1]
    overseen = site.get("auditor", "/conversations").json()["items"]
    chats = [(c["last"]["acting_for"]["name"], c["runs"]) for c in overseen[:2]]
    assert (chats, len(overseen)) == ([("bob", 1), ("ada", 2)], 5)


def test_two_callers_with_one_context_id_have_two_conversations(site):
    path = f"/conversations/{quote(CHAT, safe='')}"
    assert site.names("ada", path) == site.names("auditor", path) == ["honest", "plain"]
    assert site.names("bob", path) == ["bobs"]
    assert site.names("auditor", path, principal=site.id_of("bob")) == ["bobs"]
    assert site.get("bob", path, principal=site.id_of("ada")).status_code == 404
    assert site.get("admin", path).status_code == 404


async def test_an_erased_run_stays_listed_and_names_no_one(tmp_path):
    async with conductor_on(tmp_path) as conductor:
        store, who = conductor.parts.store, TEST_PRINCIPAL
        _, last = [await conductor.invoke(asking("honest", context_id=CHAT)) for _ in range(2)]
        await store.erase([last.id], [], {}, {})
        detail = listing.detail(await listing.find(store, who, last.id))
        page = await conversations.page(store, who, conversations.Whose())
    (chat,) = conversations.Conversations.model_validate(page).items
    assert (chat.context_id, chat.runs, chat.last.erased) == (CHAT, 2, True)
    assert (chat.last.acting_for, chat.last.context_id) == (None, None)
    assert listing.Detail.model_validate(detail).erased
    assert not any(detail[name] for name in ("envelope", "request", "spans", "receipt"))


@pytest.fixture(scope="module")
def api(site):
    return schemathesis.openapi.from_url(f"{site.served.url}/openapi.json")


def test_the_description_is_valid_openapi_and_every_stored_run_fits_it(site, api):
    api.validate()
    for name in ADAS:
        for path in ("/runs/{id}", "/runs/{id}/withheld", "/runs/{id}/crate"):
            reply = site.get("auditor", path.format(id=site.runs[name].id))
            assert reply.status_code == 200
            api[path]["GET"].validate_response(reply)


@pytest.mark.parametrize(
    ("path", "mode"),
    [
        *product(["/runs", "/conversations", "/conversations/{id}"], ["positive", "negative"]),
        *product(["/runs/{id}", "/runs/{id}/crate", "/runs/{id}/withheld"], ["positive"]),
    ],
)
def test_generated_requests_get_the_described_replies(site, api, path, mode):
    headers, session = {"Authorization": f"Bearer {site.token('auditor')}"}, requests.Session()

    @given(api[path]["GET"].as_strategy(generation_mode=schemathesis.GenerationMode(mode)))
    @settings(max_examples=12)
    def check(case):
        # A schema cannot say which strings are cursors.
        unsayable = [positive_data_acceptance] if "cursor" in (case.query or {}) else []
        case.call_and_validate(session=session, headers=headers, excluded_checks=unsayable)

    with session:
        check()


def test_the_command_unpacks_the_same_crate_from_disk_and_through_a_server(site, tmp_path, cli):
    seen = site.runs["honest"]
    local = cli("crate", seen.id, "--out", tmp_path / "new" / "local", DD_CONFIG=site.served.config)
    through = ("--url", site.served.url, "--out", tmp_path / "remote")
    remote = cli("crate", seen.id, *through, DD_TOKEN=site.token("ada"))
    assert (local.code, remote.code) == (0, 0), local.err + remote.err
    archive = zipfile.ZipFile(io.BytesIO(zipped(seen)))
    for folder in (tmp_path / "new" / "local", tmp_path / "remote"):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        assert files == {name: archive.read(name) for name in archive.namelist()}


def test_the_command_leaves_nothing_for_a_run_that_is_not_the_callers(site, tmp_path, cli):
    through = ("--url", site.served.url, "--out", tmp_path / "out")
    done = cli("crate", site.runs["honest"].id, *through, DD_TOKEN=site.token("bob"))
    assert (done.code, "there is no run" in done.err) == (2, True)
    assert not (tmp_path / "out").exists()
