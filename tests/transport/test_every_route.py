"""Every route of the application, as every role and as another tenant. The rows are in routes/."""

import importlib
import pkgutil
import re
from dataclasses import dataclass, replace
from typing import Any

import httpx
import pytest
from support.accounts import say
from support.issuer import issuer
from support.parts import build_conductor
from support.processes import ROOT, Deployment

from dd_harness import Settings
from dd_harness.base import room
from dd_harness.base.clock import uuid7
from dd_harness.domain.a2a import OPERATIONS
from dd_harness.server import build_app
from dd_harness.testing import ScriptedAgent
from dd_harness.transport.http import Site
from dd_harness.transport.identity import build_identity
from dd_harness.transport.rest.operations import operations
from transport import routes
from transport.routes import ANYONE, MARK, ROLES

ROWS = [
    row
    for module in pkgutil.iter_modules(routes.__path__)
    for row in importlib.import_module(f"transport.routes.{module.name}").ROWS
]
TEXT = "input.message_text"
RULES = [
    {"id": "ask", "when": f"{TEXT}.startsWith('ask')", "then": "refer", "reason": "Ask."},
    {"id": "no", "when": f"{TEXT} == 'no'", "then": "deny", "reason": "No."}
    | {"exceptions": {"max_days": 9, "max_uses": 9}},
]
NORTH_S_SOURCE = "re3data:northern"


@dataclass
class World:
    """The real application on a real deployment, whose callers sign in."""

    site: Site
    app: Any
    http: httpx.AsyncClient
    provider: Any

    def token(self, who):
        """The outsider has the owner's subject, so only the tenant tells them apart."""
        if who == "outsider":
            return self.provider.token("owner", org="south", roles=list(ROLES))
        roles = ["steward"] if who == "proposer" else [who] if who in ROLES else []
        return self.provider.token(who, org="north", roles=roles)

    async def send(self, who, method, path, body=None):
        headers = {} if who == "nobody" else {"Authorization": f"Bearer {self.token(who)}"}
        return await self.http.request(method, path, json=body, headers=headers)

    async def call(self, text, who="owner"):
        caller = await self.site.identity.authenticate(self.token(who))
        return await self.site.harness.conductor.invoke(say(text), caller)

    async def visit(self, who, row, parameters):
        method, path = row.route.replace(":path}", "}").split()
        body = row.body(self) if callable(row.body) else row.body
        return await self.send(who, method, path.format(**parameters), body)


@pytest.fixture(scope="module")
def provider():
    with issuer() as running:
        yield running


@pytest.fixture
async def world(tmp_path, provider):
    records = [{"id": "r3d100010468", "name": MARK}, {"id": "r3d100010469", "name": MARK}]
    deployment = Deployment(
        tmp_path,
        profile={"agents": {"agent": "advise"}, "rules": RULES},
        sources={
            NORTH_S_SOURCE: {"records": records, "tenants": ["north"], "id_pattern": r"r3d\d+"}
        },
        oidc_tenant_claim="org",
        release_tenant="north",
        release_dataset="cases.yaml",
        release_min_cases=1,
        projects_dir="projects",
        repositories_dir=str(ROOT / "repositories"),
        **provider.settings,
    )
    settings = Settings.from_env(config=deployment.config)
    async with build_conductor(settings, [ScriptedAgent("agent", MARK)]) as conductor:
        site = Site(conductor.parts, build_identity(settings), "http://127.0.0.1", settings)
        conductor.parts.lifetime.attach(close=site.identity.close)
        app = build_app(site)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=site.url) as http:
            yield World(site, app, http, provider)


async def test_every_route_has_a_row_and_every_row_a_route(world):
    served = {f"{verb} {r.path}" for r in world.app.routes for verb in r.methods - {"HEAD"}}
    known = {row.route for row in ROWS}
    assert served == known, f"tests/routes/ must have a Row for each route: {served ^ known}"


async def test_each_route_answers_those_who_may_use_it_and_no_one_else(world):
    wrong = []
    for row in ROWS:
        parameters = await row.make(world) if row.make else {}
        for who in sorted(ANYONE, key=lambda who: (who in row.may, who)):  # the refused go first
            reply = await world.visit(who, row, parameters)
            if who in row.may:
                expected = {row.status}
            else:
                expected = {401} if who == "nobody" or " /grant/" in row.route else {403, 404}
            if reply.status_code not in expected:
                wrong.append((row.route, who, reply.status_code, reply.text[:200]))
            told = reply.text.replace(parameters.get("id", ""), "")  # an error may repeat the id
            if who in ("outsider", "nobody") and re.search(f"{MARK}|{NORTH_S_SOURCE}", told):
                wrong.append((row.route, who, "saw north's", reply.text[:200]))
    assert not wrong, "\n".join(map(str, wrong))


