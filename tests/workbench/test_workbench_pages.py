"""Every page in Chromium, with markup wherever a user, an agent or a source has a say."""

import asyncio
import re
import threading
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount
from support import accounts
from support.browser import DESK, PHONE, Visitor, chromium
from support.doubles import serving
from support.processes import Deployment
from support.wire_agent import WireAgent, chunk, status, stream, task
from support.workbench import with_workbench

from dd_sdk.contract import AGENT_SPEC

pytestmark = pytest.mark.full

TAG = "<img src=x class=planted onerror=alert(1)>"
ME = "urn:test:researcher"
EVERYTHING = dict.fromkeys(("steward", "publisher", "admin"), (ME,))


def bad(field):
    return f'{field}"></div>{TAG}'


RECORD = {"id": bad("id"), bad("key"): f"Caf\u00e9 (use)  is\nallowed {bad('content')}"}
FIELDS = {
    "text": {"type": "string", "title": bad("label"), "description": bad("hint")},
    "kind": {"enum": [bad("choice"), "other"]},
    "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "open": {"type": "boolean"},
    "tags": {"$ref": "#/$defs/Tags"},
    "more": {"type": "object"},
}
QUESTION = {"properties": FIELDS, "$defs": {"Tags": {"type": "array", "items": {"type": "string"}}}}
SPEC = {"grounding_mode": "retrieval", "action_class": "advise"}
SPEC |= {"accepts": {"Question": QUESTION}, "emits": {"Answer": {"type": "object"}}}
RULES = [
    {"id": bad("rule"), "when": "has(input.ask)", "then": "refer", "reason": bad("why")}
    | {"exceptions": {"max_days": 9, "max_uses": 9}},
    {"id": "no", "when": "has(input.no)", "then": "deny", "reason": bad("no")},
]


def answer(record):
    cites = [accounts.reference(record, quote="Cafe\u0301 (use) is allowed")]
    shown, read = [accounts.evidence(record)], [accounts.retrieval(record)]
    data = accounts.account(cites, shown, read, **{bad("name"): bad("payload")})
    data["result"]["outcome"]["statement"] = bad("statement")
    reply = task()
    reply["task"]["artifacts"] = [
        {"artifactId": "a", "name": "agent-result", "parts": [{"data": data}]}
    ]
    return reply


def deployed(folder, contract, plain):
    extensions = [{"uri": AGENT_SPEC, "params": SPEC}]
    contract.card = {"description": bad("about"), "capabilities": {"extensions": extensions}}
    deployment = Deployment(
        folder,
        {"agent": contract.url, "plain": plain.url},
        profile={
            "agents": dict.fromkeys(("agent", "plain", "flow"), "advise"),
            "roles": {role: list(ids) for role, ids in EVERYTHING.items()},
            "rules": RULES,
        },
        sources={
            accounts.REF: {"records": [RECORD], "origin": bad("origin")},
            "licences:2": [RECORD | {bad("field"): 1}],
        },
        principal_name=bad("person"),
        projects_dir="projects",
        workflows="workflows",
        release_dataset="cases.yaml",
    )
    (folder / "workflows").mkdir()
    steps = [{"id": "one", "agent": "agent"}, {"id": "two", "agent": "agent", "needs": ["one"]}]
    deployment.write(
        "workflows/flow.yaml",
        {"name": "flow", "description": bad("flow"), "steps": steps, "output": {}}
        | {key: SPEC[key] for key in ("accepts", "emits")},
    )
    case = {"id": bad("case"), "scenario": bad("scenario"), "expect": {"cited": [bad("expected")]}}
    case["input"] = {"schema_class": "Question", "text": bad("asked")}
    deployment.write("cases.yaml", {"name": bad("dataset"), "agent": "agent", "cases": [case]})
    return deployment


