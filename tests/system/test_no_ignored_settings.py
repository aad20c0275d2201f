"""A setting does what it says or stops start-up, and what is not metered is shown as unknown."""

import json
from importlib.metadata import version

import pytest
from support.accounts import say
from support.issuer import issuer
from support.parts import build_conductor, make_conductor
from support.processes import ROOT, Deployment, command
from support.releasing import Releasing, atlas
from support.wire_agent import WireAgent

from dd_harness import HarnessError, Settings
from dd_harness.audit.figures import figures
from dd_harness.testing import PERMISSIVE, TEST_PRINCIPAL, ScriptedAgent

TARGET = {"name": "m", "transport": "openai", "boundary": "local", "model": "m"}
WITH_MODEL = {"action_class": "advise", "models": ["m"]}
TOKENS = {"per": "agent", "window": "day", "tokens": 9}


@pytest.fixture(scope="module")
def wire():
    with WireAgent().serving() as agent:
        yield agent


def deployed(folder, wire, budget, terms=WITH_MODEL, grant=True):
    agents = {"own": wire.url, "ours": {"url": wire.url, "grant": grant}}
    profile = {"agents": {"own": "advise", "ours": terms}, "budgets": [budget]}
    deployment = Deployment(folder, agents, profile=profile, models="models.yaml")
    deployment.write("models.yaml", {"targets": [TARGET | {"url": wire.url}]})
    return deployment


def built(deployment):
    return build_conductor(Settings.from_env(config=deployment.config))


@pytest.mark.parametrize(
    ("budget", "more", "said"),
    [
        (TOKENS, {"terms": "advise"}, "cannot see ours, own"),
        (TOKENS, {"grant": False}, "cannot see ours, own"),
        (TOKENS, {"terms": WITH_MODEL | {"model_call": "none"}}, "cannot see ours, own"),
        (TOKENS, {"terms": WITH_MODEL | {"models": ["typo"]}}, "cannot see ours, own"),
        (TOKENS | {"agents": ["own"], "calls": 5}, {}, "cannot see own"),
        (TOKENS | {"agents": ["own"], "tokens": None, "money": {"EUR": 1}}, {}, "cannot see own"),
        (TOKENS | {"agents": ["onw"], "tokens": None, "calls": 1}, {}, "names no agent"),
    ],
)
def test_a_budget_that_can_see_no_agent_stops_start_up(tmp_path, wire, budget, more, said):
    with pytest.raises(HarnessError, match=rf"profile.yaml:\d+: budget 1 .*{said}"):
        built(deployed(tmp_path, wire, budget, **more))


async def test_a_reload_that_would_blind_a_budget_is_refused(tmp_path, wire):
    async with built(deployed(tmp_path, wire, TOKENS)) as conductor:
        deployed(tmp_path, wire, TOKENS, terms="advise")
        with pytest.raises(HarnessError, match="limits nothing"):
            await conductor.reload()
        assert conductor.parts.snapshot.profile.agents["ours"].models == ("m",)


async def test_a_release_whose_budget_can_see_no_agent_is_refused(tmp_path):
    with issuer() as provider:
        async with Releasing(tmp_path, provider).running(atlas) as people:
            profile = people.conductor.parts.snapshot.profile.document | {"budgets": [TOKENS]}
            refusal = await people.refusal("sam", "/releases", {"profile": profile})
    assert refusal.startswith("invalid-params") and "cannot see atlas" in refusal


async def test_a_budget_sees_what_its_agent_delegates(tmp_path, wire):
    deployed(tmp_path, wire, TOKENS)
    agents = ScriptedAgent("lead", grounding_mode="delegation"), ScriptedAgent("ours", grant=True)

    def conductor(**terms):
        named = {"lead": {"action_class": "advise", **terms}, "ours": WITH_MODEL}
        profile = {**PERMISSIVE, "agents": named, "budgets": [TOKENS | {"agents": ["lead"]}]}
        return make_conductor(tmp_path, *agents, profile=profile, models=tmp_path / "models.yaml")

    await conductor().close()
    with pytest.raises(HarnessError, match="cannot see lead"):
        conductor(delegates=[])


