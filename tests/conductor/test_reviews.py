"""Reviews through a real server with sign-in: routes, tasks, the webhook, commands, restarts."""

import asyncio
import io
import json
import os
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from starlette.responses import RedirectResponse
from support import wire_agent
from support.issuer import issuer
from support.processes import Deployment, eventually
from support.stewards import APPROVAL, office, rule
from support.wire_agent import WireAgent, chunk, never, status, stream, until

from dd_harness.conductor.notices import Notices
from dd_harness.testing import ScriptedAgent
from dd_sdk import Client

SECRET, HOOK = "zebra-crossing", "/hook/s3cret-path"
ASKED = {"schema_class": "Message", "message_text": "my unpublished survey"}
PROFILE = {
    "agents": {
        "depositor": "deposit",
        "held": {"action_class": "advise", "review_results": True},
        "denied": "advise",
    },
    "actions_requiring_approval": ["deposit"],
    "rules": [rule("deny", agents=["denied"], exceptions={"max_days": 7, "max_uses": 2})],
}
APPROVE = {"decision": "approve", "reason": "It is in order."}
REJECT = {"decision": "reject", "reason": "Not with these files."}
HTTP = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


class World:
    """An issuer, an agent, two webhooks and a deployment. Each `tenant` starts with nothing."""

    def __init__(self, stack, folder, issuer):
        self.issuer, self.tenant = issuer, os.urandom(4).hex()
        self.agent, self.hook, self.push = (
            stack.enter_context(WireAgent().serving()) for _ in range(3)
        )
        self.site = Deployment(
            folder,
            dict.fromkeys(PROFILE["agents"], self.agent.url),
            profile=PROFILE,
            review_webhook=self.hook.url + HOOK,
            push_hosts=[self.push.url.removeprefix("http://")],
            oidc_tenant_claim="org",
            **issuer.settings,
        )
        stack.enter_context(self.site)

    def token(self, who, **claims):
        roles = {"s": ["steward"], "u": ["auditor"]}.get(who[0], [])
        return self.issuer.token(who, **{"roles": roles, "org": self.tenant} | claims)

    def headers(self, who, **claims):
        return {"Authorization": f"Bearer {self.token(who, **claims)}", "A2A-Version": "1.0"}

    def get(self, path, who="sam", **claims):
        return HTTP.get(self.site.url + path, headers=self.headers(who, **claims))

    def post(self, path, body, who="sam", **claims):
        return HTTP.post(self.site.url + path, json=body, headers=self.headers(who, **claims))

    def refer(self, who="ada", agent="depositor"):
        task = self.site.task(agent, ASKED, headers=self.headers(who))
        return task["metadata"]["dd.invocation_id"]

    def listed(self, query="", who="sam"):
        page = self.get(f"/reviews?{query}", who).raise_for_status().json()
        return [item["invocation_id"] for item in page["items"]]

    def ended(self, run):
        def look():
            found = self.get(f"/runs/{run}").json()
            return found["state"] not in ("working", "waiting") and found

        return eventually(look)

    def events(self, path, who, method, params):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        with HTTP.stream("POST", self.site.url + path, json=call, headers=self.headers(who)) as r:
            yield from (json.loads(x[5:])["result"] for x in r.iter_lines() if x[:5] == "data:")

    def notices(self, run):
        return [seen.rpc["event"] for seen in self.hook.calls if seen.rpc["invocation_id"] == run]

    def marked(self, run):
        """Whether each notice that is dealt with was delivered."""
        text = "".join(f.read_text() for f in sorted((self.site.runs / "ledger").rglob("*.jsonl")))
        whole = (json.loads(line) for line in text.split("\n")[:-1] if '"review-notice"' in line)
        facts = (entry.get("header", entry)["facts"] for entry in whole)
        return [one["delivered"] for one in facts if one["id"] == run]

    def review(self, cli, who, *arguments):
        return cli("review", *arguments, DD_CONFIG=self.site.config, DD_TOKEN=self.token(who))