def filled(server, contract, plain):
    """Each page's address, with the fields whose markup it must show as text."""

    def post(path, body):
        reply = httpx.post(server.url + path, json=body, timeout=120)
        assert reply.is_success, reply.text
        return reply.json()

    def run(**more):
        asked = {"schema_class": "Question", "text": bad("input"), **more}
        return server.envelope("agent", asked)["invocation_id"]

    contract.replies = [answer(RECORD | {"x": bad("forged")}), answer(RECORD)]
    withheld, good, waiting, refused = run(), run(), run(ask=1), run(no=1)
    plain.replies = [task(bad("reply"))]
    message = {"messageId": "m", "role": "ROLE_USER", "contextId": bad("context")}
    server.rpc(
        "SendMessage", {"message": message | {"parts": [{"text": bad("said")}]}}, agent="plain"
    )
    post(f"/runs/{good}/feedback", {"expect": {"cited": [bad("cited")]}, "comment": bad("comment")})
    exception = {"rule": bad("rule"), "principal": ME, "days": 1, "uses": 1}
    post("/exceptions", exception | {"reason": bad("reason"), "evidence": [bad("evidence")]})
    project = post("/projects", {"title": bad("title")})["id"]
    post(f"/projects/{project}/fields", {"fields": {"creator": bad("creator")}})
    listed = [{"path": bad("path"), "size": 1, "columns": [bad("column")]}]
    post(f"/projects/{project}/inventories", {"name": bad("inventory"), "files": listed})
    release = post("/releases", {"note": bad("note")})["id"]
    evaluation = post(f"/releases/{release}/evaluate", {})["evaluation"]
    return {
        "overview": "",
        "runs": "person",
        f"runs/{good}": "input statement name payload id key content comment cited",
        f"runs/{withheld}": "payload forged content id",
        f"runs/{waiting}": "why input",
        f"runs/{refused}": "no",
        "report": "person",
        "conversations": "said person",
        f"conversations/{quote(bad('context'), safe='')}": "context said reply",
        "try": "about label hint choice",
        "reviews": "why person",
        f"reviews/{waiting}": "why rule input person",
        "reviews?tab=corrections": "comment cited",
        "reviews?tab=exceptions": "rule reason evidence",
        "reviews?tab=circuits": "",
        "profile": "",
        "agents": "about flow",
        "agents/flow": "flow",
        "sources": "origin",
        f"sources/licences:2?against=licences:1&q={quote(bad('id'))}": "id key content field",
        "projects": "title",
        f"projects/{project}": "title creator inventory path column",
        "evaluations": "dataset",
        f"evaluations/{evaluation}": "dataset scenario case",
        "releases": "note",
        f"releases/{release}": "note scenario",
        f"agents/{quote(bad('address'), safe='')}": "address",
        "nowhere": "",
    }


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with (
        WireAgent().serving() as contract,
        WireAgent().serving() as plain,
        with_workbench(deployed(tmp_path_factory.mktemp("pages"), contract, plain)) as server,
        chromium() as browser,
    ):
        pages = filled(server, contract, plain)
        yield SimpleNamespace(**locals())


@pytest.fixture
def visitor(world):
    made = Visitor(world.browser, world.server.url)
    yield made
    made.context.close()
    assert made.faults == []


def test_markup_stays_text_on_every_page(world, visitor):
    for address, fields in world.pages.items():
        visitor.open(address).unfold()
        shown = visitor.main.text_content()
        assert [field for field in fields.split() if bad(field) not in shown] == [], address
        assert visitor.page.locator(".planted").count() == 0, address
        assert "cannot be shown" not in shown and "[object" not in shown, address
    assert all(request.url.startswith(world.server.url) for request in visitor.requests)
    expect(visitor.open("profile").main.get_by_label("Id").first).to_have_value(bad("rule"))


@pytest.mark.parametrize(("scheme", "viewport"), [("light", DESK), ("dark", PHONE)])
def test_every_page_fits_and_has_no_axe_finding(world, visitor, scheme, viewport):
    visitor.page.emulate_media(color_scheme=scheme)
    visitor.page.set_viewport_size(viewport)
    found = {}
    for address in world.pages:
        visitor.open(address).unfold()
        if faults := visitor.axe_findings() + ["too wide"] * visitor.scrolls_sideways():
            found[address] = faults
    assert found == {}
    red = visitor.page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (scheme == "dark")


def test_the_policy_stops_markup_even_if_a_page_were_to_try(visitor):
    with pytest.raises(Exception, match="TrustedHTML"):
        visitor.open("overview").page.evaluate("document.body.innerHTML = '<b>x</b>'")
    visitor.page.evaluate("new Promise(requestAnimationFrame)")
    visitor.faults = [fault for fault in visitor.faults if "Trusted" not in fault]


def test_on_a_phone_the_menu_leads_to_the_pages(visitor):
    visitor.page.set_viewport_size(PHONE)
    visitor.open("overview").press("Menu")
    visitor.page.get_by_role("link", name="Sources").click()
    visitor.sees("licences:2")
    expect(visitor.page.get_by_role("link", name="Overview")).to_be_hidden()


def test_a_quote_is_marked_as_the_rule_reads_it(world, visitor):
    visitor.open(next(page for page, fields in world.pages.items() if "statement" in fields))
    assert visitor.main.locator("mark").all_text_contents() == ["Caf\u00e9 (use)  is\nallowed"]
    expect(visitor.main.locator(".record .badge")).to_contain_text(["verified", "claimed"])


def test_an_altered_record_is_not_shown_as_verified(world, visitor):
    reply, forged = answer(RECORD), RECORD | {"x": "forged"}
    result = reply["task"]["artifacts"][0]["parts"][0]["data"]["result"]
    result["evidence"].append(accounts.evidence(RECORD, content=forged))
    world.contract.replies = [reply, answer(RECORD)]
    run = world.server.envelope("agent", {"schema_class": "Question"})["invocation_id"]
    visitor.open(f"runs/{run}").sees("E1", "not as pinned")
    expect(visitor.main.locator(".record .badge")).to_contain_text(["mismatch", "claimed"])
    expect(visitor.main.locator(".record")).to_contain_text("forged")
    assert "verified" not in visitor.main.inner_text()