async def test_another_tenant_s_id_gets_what_an_unknown_id_gets(world):
    for row in ROWS:
        if (
            "id" in (real := await row.make(world) if row.make else {})
            and "outsider" not in row.may
        ):
            unknown = real | {"id": uuid7()}
            replies = [(await world.visit("outsider", row, p), p["id"]) for p in (real, unknown)]
            theirs, nobody_s = [(r.status_code, r.text.replace(name, "")) for r, name in replies]
            assert theirs == nobody_s, row.route


async def test_no_list_or_count_changes_with_what_another_tenant_does(world):
    async def seen_by(who):
        found = {}
        for row in ROWS:
            if row.private:
                reply = await world.visit(who, row, await row.make(world) if row.make else {})
                found[row.route] = reply.status_code, reply.text
        return found

    shared, before = world.site.harness.snapshot, await seen_by("outsider")
    for row in ROWS:
        if row.make:
            await row.make(world)
    world.site.harness.snapshots.current = (
        shared  # north has published a profile, which tenants share
    )
    await world.call("no", "auditor")
    assert await seen_by("outsider") == before
    assert NORTH_S_SOURCE in (await seen_by("auditor"))["GET /api/harnesses"][1]


async def test_every_list_ends_its_page_at_a_size_and_its_cursor_leads_to_the_rest(
    world, monkeypatch
):
    async def get(path):
        return (await world.send("steward", "GET", path)).raise_for_status().json()

    owner = await world.site.identity.authenticate(world.token("owner"))
    for text in ("one", "two", "ask"):
        asked = replace(say(text), context_id="talk")
        run = await world.site.harness.conductor.invoke(asked, owner)
    for row in ROWS:
        if row.make:
            made = await row.make(world)
        if row.route == "POST /projects/{id}/fields":
            await world.visit("owner", row, made)
            events = f"/projects/{made['id']}/events"
    paged = [one.path for one in operations(world.app.routes) if _has_a_cursor(one)]
    paths = {"/conversations/{id:path}": "/conversations/talk", "/projects/{id}/events": events}
    whole = {path: await get(path) for path in (paths.get(path, path) for path in paged)}
    records, review = f"/sources/{NORTH_S_SOURCE}/records", f"/reviews/{run.id}"
    (record, _), (_, turn) = (await get(records))["items"], (await get(review))["earlier"]

    monkeypatch.setattr(room, "MAX_PAGE_BYTES", 10)
    for path, listed in whole.items():
        items = "events" if path == events else "items"
        pages = [await get(path)]
        while pages[-1]["next"]:
            pages.append(await get(f"{path}?cursor={pages[-1]['next']}"))
        assert len(pages) > 1, path
        assert [page[items] for page in pages] == [[one] for one in listed[items]], path
    assert (await get(records))["items"] == [record]
    shown = await get(review)
    assert (shown["earlier"], shown["earlier_omitted"]) == ([turn], 1)


def _has_a_cursor(operation):
    return operation.query and "cursor" in operation.query.model_fields


@pytest.mark.parametrize("door", ["/a2a", "/agents/agent/a2a"])
async def test_no_a2a_operation_finds_another_tenant_s_task(world, door):
    async def answers(who, task):
        message = {"messageId": "m", "role": "ROLE_USER", "taskId": task, "parts": [{"text": "x"}]}
        if door == "/a2a":
            message["parts"] = [{"data": {"agent_id": "agent", "input": say("x").input}}]
        params = {
            "send": {"message": message},
            "query": {"id": task},
            "config": {"taskId": task, "url": world.provider.url},
            "configQuery": {"taskId": task, "id": "c"},
        }
        found = {}
        for name, operation in OPERATIONS.items():
            if "{" in operation.path or operation.params == "send":
                call = {
                    "jsonrpc": "2.0",
                    "id": 1,
                    "method": name,
                    "params": params[operation.params],
                }
                found[name] = (await world.send(who, "POST", door, call)).text.replace(task, "")
        return found

    task = (await world.call(MARK)).task_id
    unknown = await answers("outsider", uuid7())
    assert await answers("outsider", task) == await answers("colleague", task) == unknown
    assert "TASK_NOT_FOUND" in unknown["GetTask"]
    assert MARK in (await answers("owner", task))["GetTask"]