@pytest.fixture(scope="module")
def provider():
    with issuer() as running:
        yield running


@pytest.fixture(scope="module")
def shared(tmp_path_factory, provider):
    with ExitStack() as stack:
        yield World(stack, tmp_path_factory.mktemp("reviews"), provider)


@pytest.fixture
def w(shared):
    shared.tenant = os.urandom(4).hex()
    shared.agent.reset(), shared.push.reset(), shared.hook.reset()
    return shared


def problem(reply):
    return reply.status_code, reply.json()["type"].rpartition("/")[2]


def test_the_callers_task_waits_and_then_completes_however_it_is_followed(w):
    who = w.headers("ada")
    with Client(w.site.url, w.token("ada")) as client:
        waiting = client.call("depositor", ASKED)
        run = waiting.document["invocation_id"]
        task_id = w.get(f"/runs/{run}").json()["task_id"]
        task = w.site.rpc("GetTask", {"id": task_id}, headers=who)["result"]
        assert task["status"]["state"] == "TASK_STATE_AUTH_REQUIRED"
        assert task["metadata"]["dd.review"]["expires_at"] > task["status"]["timestamp"]
        config = {"taskId": task_id, "url": w.push.url}
        assert "result" in w.site.rpc("CreateTaskPushNotificationConfig", config, headers=who)
        events = w.events("/a2a", "ada", "SubscribeToTask", {"id": task_id})
        assert next(events)["task"]["status"]["state"] == "TASK_STATE_AUTH_REQUIRED"
        assert w.agent.calls == []

        assert w.post(f"/reviews/{run}", APPROVE).json()["review"] == "approved"

        assert client.wait(waiting, 60).document["payload"]["message_text"] == "answer"
    *before, last = events
    assert last["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert '"message_text": "answer"' in json.dumps(before)
    eventually(lambda: any(b"TASK_STATE_COMPLETED" in seen.body for seen in w.push.calls))
    assert len(w.agent.calls) == 1


def test_a_rejection_gives_the_caller_the_stewards_reason(w):
    run = w.refer()
    assert w.post(f"/reviews/{run}", REJECT).json()["problem"] == "review-rejected"
    envelope = w.get(f"/runs/{run}", "ada").json()["envelope"]
    assert (envelope["outcome"]["statement"], w.agent.calls) == (REJECT["reason"], [])


def test_lists_are_filtered_paged_and_free_of_content(w):
    runs = [w.refer(), w.refer("bob"), w.refer(agent="held"), w.refer(), w.refer(agent="denied")]
    w.post(f"/reviews/{runs[3]}", REJECT)
    assert w.listed() == w.listed(who="una") == runs[:3]
    assert w.listed("state=closed") == w.listed("state=closed", "ada") == [runs[3]]
    assert w.listed("state=all") == runs[3::-1]
    assert w.listed("agent=held") == [runs[2]]
    assert w.listed(f"principal={w.issuer.principal_id('bob')}") == w.listed(who="bob") == runs[1:2]
    assert w.listed(f"principal={w.issuer.principal_id('bob')}", "ada") == []
    first = w.get("/reviews?limit=2").json()
    assert w.listed(f"cursor={first['next']}") == [runs[2]]
    assert "survey" not in w.get("/reviews?state=all").text
    assert w.get(f"/reviews/{runs[0]}").json()["input"] == ASKED
    assert w.get(f"/reviews/{runs[4]}").status_code == 404
    assert "own work" in w.get("/reviews", "bob").json()["items"][0]["why_not"]


def test_only_another_steward_of_the_tenant_decides(w):
    path = f"/reviews/{w.refer('sam')}"
    assert problem(w.post(path, APPROVE)) == (403, "own-work")
    assert problem(w.post(path, APPROVE, "una")) == (403, "forbidden")
    assert problem(w.post(path, APPROVE, "sue", org="other")) == (404, "not-found")
    assert w.get(path, "bob").status_code == w.get(path, "sue", org="other").status_code == 404
    assert w.get("/reviews?state=all", "sue", org="other").json()["items"] == []
    for wrong in ({"reason": " "}, {"reason": "x" * 2001}, {"decision": "yes"}, {"by": "sue"}):
        assert problem(w.post(path, APPROVE | wrong, "sue")) == (400, "invalid-params")
    assert w.get(path, "sue").json()["why_not"] is None


def test_a_claim_keeps_others_off_until_it_is_released(w):
    path = f"/reviews/{w.refer()}"
    claimed = w.post(f"{path}/claim", {}).json()
    assert claimed["claimed_by"]["principal_id"] == w.issuer.principal_id("sam")
    for step, body in (("", REJECT), ("/claim", {}), ("/release", {})):
        assert problem(w.post(path + step, body, "sue")) == (409, "review-claimed")
    assert w.post(f"{path}/release", {}).json()["claimed_by"] is None
    assert w.post(path, REJECT, "sue").status_code == 200


@pytest.mark.parametrize("decision", [APPROVE, REJECT])
def test_nothing_of_a_held_result_reaches_the_caller_without_approval(w, decision):
    aside = status("WORKING")
    said = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": f"aside {SECRET}"}]}
    aside["statusUpdate"]["status"]["message"] = said
    opening = wire_agent.task(None, "WORKING")
    w.agent.replies = [stream(opening, aside, chunk(SECRET), status("COMPLETED"))]
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "hi"}]}
    pushing = {"taskPushNotificationConfig": {"url": w.push.url}}
    sent = {"message": message, "configuration": pushing}
    streamed = list(w.events("/agents/held/a2a", "ada", "SendStreamingMessage", sent))
    (run,), who = w.listed(), w.headers("ada")
    ids = w.get(f"/runs/{run}").json()

    def all_that_the_caller_gets(state):
        eventually(lambda: any(state.encode() in seen.body for seen in w.push.calls))
        paths = ["/runs", "/conversations", f"/conversations/{ids['context_id']}"]
        paths += ["/reviews?state=all", f"/reviews/{run}", f"/runs/{run}", f"/runs/{run}/withheld"]
        got = {path: w.get(path, "ada").text for path in paths}
        got["export"] = w.post("/exports", {}, "ada").text
        for door in (None, "held"):
            asked = {"GetTask": {"id": ids["task_id"]}, "ListTasks": {"includeArtifacts": True}}
            for method, params in asked.items():
                got[method, door] = str(
                    w.site.rpc(method, params, agent=door, headers=who)["result"]
                )
        crate = zipfile.ZipFile(io.BytesIO(w.get(f"/runs/{run}/crate", "ada").content))
        got["crate"] = str([crate.read(name) for name in crate.namelist()])
        got |= {"stream": str(streamed), "push": str([seen.body for seen in w.push.calls])}
        return {where for where, text in got.items() if SECRET in text}

    assert all_that_the_caller_gets("AUTH_REQUIRED") == set()
    assert f"aside {SECRET}" in str(w.get(f"/reviews/{run}").json()["held"])
    events = w.events("/agents/held/a2a", "ada", "SubscribeToTask", {"id": ids["task_id"]})
    streamed.append(next(events))
    w.post(f"/reviews/{run}", decision).raise_for_status()
    streamed += events
    if decision is REJECT:
        assert all_that_the_caller_gets("REJECTED") == set()
        assert SECRET in w.get(f"/runs/{run}/withheld", "una").text
    else:
        assert {"stream", "push", "crate", ("GetTask", "held")} < all_that_the_caller_gets(
            "COMPLETED"
        )
    assert len(w.agent.calls) == 1