def test_a_form_is_made_from_the_schema_and_sends_typed_values(world, visitor):
    visitor.open("try?agent=agent").fill("count", "3")
    visitor.main.get_by_label("kind").select_option("other")
    visitor.main.get_by_label("open").select_option("no")
    visitor.fill("tags", "a\n\n b\n")
    visitor.fill("more", "{")
    visitor.press("Send")
    visitor.sees("more is not JSON")
    visitor.fill("more", '{"x": [1]}')
    visitor.press("Send")
    visitor.sees("succeeded", "Cited records")
    sent = world.contract.calls[-1].rpc["params"]["message"]["parts"][0]["data"]["input"]
    typed = {"kind": "other", "count": 3, "open": False, "tags": ["a", "b"], "more": {"x": [1]}}
    assert sent == {"schema_class": "Question", **typed}


def test_a_reply_is_shown_while_it_is_streamed(world, visitor):
    seen = threading.Event()

    async def until_seen():
        await asyncio.to_thread(seen.wait, 120)

    steps = task(None, "WORKING"), chunk("High "), chunk("tide"), until_seen, chunk(" at noon")
    world.plain.replies = [stream(*steps, status("COMPLETED"))]
    visitor.open("try?agent=plain").fill("Message", "When?")
    visitor.press("Send")
    try:
        visitor.sees("So far", "High tide", "Cancel the run")
    finally:
        seen.set()
    visitor.sees("succeeded", "High tide at noon")


def test_an_edited_profile_keeps_what_the_forms_do_not_touch(world, visitor):
    visitor.open("profile").press("Move down")
    visitor.main.get_by_role("checkbox", name="plain").uncheck()
    visitor.main.get_by_label("Calls of the class advise").check()
    visitor.fill("Auditors", " urn:a \n\nurn:b")
    with visitor.page.expect_request("**/profile/replay") as sent:
        visitor.press("Try it on past runs")
    visitor.sees("would have gone otherwise", "agent not permitted", "referred request")
    before = httpx.get(f"{world.server.url}/profile").json()["document"]
    del before["agents"]["plain"]
    assert sent.value.post_data_json["profile"] == before | {
        "rules": RULES[::-1],
        "actions_requiring_approval": ["advise"],
        "roles": before["roles"] | {"auditor": ["urn:a", "urn:b"]},
    }
    visitor.press("Discard the draft")
    expect(visitor.main.get_by_role("checkbox", name="plain")).to_be_checked()


def test_loading_empty_and_error_states_say_what_to_do(visitor):
    visitor.open("runs?agent=nobody").sees("No run matches. Widen the filter")
    visitor.open("runs/unknown").sees("There is no run with the id", "Check the link")
    held = []
    visitor.page.route("**/sources", lambda route: held.append(route))
    with visitor.page.expect_request("**/sources"):
        visitor.page.goto(f"{visitor.home}#/sources")
    expect(visitor.main.get_by_role("status")).to_have_text("Loading…")
    while not held:
        visitor.page.wait_for_timeout(20)
    held[0].abort()
    visitor.sees("The harness cannot be reached", "Check your connection")
    visitor.page.unroute("**/sources")
    visitor.press("Try again")
    visitor.sees("licences:1")


def test_pages_of_runs_keep_the_filter(world, visitor):
    for _ in range(51):
        world.server.envelope("plain", {"schema_class": "Wrong"})
    visitor.open("runs?agent=plain&state=rejected")
    expect(visitor.main.locator("tbody tr")).to_have_count(50)
    visitor.follow("Next page")
    expect(visitor.main.locator("tbody tr")).to_have_count(1)
    assert re.search(r"agent=plain&state=rejected&cursor=", visitor.page.url)


def test_it_works_under_a_proxy_s_path_prefix(world):
    async def forward(scope, receive, send):
        path = scope["raw_path"].decode().removeprefix("/ai")
        async with httpx.AsyncClient(base_url=world.server.url) as client:
            got = await client.get(f"{path}?{scope['query_string'].decode()}")
        await Response(got.content, got.status_code, got.headers)(scope, receive, send)

    with serving(lambda url: Starlette(routes=[Mount("/ai", forward)])) as proxy:
        visitor = Visitor(world.browser, f"{proxy}/ai")
        visitor.page.goto(f"{proxy}/ai/")
        visitor.sees("Runs by outcome", "available")
        visitor.context.close()
    assert all(request.url.startswith(f"{proxy}/ai/") for request in visitor.requests)
