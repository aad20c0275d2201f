"""The catalogue follows the configuration, the cards and the caller."""

import re
from dataclasses import replace

import httpx
import pytest
import yaml
from pydantic import BaseModel
from support.accounts import MIT, REF
from support.doubles import serving
from support.parts import make_conductor
from support.processes import Deployment, free_port

import dd_sdk
from dd_harness.audit.catalogue import MODE_RULES, describe
from dd_harness.checks.grounding import _BY_MODE
from dd_harness.testing import PERMISSIVE, ScriptedAgent
from dd_harness.testing.kit import TEST_PRINCIPAL

FIELDS = {
    *("name", "tier", "kind", "applied_layers", "consumes", "emits", "logic_paths"),
    *("knowledge_packs", "logic_packs", "model_io", "model_targets", "input_verification"),
    *("output_verification", "privacy_boundaries", "workflow", "prompt_sets", "knowledge_flow"),
    "model_fit",
}
GATES = [
    "gate:grounding-linter",
    "gate:source-check",
    "gate:identifiers",
    "gate:claims",
    "gate:privacy",
]


class Question(BaseModel):
    text: str


class Advice(dd_sdk.Grounded):
    pass


@dd_sdk.agent("advisor", grounding_mode="retrieval")
async def advisor(question: Question, run: dd_sdk.Run) -> Advice:
    """Gives advice."""
    return Advice(grounded_on=[(await run.read(REF, question.text)).reference])


def test_a_served_catalogue_changes_with_the_configuration_and_names_no_address(tmp_path):
    profile = {"profile_id": "p", "version": 1, "roles": {"admin": ["urn:test:researcher"]}}
    target = {"name": "far", "transport": "openai", "boundary": "external", "model": "m"}
    target |= {"url": f"http://127.0.0.1:{free_port()}/v1", "key": {"file": "key"}}
    (tmp_path / "key").write_text("the-model-key")
    (tmp_path / "models.yaml").write_text(yaml.dump({"system": "Be brief.", "targets": [target]}))
    with serving(lambda _: dd_sdk.asgi_app(advisor)) as url:
        deployment = Deployment(
            tmp_path,
            {"advisor": url, "down": f"http://127.0.0.1:{free_port()}", "unlisted": url},
            profile=profile | {"agents": {"advisor": "advise", "down": "advise"}},
            sources={REF: {"records": [MIT], "origin": "https://example.org/?key=1"}},
            models="models.yaml",
        )

        def catalogue():
            reply = httpx.get(f"{deployment.url}/api/harnesses", timeout=60).raise_for_status()
            assert not re.search(r"127\.0\.0\.1|://|the-model-key|Be brief", reply.text)
            assert str(tmp_path) not in reply.text
            return {item["name"]: item for item in reply.json()["items"]}

        with deployment:
            before = catalogue()
            terms = {"action_class": "advise", "witnessed": True, "models": ["far"]}
            terms["guards"] = [{"agent": "unlisted", "on": "output", "mode": "observe"}]
            changed = {"agents": {"advisor": terms}, "privacy": {"external": {"card": "refuse"}}}
            deployment.write("profile.yaml", profile | changed)
            httpx.post(f"{deployment.url}/admin/reload", json={}, timeout=60).raise_for_status()
            after = catalogue()

    assert list(before) == ["advisor", "down", *GATES]
    assert list(after) == ["advisor", *GATES, "guard:unlisted"]
    assert all(item.keys() >= FIELDS for item in (*before.values(), *after.values()))
    assert (before["down"]["available"], before["down"]["tier"]) == (False, "unknown")
    old, new = before["advisor"], after["advisor"]
    assert (old["tier"], new["tier"]) == ("contract", "witnessed")
    assert old["logic_paths"] == [{"name": "Question", "model_call": "none", "emits": ["Advice"]}]
    assert new["logic_paths"][0]["model_call"] == "external_optional"
    assert [pack["snapshot_refs"] for pack in old["knowledge_packs"]] == [[REF]]
    assert (old["model_targets"], new["model_targets"][0]["name"]) == ([], "far")
    assert new["prompt_sets"][0]["hash"] == dd_sdk.content_hash("Be brief.")
    assert new["privacy_boundaries"]["external"] == {"card": "refuse", "binary": "refuse"}
    assert new["output_verification"][-1] == {
        "by": "guard:unlisted",
        "rules": [],
        "mode": "observe",
    }
    assert before["gate:privacy"]["applies_to"] == []
    assert (
        after["gate:privacy"]["applies_to"] == after["guard:unlisted"]["applies_to"] == ["advisor"]
    )


async def test_a_source_is_shown_only_to_a_caller_with_its_scope(tmp_path):
    sources = {"staff:1": {"records": [MIT], "scope": "staff", "id_pattern": "MIT"}}
    agents = advisor, ScriptedAgent("plain", "")
    async with make_conductor(tmp_path, *agents, sources=sources) as conductor:
        without = await describe(conductor.parts.snapshot, TEST_PRINCIPAL)
        staff = await describe(conductor.parts.snapshot, replace(TEST_PRINCIPAL, scopes={"staff"}))
    assert "staff" not in without.model_dump_json()
    shown = [item.name for item in staff.items if item.knowledge_packs]
    assert shown == ["advisor", "plain", "gate:source-check", "gate:identifiers"]


async def test_a_workflow_gives_its_kind_and_steps_but_not_its_checks(tmp_path):
    flow = ScriptedAgent("flow", {}, grounding_mode="delegation")
    flow.catalogue_entry = lambda: {"kind": "workflow", "workflow": {"steps": 1}, "tier": "plain"}
    terms = {"flow": "advise", "advisor": "advise", "depositor": "deposit"}
    profile = {**PERMISSIVE, "agents": terms, "actions_requiring_approval": ["deposit"]}
    agents = flow, advisor, ScriptedAgent("depositor", "")
    async with make_conductor(tmp_path, *agents, profile=profile) as conductor:
        entry, _, depositor, *_ = (await describe(conductor.parts.snapshot, TEST_PRINCIPAL)).items
    assert (entry.kind, entry.workflow, entry.tier) == ("workflow", {"steps": 1}, "contract")
    assert entry.knowledge_flow["delegates"] == ["advisor"]
    assert depositor.applied_layers == ["profile", "schema", "steward", "ledger"]


@pytest.mark.parametrize("mode", _BY_MODE)
def test_the_rules_shown_are_those_that_the_linter_applies(mode):
    other_family = "R" if mode == "delegation" else "D"
    named = [i for rule in _BY_MODE[mode] for i in re.findall(r"\b[A-Z]\d\b", rule.__doc__)]
    assert MODE_RULES[mode] == tuple(i for i in named if i[0] != other_family)
