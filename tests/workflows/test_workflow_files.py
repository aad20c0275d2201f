"""Workflows' files, their commands, and the reference workflow behind a real server."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from support.parts import make_conductor
from support.processes import ROOT, command
from support.workflows import STEWARD, ended, worker

from dd_agents import depositor, description_checker, licence_advisor
from dd_harness import Request
from dd_harness.base.errors import ConfigError
from dd_harness.upstream.models import Targets
from dd_harness.workflows.agent import Workflow, load_workflows, read_workflow

REFERENCE = ROOT / "workflows" / "deposit-readiness.yaml"
HEAD = "name: flow\naccepts: Job\noutput: {}\nsteps:\n"


def load(folder, text):
    (folder / "flow.yaml").write_text(text)
    return load_workflows(folder, {"writer": worker("writer")}, Targets())


@pytest.mark.parametrize(
    ("steps", "line", "said"),
    [
        (["id: a, agent: writer, needs: b", "id: b, agent: writer, needs: a"], 5, "a -> b -> a"),
        (["id: a, agent: writer", "id: b, agent: writr"], 6, "'writr', which is no agent; did you"),
        (["id: a, agent: writer", "id: a, agent: writer"], 6, "two steps have the id 'a'"),
        (["id: a, agent: writer, needs: [z]"], 5, "waits for 'z', which is no step"),
        (["id: a, agent: writer, input: {x: steps.z.payload}"], 5, "reads 'z', which is no step"),
        (["id: a, agent: writer", "id: b, agent: writer, when: steps.a.payload.ok"], 6, "to needs"),
        (["id: a, agent: writer", "id: b, agent: writer, needs: a, when: steps.a.x"], 6, "a.x"),
        (["id: a, agent: writer, input: {x: hello}"], 5, "text needs quotes"),
        (["id: a, agent: writer, input: {x: item}"], 5, "'item'"),
        (["id: a, agent: writer, optional: true", "id: b, agent: writer, needs: a"], 6, "optional"),
        (["id: a, agent: writer, model: m"], 5, "this has agent and model"),
        (["id: a, model: m"], 5, "no model target"),
        (["id: a-b, agent: writer"], 5, "stands in expressions"),
        (["id: a, agent: flow"], 4, "call each other: flow -> flow"),
        (["id: a, agent: writer, side_effect: true, tries: 2"], 5, "asked once"),
        (["id: a, agent: writer, verify: [{judge: writer}]"], 5, "its own answer"),
        (["id: a, agent: writer, verify: [{python: gone}]"], 5, "entry point 'gone'"),
        (["id: a, agent: writer, verify: [{json_schema: {type: x}}]"], 5, "not a JSON Schema"),
        (["id: a, pool: {members: [writer, writer]}"], 5, "listed twice"),
        (["id: a, consensus: {members: [writer], choice: '1', quorum: 2}"], 5, "quorum"),
        (["id: a, route: {goal: input.x, among: [writer]}"], 5, "no workflow with examples"),
        (["id: a, agent: writer, need: b"], 5, "did you mean 'needs'"),
    ],
)
def test_a_mistake_is_refused_at_load_by_name_and_line(tmp_path, steps, line, said):
    with pytest.raises(ConfigError, match=rf"flow\.yaml:{line}: .*{re.escape(said)}"):
        load(tmp_path, HEAD + "".join(f"  - {{{step}}}\n" for step in steps))


def test_a_schema_in_yaml_means_what_it_would_in_json(tmp_path):
    schema = {
        "type": "object",
        "additionalProperties": False,
        "required": ["1"],
        "properties": {
            "minimum": {"type": ["number", "null"], "minimum": 1.5, "enum": [2, None]},
            "1": {"type": "string", "enum": ["1", "true"], "maxLength": 4, "pattern": "1"},
            "list": {"items": {"const": True}, "uniqueItems": True},
        },
    }
    steps = [{"id": "a", "agent": "writer", "input": {"text": "'steps.z'"}}]
    document = {"name": "flow", "accepts": {"Job": schema}, "steps": steps, "output": {}}
    workflow = load(tmp_path, yaml.safe_dump(document))["flow"]
    assert workflow.definition.accepts == {"Job": schema}
    assert Workflow.restored(json.loads(json.dumps(workflow.document))).version == workflow.version


def test_the_manual_s_examples_are_workflows(tmp_path):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "workflows.md").read_text(), re.S)
    assert len(blocks) >= 4
    for block in blocks:
        (file := tmp_path / "f.yaml").write_text(block if "name:" in block[:5] else HEAD + block)
        assert read_workflow(file)[0].definition.steps


def test_graph_prints_mermaid_in_which_users_text_stays_text(tmp_path):
    steps = '  - {id: end, agent: w}\n  - {id: b, agent: w, needs: end, when: \'"<b>|" != ""\'}\n'
    (file := tmp_path / "f.yaml").write_text(HEAD + steps)
    lines = command("workflow", "graph", file).stdout.splitlines()
    assert lines[0] == "flowchart TD"
    assert '    s_end -->|"#34;#60;b#62;#124;#34; != #34;#34;"| s_b' in lines


async def test_the_reference_workflow_deposits_only_what_is_ready(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPOSITS_DIR", str(deposits := tmp_path / "deposits"))
    dataset = {"schema_class": "Dataset", "title": "Tides", "description": "Water levels. " * 10}
    dataset |= {"creators": [{"name": "A"}], "keywords": ["sea"], "issued": "2020"}
    dataset["files"] = {"a.csv": "1.2"}
    agents = read_workflow(REFERENCE)[0], description_checker, licence_advisor, depositor
    files = {"profile": ROOT / "profiles" / "default.yaml", "sources": ROOT / "sources.yaml"}
    async with make_conductor(tmp_path / "runs", *agents, **files) as conductor:
        vague, ready = [
            await conductor.invoke(Request("deposit-readiness", dataset | {"licence": licence}))
            for licence in ("BSD", "cc by 4")
        ]
        assert (vague.envelope.outcome.degraded, vague.envelope.payload["ready"]) == (True, False)
        assert (ready.state, deposits.exists()) == ("waiting", False)
        await conductor.parts.reviews.decide(ready.envelope.awaits[0], STEWARD, "approve", "Fine")
        done = (await ended(conductor, ready.id)).envelope
    assert (deposits / done.payload["deposit_id"] / "data" / "a.csv").read_text() == "1.2"
    assert [(c.source_id, c.status, c.retrieval) for c in done.checks.sources] == [
        ("CC-BY-4.0", "verified", "witnessed")
    ]


def test_the_pool_beats_random_and_round_robin_and_leaves_the_agent_that_got_worse():
    script = ROOT / "benchmarks" / "pools.py"
    done = subprocess.run([sys.executable, script, "--seeds", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_manual_has_the_routing_benchmark_s_figures():
    script = ROOT / "benchmarks" / "routing.py"
    assert subprocess.check_output([sys.executable, script], text=True) in (
        (ROOT / "docs" / "accuracy.md").read_text()
    )


def test_a_workflow_may_take_as_long_as_an_agent_and_stored_definitions_keep_their_digests():
    stored = {"name": "flow", "accepts": {"Job": {"type": "object"}}, "output": {}}
    stored["steps"] = [{"id": "a", "agent": "a"}]
    assert Workflow.restored(stored).options.timeout_s == 3600
    assert "timeout_s" not in Workflow.restored(stored).document
    for seconds in (600, 3600):
        stated = Workflow.restored(stored | {"timeout_s": seconds})
        assert stated.options.timeout_s == stated.document["timeout_s"] == seconds