def test_a_steward_resets_anothers_circuit_in_their_own_tenant(w, cli):
    *_, tripped, refused = [w.refer("sue", "denied") for _ in range(4)]
    (circuit,) = w.get("/circuits").json()["items"]
    assert (circuit["id"], circuit["agent_id"]) == (tripped, "denied")
    assert w.get("/circuits", org="other").json()["items"] == []
    path, why = f"/circuits/{refused}/reset", {"reason": "We have spoken."}
    assert problem(w.post(path, why, "sue")) == (403, "own-work")
    assert problem(w.post(path, why, org="other")) == (404, "not-found")
    assert problem(w.post(path, {})) == (400, "invalid-params")
    assert tripped in w.review(cli, "sam", "circuits").out
    assert w.review(cli, "sam", "reset", refused, "--reason", "We have spoken.").code == 0
    assert problem(w.post(path, why)) == (409, "review-closed")
    assert w.get("/circuits").json()["items"] == []
    assert w.ended(w.refer("sue", "denied"))["envelope"]["problem"]["type"].endswith(
        "policy-denied"
    )


def test_an_exception_is_proposed_and_approved_by_command(w, cli):
    bounds = ["--principal", w.issuer.principal_id("ada"), "--days", "2", "--uses", "1"]
    why = ["--reason", "A funder's deadline."]
    made = w.review(cli, "sam", "exception", "propose", "r", *bounds, *why, "--evidence", "T-12")
    name = made.out.split()[1]
    assert problem(w.post(f"/exceptions/{name}", APPROVE)) == (403, "own-work")
    assert "approved" in w.review(cli, "sue", "exception", "approve", name, *why).out
    assert w.ended(w.refer(agent="denied"))["envelope"]["checks"]["rules"][0]["exception"] == name
    assert "spent  1 of 1" in w.review(cli, "una", "exception", "list").out


