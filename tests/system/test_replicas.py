"""Two replicas share a database and nothing else, and either serves any request."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from pydantic import BaseModel, SecretStr
from support.doubles import serving
from support.issuer import issuer
from support.ledgers import closing, store_in
from support.postgres import sql
from support.processes import eventually
from support.replicas import Agent, headers_in, in_thread, replicas, slug, state, unique
from support.stewards import rule
from transport.a2a.peers import Webhook

import dd_sdk
from dd_harness.conductor.replicas import Replicas
from dd_harness.transport.listener import listen

pytestmark = pytest.mark.full

FLOW = """\
name: flow
accepts: Job
steps:
  - {id: ask, agent: plain, input: {message_text: input.first}}
  - {id: act, agent: depositor, needs: ask, input: {message_text: input.second}}
output: {said: steps.act.payload.message_text}
"""
PROFILE = {
    "agents": {"plain": "advise", "metered": "advise", "depositor": "deposit", "flow": "advise"},
    "actions_requiring_approval": ["deposit"],
    "budgets": [{"per": "principal", "window": "month", "calls": 5, "agents": ["metered"]}],
    "denial_circuit": {"in_a_row": 3},
    "rules": [
        rule("deny", agents=["barred"], exceptions={"max_days": 30, "max_uses": 5}),
    ],
}
PROFILE["agents"] |= {"barred": "advise", "lead": "advise"}


class Question(BaseModel):
    text: str


class Answer(dd_sdk.Grounded):
    said: str


@dd_sdk.agent("lead", grounding_mode="delegation")
async def lead(question: Question, run: dd_sdk.Run) -> Answer:
    child = await run.delegate("plain", {"schema_class": "Message", "message_text": question.text})
    said = child.envelope.payload["message_text"]
    return Answer(said=said, grounded_on=[run.cite_input(), child.reference])


def add_workflow(replica):
    (replica.folder / "flows").mkdir()
    (replica.folder / "flows" / "flow.yaml").write_text(FLOW)


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres):
    database, webhook = postgres.new_database(), Webhook()
    with (
        issuer() as provider,
        Agent().serving() as agent,
        serving(webhook.app),
        serving(lambda _: dd_sdk.asgi_app(lead)) as lead_url,
    ):
        agents = dict.fromkeys(("metered", "depositor", "forbidden", "barred"), agent.url)
        agents["lead"] = lead_url
        agents["plain"] = {"url": agent.url, "grant": True}
        with replicas(
            tmp_path_factory.mktemp("replicas"),
            database,
            2,
            agents,
            prepare=add_workflow,
            profile=PROFILE,
            sources={"things:1": [{"id": "a", "name": "First"}]},
            workflows="flows",
            push_hosts=["127.0.0.1"],
            review_webhook=f"{webhook.url}/reviews",
            **provider.settings,
        ) as (one, other):
            yield SimpleNamespace(**locals())


@pytest.fixture
def ada(site):
    """A caller whom no other test knows."""
    return site.provider.headers(unique("ada"))


def decide(site, replica, review, steward="sam"):
    said = {"decision": "approve", "reason": "Fine."}
    headers = site.provider.headers(steward, roles=["steward"])
    return replica.http.post(f"{replica.url}/reviews/{review}", json=said, headers=headers)


def everywhere(site, times, work):
    """`work(replica, n)` at once, on each replica in turn."""
    with ThreadPoolExecutor(times) as pool:
        return list(pool.map(work, cycle((site.one, site.other)), range(times)))


def test_a_run_made_on_one_is_read_on_the_other_with_the_same_receipt(site, ada):
    task = site.one.send("plain", unique("hello"), headers=ada)
    assert site.other.ask("plain", "GetTask", task, ada) == task
    crate = site.other.http.get(f"{site.other.url}/runs/{task['id']}/crate", headers=ada)
    assert (crate.status_code, crate.content[:2]) == (200, b"PK")
    assert not list(site.one.runs.rglob("*.zip")) + list(site.other.runs.rglob("*.zip"))


def test_a_working_task_is_followed_and_read_on_the_other(site, ada):
    task = site.one.begin("plain", text := unique("stream"), headers=ada)
    eventually(lambda: "first words" in json.dumps(site.other.ask("plain", "GetTask", task, ada)))
    with site.other.subscribed("plain", task, ada) as events:
        assert next(events)["task"]["artifacts"][0]["parts"] == [{"text": "first words"}]
        site.agent.let_go(text)
        chunk, last = events
    assert chunk["artifactUpdate"]["artifact"]["parts"] == [{"text": "last words"}]
    assert state(last["statusUpdate"]) == "completed"
    assert last["statusUpdate"]["metadata"] == site.one.ended("plain", task, ada)["metadata"]


def test_a_working_task_is_cancelled_on_the_other_and_its_agent_is_told(site, ada):
    task = site.one.begin("plain", text := unique("hold"), headers=ada)
    assert state(site.other.ask("plain", "CancelTask", task, ada)) == "canceled"
    eventually(lambda: text in site.agent.cancelled())
    assert state(site.one.ask("plain", "GetTask", task, ada)) == "canceled"


def test_the_next_turn_goes_to_the_other_and_a_subscriber_on_the_first_sees_it(site, ada):
    task = site.one.send("plain", asked := unique("ask"), headers=ada)
    with site.one.subscribed("plain", task, ada) as events:
        assert state(next(events)["task"]) == "input_required"
        site.other.begin("plain", text := unique("stream"), task=task, headers=ada)
        next(event for event in events if "first words" in json.dumps(event))
        site.agent.let_go(text)
        *changes, last = events
    assert "last words" in json.dumps(changes) and "first words" not in json.dumps(changes)
    assert state(last["statusUpdate"]) == "completed"
    assert site.agent.sent(text)[0]["taskId"] == asked


def test_of_two_next_turns_at_once_one_is_taken(site, ada):
    task, text = site.one.send("plain", unique("ask"), headers=ada), unique("slow")
    replies = everywhere(site, 6, lambda r, _: r.offer("plain", text, task=task, headers=ada))
    assert sum("result" in reply.json() for reply in replies) == len(site.agent.sent(text)) == 1


def test_a_grant_is_served_by_the_other_until_its_run_ends(site, ada):
    task = site.one.begin("plain", text := unique("hold"), headers=ada)
    token = eventually(lambda: site.agent.sent(text))[0]["metadata"]["dd.grant_token"]

    def read(source_id, token=token):
        url = f"{site.other.url}/grant/record?snapshot_ref=things:1&source_id={source_id}"
        return site.other.http.get(url, headers={"Authorization": f"Bearer {token}"})

    assert read("a").json()["content"] == {"id": "a", "name": "First"}
    assert read("b").status_code == 404
    assert read("a", "ddg_x" + token[5:].lower()).status_code == 401
    site.agent.let_go(text)
    site.other.ended("plain", task, ada)
    assert read("a").status_code == 401
    spans = site.other.http.get(f"{site.other.url}/runs/{task['id']}", headers=ada).json()["spans"]
    assert [s["attributes"]["source_id"] for s in spans if s["name"] == "retrieval"] == ["a"]


def test_the_replicas_own_route_takes_no_callers_token(site, ada):
    task = site.one.begin("plain", text := unique("stream"), headers=ada)
    for method in ("GET", "DELETE"):
        url = f"{site.one.url}/replica/runs/{task['id']}"
        assert site.one.http.request(method, url, headers=ada).status_code == 401
    site.agent.let_go(text)
    assert state(site.one.ended("plain", task, ada)) == "completed"


def test_one_idempotency_key_on_both_at_once_is_one_call(site, ada):
    text = unique("slow")
    tasks = everywhere(site, 8, lambda r, _: r.send("plain", text, key="k", headers=ada))
    assert [state(task) for task in tasks] == ["completed"] * 8
    assert len({task["id"] for task in tasks}) == len(site.agent.sent(text)) == 1
    assert "idempotency-conflict" in site.other.offer("plain", "else", key="k", headers=ada).text


def test_a_duplicate_on_the_other_waits_for_the_run(site, ada):
    task = site.one.begin("plain", text := unique("hold"), key="k", headers=ada)
    assert site.other.begin("plain", text, key="k", headers=ada)["id"] == task["id"]
    duplicate = in_thread(lambda: site.other.send("plain", text, key="k", headers=ada))
    site.agent.let_go(text)
    assert (duplicate()["id"], state(duplicate())) == (task["id"], "completed")


def test_a_budget_is_spent_once_between_them(site, ada):
    text = unique("hello")
    tasks = everywhere(site, 7, lambda r, _: r.send("metered", text, headers=ada))
    assert [slug(t) for t in tasks if state(t) != "completed"] == ["budget-exceeded"] * 2
    assert len(site.agent.sent(text)) == 5


def test_denials_on_both_open_one_circuit(site, ada):
    order = site.one, site.other, site.one, site.other, site.one
    slugs = [slug(replica.send("forbidden", "hello", headers=ada)) for replica in order]
    assert slugs == ["agent-not-permitted"] * 3 + ["circuit-open"] * 2


def test_an_exception_counts_its_uses_on_both(site):
    name = unique("ada")
    ada, sam, sue = (site.provider.headers(n, roles=["steward"]) for n in (name, "sam", "sue"))
    asked = {"rule": "r", "principal": site.provider.principal_id(name), "days": 1, "uses": 2}
    asked |= {"reason": "A deadline.", "evidence": ["ticket 12"]}
    assert slug(site.other.send("barred", "hello", headers=ada)) == "policy-denied"
    made = site.one.http.post(f"{site.one.url}/exceptions", json=asked, headers=sam).json()
    said = {"decision": "approve", "reason": "Agreed."}
    site.one.http.post(f"{site.one.url}/exceptions/{made['id']}", json=said, headers=sue)
    tasks = everywhere(site, 4, lambda r, _: r.send("barred", "hello", headers=ada))
    assert sorted(map(state, tasks)) == ["completed"] * 2 + ["rejected"] * 2


def test_an_approval_given_on_both_at_once_is_used_once(site, ada):
    task = site.one.send("depositor", text := unique("hello"), headers=ada)
    with site.one.subscribed("depositor", task, ada) as events:
        assert state(next(events)["task"]) == "auth_required"
        replies = everywhere(site, 6, lambda r, n: decide(site, r, task["id"], f"steward {n}"))
        assert state(list(events)[-1]["statusUpdate"]) == "completed"
    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 5
    assert len(site.agent.sent(text)) == 1


def test_a_referral_is_announced_once(site, ada):
    task = site.other.send("depositor", unique("hello"), headers=ada)
    eventually(lambda: any(h["facts"].get("id") == task["id"] for h in headers_in(site.database)))
    assert json.dumps(site.webhook.bodies("reviews")).count(f'"{task["id"]}"') == 1


def test_a_workflow_that_paused_on_one_goes_on_when_the_other_takes_the_decision(site, ada):
    job = {"schema_class": "Job", "first": unique("hello"), "second": unique("hello")}
    task = site.one.task("flow", job, headers=ada)
    assert decide(site, site.other, task["metadata"]["dd.review"]["invocation_id"]).is_success
    assert job["second"] in json.dumps(site.other.ended("flow", task, ada)["artifacts"])
    assert [len(site.agent.sent(job[step])) for step in ("first", "second")] == [1, 1]


def test_a_push_config_made_on_the_other_is_served_in_order_and_leaves_no_job(site, ada):
    task = site.one.begin("plain", text := unique("hold"), headers=ada)
    config = {"taskId": task["id"], "url": f"{site.webhook.url}/{task['id']}"}
    site.other.post("plain", "CreateTaskPushNotificationConfig", config, ada).raise_for_status()
    site.webhook.statuses[task["id"]] = [503]
    site.agent.let_go(text)
    kinds = [kind for (kind,) in site.webhook.until(task["id"], "completed")]
    assert kinds == ["task", "task", "artifactUpdate", "statusUpdate"]
    pushes = "SELECT 1 FROM procrastinate_jobs WHERE task_name = 'push'"
    eventually(lambda: not sql(site.database, pushes))


def test_a_command_goes_through_a_running_replica(site):
    token = site.provider.token("cli")
    done = site.other.command("call", "plain", "--text", text := unique("hello"), DD_TOKEN=token)
    assert (done.returncode, text in done.stdout) == (0, True), done.stderr
    assert sql(site.database, "SELECT count(*) FROM dd_chains") == [(2,)]


def test_each_has_its_own_chain_and_verify_covers_both(site, ada):
    tasks = [replica.send("plain", "hello", headers=ada) for replica in (site.one, site.other)]
    ours = [h for h in headers_in(site.database) if h["run"] in [task["id"] for task in tasks]]
    assert len({header["chain"] for header in ours}) == 2
    receipts = [word for task in tasks for word in ("--receipt", task["metadata"]["dd.receipt"])]
    done = site.one.command("verify", *receipts)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
async def test_a_replica_on_every_interface_gives_an_address_that_it_listens_on(site, host):
    async with closing(store_in(site.database)) as store:
        with listen(host, 0) as listener:
            url = urlsplit(Replicas(store, SecretStr(site.database), 10).address_of(listener))
            socket.create_connection((url.hostname, url.port), 30).close()


def test_an_agent_delegates_through_another_replica_than_its_own(site, ada, tmp_path):
    settings = {"grant_url": site.other.url, "profile": PROFILE, **site.provider.settings}
    with replicas(tmp_path, site.database, 1, site.agents, **settings) as (third,):
        asked = {"schema_class": "Question", "text": (text := unique("hello"))}
        envelope = third.envelope("lead", asked, headers=ada)
        third.stop()
    assert (envelope["payload"]["said"], len(envelope["children"])) == (text, 1)
