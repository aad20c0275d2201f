"""A workflow behind a real server with signed-in people, and its commands."""

import json
import signal

import httpx
import pytest
from support.issuer import issuer
from support.processes import Deployment
from support.wire_agent import WireAgent

from dd_sdk import Client

FLOW = """\
name: flow
accepts: Job
examples: [Store my files]
steps:
  - {id: ask, agent: advisor, input: {message_text: input.text}}
  - {id: act, agent: depositor, needs: ask, when: has(input.act), input: {message_text: "'go'"}}
output: {said: steps.ask.payload.message_text}
"""
PROFILE = {
    "agents": {"flow": "advise", "advisor": "advise", "depositor": "deposit"},
    "actions_requiring_approval": ["deposit"],
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with issuer() as provider, WireAgent().serving() as agent:
        agents = dict.fromkeys(("advisor", "depositor"), agent.url)
        folder = tmp_path_factory.mktemp("workflows")
        site = Deployment(folder, agents, profile=PROFILE, workflows="flows", **provider.settings)
        site.file, site.agent = folder / "flows" / "flow.yaml", agent
        site.file.parent.mkdir()
        site.file.write_text(FLOW)
        site.tokens = {name: provider.token(name, roles=["steward"]) for name in ("ada", "sam")}
        with site:
            yield site


def headers(site, who):
    return {"Authorization": f"Bearer {site.tokens[who]}", "A2A-Version": "1.0"}


def test_steps_show_on_the_stream_and_a_pause_survives_a_kill(site):
    data = {"agent_id": "flow", "input": {"schema_class": "Job", "text": "hello", "act": True}}
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"data": data}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage"}
    reply = httpx.post(
        f"{site.url}/a2a",
        json=call | {"params": {"message": message}},
        headers=headers(site, "ada"),
        timeout=60,
    )
    events = [json.loads(x[5:])["result"] for x in reply.text.splitlines() if x[:5] == "data:"]
    *progress, last = (event["statusUpdate"] for event in events if "statusUpdate" in event)
    assert [tuple(u["metadata"]["dd.step"].values()) for u in progress if "metadata" in u] == [
        ("ask", "started"),
        ("ask", "succeeded"),
        ("act", "started"),
        ("act", "waiting"),
    ]
    assert "answer" not in json.dumps(progress)
    assert last["status"]["state"] == "TASK_STATE_AUTH_REQUIRED"

    site.stop(signal.SIGKILL)
    site.start()
    review = f"{site.url}/reviews/{last['metadata']['dd.review']['invocation_id']}"
    said = {"decision": "approve", "reason": "Fine"}
    codes = [
        httpx.post(review, json=said, headers=headers(site, who), timeout=60).status_code
        for who in ("ada", "sam")
    ]
    with Client(site.url, site.tokens["ada"]) as client:
        result = client.wait(last["taskId"], timeout=60)
    assert (codes, result.payload["said"], len(site.agent.calls)) == ([403, 200], "answer", 2)
    for path in (f"/runs/{result.invocation_id}/crate", "/runs", "/api/harnesses"):
        got = httpx.get(site.url + path, headers=headers(site, "ada"), timeout=60)
        assert got.status_code == 200
    (entry,) = [item for item in got.json()["items"] if item["kind"] == "workflow"]
    assert entry["knowledge_flow"]["delegates"] == ["advisor", "depositor"]
    replayed = site.command("workflow", "replay", result.invocation_id)
    assert (replayed.returncode, result.workflow["result_hash"] in replayed.stdout) == (0, True)
    assert "Traceback" not in site.log


def test_run_goes_through_the_server_unless_that_has_another_version(site, cli):
    token = {"DD_TOKEN": site.tokens["ada"]}
    done = cli("workflow", "run", site.file, '{"text": "hi"}', DD_CONFIG=site.config, **token)
    assert (done.code, "its condition is false" in done.out) == (0, True), done.err
    (other := site.folder / "other.yaml").write_text(FLOW + "retries: 0\n")
    done = cli("workflow", "run", other, '{"text": "hi"}', DD_CONFIG=site.config, **token)
    assert (done.code, "as this file has it" in done.err) == (2, True)


def test_check_says_what_the_profile_would_refuse(site, cli):
    assert cli("workflow", "check", site.file, DD_CONFIG=site.config).code == 0
    (other := site.folder / "new.yaml").write_text(FLOW.replace("name: flow", "name: new"))
    done = cli("workflow", "check", other, DD_CONFIG=site.config)
    assert (done.code, "add `new: advise`" in done.out) == (1, True)


def test_with_no_server_an_approval_takes_the_workflow_to_its_end(tmp_path, cli):
    with WireAgent().serving() as agent:
        agents = dict.fromkeys(("advisor", "depositor"), agent.url)
        site = Deployment(tmp_path, agents, profile=PROFILE | {"roles": {"steward": ["urn:sam"]}})
        (file := tmp_path / "flow.yaml").write_text(FLOW)
        done = cli(
            "workflow", "run", file, '{"text": "hi", "act": true}', "--json", DD_CONFIG=site.config
        )
        paused = json.loads(done.out)
        steward = {"DD_PRINCIPAL_ID": "urn:sam", "DD_WORKFLOWS": file}
        done = cli(
            "review",
            "approve",
            *paused["awaits"],
            "--reason",
            "Fine",
            **steward,
            DD_CONFIG=site.config,
        )
        assert (done.code, len(agent.calls)) == (0, 2), done.err
    last = site.entries()[-1]["header"]
    assert (last["run"], last["facts"]["state"]) == (paused["invocation_id"], "completed")