def test_the_commands_act_through_the_running_server(w, cli):
    run = w.refer()
    assert run in w.review(cli, "sam", "list").out
    assert "my unpublished survey" in w.review(cli, "sam", "show", run).out
    refused = w.review(cli, "ada", "approve", run, "--reason", "Mine.")
    assert (refused.code, "steward" in refused.err) == (2, True)
    afar = ("review", "approve", run, "--reason", "Fine.", "--url", w.site.url)
    assert "proven" in cli(*afar, DD_TOKEN=w.token("sam")).out
    assert w.ended(run)["state"] == "completed"


@pytest.mark.parametrize(
    ("replies", "attempts", "delivered"),
    [([204], 1, True), ([503, 200], 2, True), ([404], 1, False), (["redirect"], 1, False)],
)
def test_the_webhook_gets_a_link_and_no_content(w, replies, attempts, delivered):
    earlier = w.refer()
    eventually(lambda: w.marked(earlier))  # and so has every referral before it
    elsewhere = RedirectResponse(w.push.url, 307)
    w.hook.reset().replies = [elsewhere if reply == "redirect" else reply for reply in replies]
    run = w.refer()
    assert eventually(lambda: w.marked(run)) == [delivered]
    assert (w.notices(run), w.push.calls) == (["review.referred"] * attempts, [])
    seen = w.hook.calls[0]
    assert (seen.path, seen.rpc["url"]) == (HOOK, f"{w.site.url}/reviews/{run}")
    assert b"survey" not in seen.body
    assert (f"not told of review {run}" in w.site.log) != delivered
    assert HOOK not in w.site.log + json.dumps(w.site.entries())


def test_a_wrong_webhook_is_not_quoted(tmp_path):
    done = Deployment(tmp_path).command("serve", DD_REVIEW_WEBHOOK=f"ftp://127.0.0.1{HOOK}")
    assert (done.returncode, "DD_REVIEW_WEBHOOK" in done.stderr) == (2, True)
    assert HOOK not in done.stderr