def test_check_names_the_agents_that_a_budget_cannot_see_and_terms_that_do_nothing(tmp_path, wire):
    deployment = deployed(tmp_path, wire, TOKENS, WITH_MODEL | {"witnessed": True})
    lines = json.loads(deployment.command("check", "--json").stdout)["checks"]
    found = {line["status"]: line["detail"] for line in lines}
    assert "budget 1 (tokens) cannot see own:" in found["warning"]
    assert "`witnessed` does nothing" in found["failed"]


async def test_the_use_of_an_agent_that_is_not_metered_is_unknown(tmp_path):
    agents = ScriptedAgent("agent", "hi"), ScriptedAgent("unlisted")
    profile = {**PERMISSIVE, "agents": {"agent": "advise"}}
    async with make_conductor(tmp_path, *agents, profile=profile) as conductor:
        for name in ("agent", "unlisted"):
            await conductor.invoke(say("", name))
        found = await figures(conductor.parts.store, TEST_PRINCIPAL, "day")
    for row in (found.total, found.agents["agent"]):
        assert (row.input_tokens, row.cost, row.unmetered_runs) == (None, None, 1)
    refused = found.agents["unlisted"]
    assert (refused.input_tokens, refused.cost, refused.unmetered_runs) == (0, {}, 0)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"oidc_roles_claim": "roles"}, "oidc_roles_claim .* without oidc_issuer"),
        ({"oidc_tenant_claim": "org"}, "oidc_tenant_claim .* without oidc_issuer"),
        ({"principal_id": None, "principal_name": "Ada"}, "without principal_id"),
        ({"replica_url": "http://127.0.0.1:1"}, "without database_url"),
        ({"write_crate": True, "database_url": "postgresql://127.0.0.1:1/x"}, "write_crate"),
        ({"max_reading_bytes": 2048}, "twice max_body_bytes"),
    ],
)
def test_a_setting_that_could_do_nothing_stops_start_up(tmp_path, settings, said):
    with pytest.raises(HarnessError, match=said):
        built(Deployment(tmp_path, **settings))


def test_a_variable_that_is_named_by_the_usual_rule_is_not_passed_over(monkeypatch):
    monkeypatch.setenv("DD_MODELS", "models.yaml")
    with pytest.raises(HarnessError, match="did you mean DD_MODELS_CONFIG"):
        Settings.from_env()


async def test_the_test_kit_applies_its_settings_or_refuses_them(tmp_path):
    agent = ScriptedAgent("agent", "hi")
    async with make_conductor(tmp_path, agent, require_release=True, principal_id="ada") as one:
        envelope = (await one.invoke(say("", "agent"))).envelope
    assert (envelope.problem.slug, agent.calls) == ("release-required", [])
    assert envelope.acting_for.principal_id == "ada"
    with pytest.raises(HarnessError, match="which is no agent"):
        make_conductor(tmp_path, workflows=ROOT / "workflows")
    with pytest.raises(HarnessError, match="push_hosts does nothing"):
        make_conductor(tmp_path, push_hosts=["localhost"])


@pytest.mark.parametrize("url", [None, "https://gw.example/"])
async def test_a_program_that_ends_right_after_a_referral_tells_the_webhook(tmp_path, wire, url):
    with WireAgent().serving() as hook:
        waits = {"actions_requiring_approval": ["advise"]}
        told = {"review_webhook": hook.url, "harness_url": url}
        async with built(Deployment(tmp_path, {"a": wire.url}, profile=waits, **told)) as conductor:
            run = await conductor.invoke(say("", "a"))
        (notice,) = (call.rpc for call in hook.calls)
    assert (notice["invocation_id"], notice["url"]) == (run.id, url and f"{url}reviews/{run.id}")


def test_the_version_needs_no_settings():
    done = command("--version")
    assert (done.returncode, done.stdout) == (0, f"dd-harness {version('dd-harness')}\n")
