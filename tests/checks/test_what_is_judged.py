"""A rule, the assessor and a steward judge all that goes on, and nothing else goes on."""

import json
from contextlib import ExitStack
from uuid import uuid4

import httpx
import pytest
from support.issuer import issuer
from support.processes import Deployment, eventually
from support.stewards import rule
from support.wire_agent import WireAgent, chunk, status, stream, task

SECRET = "zebra-crossing"
HELLO, DATA = {"text": "hello"}, {"data": {"action": SECRET}}
ASKED = {"schema_class": "Message", "message_text": "hello"}
FINE = {"verdict": "approve", "findings": [], "risk": "low", "rationale": "It is harmless."}
PROFILE = {
    "agents": {
        "depositor": "deposit",
        "annotator": "annotate",
        "held": {"action_class": "sum-up", "review_results": True},
        "ruled": "advise",
    },
    "actions_requiring_approval": ["deposit", "annotate"],
    "assessor": {"agent": "assessor", "action_classes": ["annotate", "sum-up"]},
    "rules": [
        rule("deny", f"payload.message_text.contains('{SECRET}')", on="result", agents=["ruled"]),
        rule("deny", "size(parts) > 0", id="text-only", agents=["ruled"]),
    ],
}


class World:
    def __init__(self, stack, folder):
        self.issuer = stack.enter_context(issuer())
        self.agent, self.assessor = (stack.enter_context(WireAgent().serving()) for _ in range(2))
        agents = dict.fromkeys(PROFILE["agents"], self.agent.url) | {"assessor": self.assessor.url}
        settings = self.issuer.settings | {"projects_dir": "projects"}
        self.site = stack.enter_context(Deployment(folder, agents, profile=PROFILE, **settings))
        self.ada, self.sam = (
            self.issuer.headers("ada"),
            self.issuer.headers("sam", roles=["steward"]),
        )

    def send(self, agent, *parts, **more):
        message = {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": parts, **more}
        reply = self.site.rpc("SendMessage", {"message": message}, agent=agent, headers=self.ada)
        return reply["result"]["task"]

    def post(self, path, body, who):
        reply = httpx.post(self.site.url + path, json=body, headers=who, timeout=60)
        return reply.raise_for_status().json()

    def review(self, waiting):
        return httpx.get(self.site.url + review_of(waiting), headers=self.sam, timeout=60).json()


def review_of(waiting):
    return f"/reviews/{waiting['metadata']['dd.invocation_id']}"


def saying_on_the_way(text):
    working = status("WORKING")
    said = {"messageId": "w", "role": "ROLE_AGENT", "parts": [{"text": text}]}
    working["statusUpdate"]["status"]["message"] = said
    return stream(working, chunk("an answer"), status("COMPLETED"))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ExitStack() as stack:
        yield World(stack, tmp_path_factory.mktemp("judged"))


@pytest.fixture
def w(shared):
    shared.agent.reset()
    shared.assessor.reset().replies = [task(json.dumps(FINE))]
    return shared


def test_a_rule_on_results_reads_what_the_agent_said_on_the_way(w):
    w.agent.replies = [saying_on_the_way("thinking"), saying_on_the_way(SECRET)]
    assert w.send("ruled", HELLO)["status"]["state"] == "TASK_STATE_COMPLETED"
    denied = w.send("ruled", HELLO)
    assert SECRET not in json.dumps(denied)
    assert denied["status"]["state"] == "TASK_STATE_REJECTED"


def test_a_rule_can_read_the_parts_that_are_not_text(w):
    assert w.send("ruled", HELLO, DATA)["status"]["state"] == "TASK_STATE_REJECTED"
    assert not w.agent.calls


@pytest.mark.parametrize(("parts", "more"), [([DATA], {}), ([], {"metadata": DATA["data"]})])
def test_the_assessor_is_shown_all_that_the_agent_would_get(w, parts, more):
    w.send("annotator", HELLO, *parts, **more)
    assert SECRET.encode() in w.agent.calls[0].body
    assert SECRET.encode() in w.assessor.calls[0].body


def test_the_assessor_is_shown_all_that_the_caller_would_get(w):
    w.agent.replies = [saying_on_the_way(SECRET)]
    assert SECRET in json.dumps(w.send("held", HELLO))
    assert SECRET.encode() in w.assessor.calls[0].body


def test_a_review_shows_the_metadata_that_the_agent_would_get(w):
    assert SECRET in json.dumps(w.review(w.send("depositor", HELLO, metadata=DATA["data"])))


def test_a_review_shows_the_project_as_the_agent_would_get_it(w, cli):
    project = w.post("/projects", {"title": "A survey"}, w.ada)["id"]

    def inventory(path):
        files = [{"path": path, "size": 1, "columns": ["name"]}]
        w.post(f"/projects/{project}/inventories", {"name": "raw", "files": files}, w.ada)

    inventory("patients.csv")
    waiting = w.site.task("depositor", ASKED, project=project, headers=w.ada)
    inventory("harmless.csv")
    assert "patients.csv" in json.dumps(w.review(waiting))
    token, run = w.issuer.token("sam", roles=["steward"]), waiting["metadata"]["dd.invocation_id"]
    assert "patients.csv" in cli("review", "show", run, DD_TOKEN=token, DD_CONFIG=w.site.config).out


def test_an_approval_does_not_serve_an_agent_that_was_upgraded_a_moment_ago(w, cli):
    waiting = w.send("depositor", HELLO)
    w.agent.card = {"version": "2"}
    token, run = w.issuer.token("sam", roles=["steward"]), waiting["metadata"]["dd.invocation_id"]
    approve = ("review", "approve", run, "--reason", "In order.")
    refused = cli(*approve, DD_TOKEN=token, DD_CONFIG=w.site.config)
    assert refused.code and "the agent's version" in refused.err
    review = w.review(waiting)
    assert (review["state"], review["decisions"], w.agent.calls) == ("waiting", [], [])
    assert (
        review["accept"] in cli("review", "show", run, DD_TOKEN=token, DD_CONFIG=w.site.config).out
    )
    assert (
        cli(*approve, "--accept", review["accept"], DD_TOKEN=token, DD_CONFIG=w.site.config).code
        == 0
    )
    eventually(lambda: w.review(waiting)["state"] == "completed")