async def test_a_review_that_is_about_to_expire_is_warned_of_once(tmp_path):
    with WireAgent().serving() as hook:
        agent = ScriptedAgent("agent", "done")
        async with office(tmp_path, agent, **APPROVAL, review_expires_s=3600) as o:
            run, store = await o.call(), o.conductor.parts.store
            o.amend(review_expires_s=1)  # rounds are frequent, and the warning is far off
            notices = Notices(
                store, o.conductor.parts.jobs, lambda: o.profile, hook.url, "http://h"
            )
            o.conductor.parts.lifetime.attach(hear=notices.hear)
            telling = asyncio.create_task(notices.keep_telling())
            await until(lambda: hook.calls)
            await asyncio.sleep(0.3)
            assert len(hook.calls) == 1
            o.amend(review_expires_s=4 * 3600)  # the hour that is left is now the last quarter
            await until(lambda: len(hook.calls) > 1)
            later = await o.call()
            await until(lambda: len(hook.calls) > 2)
            telling.cancel()
            await asyncio.wait([telling])
            await notices.close()
    assert [(seen.rpc["invocation_id"], seen.rpc["event"]) for seen in hook.calls] == [
        (run.id, "review.referred"),
        (run.id, "review.expiring"),
        (later.id, "review.referred"),
    ]


def test_a_kill_repeats_no_call_and_no_notice_and_loses_no_decision(tmp_path, provider, cli):
    with ExitStack() as stack:
        w = World(stack, tmp_path, provider)
        calling, decided, waiting, by_hand = (w.refer() for _ in range(4))
        eventually(lambda: w.marked(by_hand))
        # With one slot, the second approved run is still before its call when the server dies.
        entry = {"url": w.agent.url, "max_concurrency": 1, "idempotent": True}
        w.site.write_agents({"depositor": entry})
        w.site.stop(signal.SIGKILL)
        w.site.start(DD_QUEUE_TIMEOUT_S=600)
        w.agent.replies = [never, wire_agent.task()]
        with ThreadPoolExecutor() as pool:
            racing = pool.map(
                lambda s: w.post(f"/reviews/{calling}", APPROVE, s), ["sam", "sue"] * 2
            )
            assert sorted(reply.status_code for reply in racing) == [200, 409, 409, 409]
        eventually(lambda: w.agent.calls)
        w.post(f"/reviews/{decided}", APPROVE).raise_for_status()
        assert len(w.agent.calls) == 1
        w.site.stop(signal.SIGKILL)

        w.site.start()
        assert w.ended(calling)["envelope"]["problem"]["type"].endswith("run-interrupted")
        assert w.ended(decided)["state"] == "completed"
        for run in (calling, decided):
            assert problem(w.post(f"/reviews/{run}", APPROVE, "sue")) == (409, "review-closed")
        assert (len(w.agent.calls), w.listed()) == (2, [waiting, by_hand])
        newest = w.refer()
        eventually(lambda: w.marked(newest))
        assert len(w.hook.calls) == 5
        w.site.stop()

        done = w.review(cli, "sam", "approve", by_hand, "--reason", "With no server.")
        assert (done.code, "completed" in done.out, len(w.agent.calls)) == (0, True, 3)
        assert cli("verify", DD_CONFIG=w.site.config).code == 0


def test_without_sign_in_the_record_says_that_the_second_person_is_asserted(tmp_path, cli):
    with WireAgent().serving() as agent:
        profile = PROFILE | {"roles": {"steward": ["urn:test:researcher", "urn:test:steward"]}}
        site = Deployment(tmp_path, {"depositor": agent.url}, profile=profile)
        run = json.loads(
            cli("call", "depositor", "--text", "hi", "--json", DD_CONFIG=site.config).out
        )
        approve = ("review", "approve", run["invocation_id"], "--reason", "Fine.", "--json")
        own = cli(*approve, DD_CONFIG=site.config)
        assert (own.code, "own work" in own.err) == (2, True)
        review = json.loads(
            cli(*approve, DD_PRINCIPAL_ID="urn:test:steward", DD_CONFIG=site.config).out
        )
        assert (review["state"], len(agent.calls)) == ("completed", 1)
        assert review["decisions"][0]["second_person"] == "asserted"
