"""`check --explain` and `check --schemas`."""

import json
import re

import jsonschema_rs
import pytest
import yaml
from support.processes import ROOT, Deployment

from dd_harness.cli.schemas import FILES, schema_files

PAGE = (ROOT / "docs" / "control.md").read_text()
PROFILE = yaml.safe_load(
    re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1].replace(" on:", " 'on':")
)


def deposit(**fields):
    return json.dumps({"agent_id": "depositor", "input": {"schema_class": "Deposit", **fields}})


@pytest.fixture
def explain(tmp_path, cli):
    agents = {
        name: {"url": "http://127.0.0.1:8101", "disabled": True} for name in ("depositor", "new")
    }
    deployment = Deployment(tmp_path, agents, profile=PROFILE)
    yield lambda *given, **more: cli(
        "check", "--config", deployment.config, "--explain", *given, **more
    )
    assert not deployment.runs.exists()


@pytest.mark.parametrize(
    ("gb", "options", "decision", "rule"),
    [
        (1, [], "allow", None),
        (500, [], "deny", "too-large"),
        (500, ["--role", "steward"], "allow", "stewards"),
        (500, ["--principal", "https://id.example.org/sam"], "allow", "stewards"),
        (
            500,
            [
                "--principal",
                "https://id.example.org/portal",
                "--role",
                "steward",
                "--on-behalf-of",
                "u",
            ],
            "deny",
            "too-large",
        ),
        (1, ["--result", '{"embargo_months": 36}'], "refer", "long-embargo"),
        (1, ["--result", '{"payload": {"embargo_months": 6}}'], "allow", None),
        (1, ["--result", '{"outcome": {"status": "abstained"}}'], "allow", None),
        (1, ["--at", "2019-12-31"], "deny", None),
    ],
)
def test_it_names_the_rule_that_decides_in_the_manual_s_profile(
    explain, gb, options, decision, rule
):
    done = explain(deposit(size_gb=gb), *options, "--json")
    told = json.loads(done.out)
    assert (told["decision"], told["stages"][-1]["rule"]) == (decision, rule)
    assert done.code == (decision == "deny")


def test_it_says_what_became_of_every_rule(explain):
    done = explain(
        "-", "--at", "2030-01-05T12:00+01:00", stdin=deposit(size_gb=500).encode("utf-16")
    )
    assert done.out == re.search(r"```text\n(deny.*?)```", PAGE, re.DOTALL)[1]
    assert "the fact 'size_gb' is missing" in explain(deposit()).out
    assert "does not list the agent" in explain('{"agent_id": "new", "input": {}}').out


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["{"], "--explain"),
        (["[]"], "not a JSON object"),
        (['{"size_gb": 1}'], "not a request"),
        (["@/no/such/file"], "cannot be read"),
        (['{"agent_id": "x", "input": {}}'], "no agent named 'x'"),
        ([deposit(), "--at", "noon"], "--at"),
        ([deposit(), "--result", '{"payload": {}, "outcome": 3}'], "no status"),
        ([deposit(), "--on-behalf-of", "u"], "act for others"),
    ],
)
def test_a_wrong_question_gets_its_cause(explain, given, cause):
    done = explain(*given)
    assert (done.code, cause in done.err) == (2, True), done.err


@pytest.fixture(scope="module")
def schemas():
    files = schema_files().items()
    return {
        name.split(".")[0]: jsonschema_rs.validator_for(json.loads(text)) for name, text in files
    }


def as_an_editor_reads(text):
    """YAML 1.2, in which `on` and `off` are words and a date is text."""
    quoted = re.sub(
        r"(?<![\w'\"-])(on|off|\d{4}-\d\d-\d\d)(?=[:,}]|\s*(#|$))", r"'\1'", text, flags=re.M
    )
    return json.loads(json.dumps(yaml.safe_load(quoted), default=str))


def test_the_reference_files_and_the_manual_s_profile_fit_their_schemas(schemas):
    files = {name: f"{name}.yaml" for name in ("harness", "agents", "sources")}
    for name, path in (files | {"profile": "profiles/default.yaml"}).items():
        schemas[name].validate(as_an_editor_reads((ROOT / path).read_text()))
    schemas["profile"].validate(json.loads(json.dumps(PROFILE, default=str)))


TARGET = "name: m, transport: openai, boundary: local, url: 'http://127.0.0.1:1', model: m"


@pytest.mark.parametrize(
    ("name", "text", "valid"),
    [
        ("profile", "agents: {a: advise, b: {action_class: advise, identifiers: off}}", True),
        (
            "profile",
            "privacy: {stored: redact, external: {email: refuse, phone_regions: GB}}",
            True,
        ),
        ("profile", "effective: {since: 2026-01-01}\nrules:\nmax_turns: '5'", True),
        ("profile", "budgets: [{per: agent, window: day, money: {EUR: 1.5, USD: '2'}}]", True),
        ("profile", "rules: [{id: 1, when: true, then: deny, reason: r, on: result}]", True),
        ("profile", "agent: {a: advise}", False),
        ("profile", "agents: {a: {action_class: advise, witnesed: true}}", False),
        ("profile", "roles: {stewart: [a]}", False),
        ("profile", "privacy: {stored: hide}", False),
        ("profile", "max_turns: many", False),
        ("profile", "max_turns: 0", False),
        ("profile", "rules: [{id: r, when: 'true', then: denny, reason: r}]", False),
        ("profile", "budgets: [{per: agent, window: day, money: {euro: 1}}]", False),
        ("harness", "push_hosts: a.example, b.example\nwrite_crate: no\nruns: runs", True),
        ("harness", "oidc_isuer: https://example.org", False),
        ("agents", "agents: [{name: 7, url: 'http://127.0.0.1:1', timeout_s: 2.5}]", True),
        ("agents", "agents: [{name: a}]", False),
        ("sources", "sources: [{snapshot_refs: [a], path: a, id_field: id, sha: x}]", False),
        ("models", f"targets: [{{{TARGET}, allow_params: top_k}}]", True),
        ("models", f"targets: [{{{TARGET}, key: sk-pasted}}]", False),
    ],
)
def test_a_schema_and_the_harness_agree(schemas, name, text, valid):
    document = as_an_editor_reads(
        ("profile_id: p\nversion: 1.5\n" if name == "profile" else "") + text
    )
    assert schemas[name].is_valid(document) == valid
    as_text = yaml.load(
        yaml.safe_dump({k: v for k, v in document.items() if v is not None}), yaml.BaseLoader
    )
    if valid:
        FILES[name].model_validate(as_text)
    else:
        with pytest.raises(ValueError, match="validation error"):
            FILES[name].model_validate(as_text)


def test_the_command_writes_schemas_with_descriptions_and_needs_no_settings(tmp_path, cli):
    assert cli("check", "--schemas", tmp_path / "new").code == 0
    assert sorted(path.name.split(".")[0] for path in (tmp_path / "new").iterdir()) == sorted(FILES)
    profile = json.loads((tmp_path / "new" / "profile.schema.json").read_text())
    assert all(
        "description" in key for key in profile["definitions"]["Rule"]["properties"].values()
    )
    blocked = cli("check", "--schemas", tmp_path / "new" / "profile.schema.json")
    assert (blocked.code, "cannot be written" in blocked.err) == (2, True)
