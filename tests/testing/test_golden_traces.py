"""`dd-harness characterize`. The shipped traces are replayed by the test of `make eval`."""

import json
import shutil

import pytest
from support.accounts import say
from support.processes import ROOT, Deployment, command
from typer.testing import CliRunner

import dd_agents
from dd_harness import Request, Settings, build_conductor
from dd_harness.base.errors import HarnessError
from dd_harness.cli import app
from dd_harness.testing import ScriptedAgent
from dd_harness.testing.scenario import Scenario

SHIPPED = ROOT / "evals" / "golden"


def characterize(folder, *arguments):
    given = ["characterize", "--dir", str(folder), *map(str, arguments)]
    return CliRunner().invoke(app, given, catch_exceptions=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    for name in ("ordinary-denial", "turn-limit"):
        for path in SHIPPED.glob(f"{name}.*"):
            shutil.copy(path, tmp_path)
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_change_is_shown_and_written_only_for_the_case_that_is_named(folder):
    edit(folder / "ordinary-denial.yaml", "Raw data stays here.", "No raw data.")
    edit(folder / "turn-limit.yaml", "Which year?", "When?")
    before, checked = contents(folder), characterize(folder)
    assert checked.exit_code == 1 and contents(folder) == before
    assert "steps.0.envelope.policy_digest: expected" in checked.stdout
    assert characterize(folder, "accept", "ordinary-denial").exit_code == 0
    changed = {name for name, saved in contents(folder).items() if saved != before[name]}
    assert changed == {"ordinary-denial.golden.json"}
    results = json.loads(characterize(folder, "--json").stdout)["cases"]
    assert [bool(result["changes"]) for result in results] == [False, True]


def test_accepting_cannot_override_what_a_case_expects(folder):
    edit(folder / "turn-limit.yaml", "max_turns: 2", "max_turns: 3")
    before, accepted = contents(folder), characterize(folder, "accept", "turn-limit")
    assert accepted.exit_code == 1 and contents(folder) == before
    assert "steps.2.agent_calls: expected 0, found 1" in accepted.stdout


def test_a_case_without_its_golden_file_fails(folder):
    (folder / "turn-limit.golden.json").unlink()
    assert characterize(folder, "--case", "turn-limit").exit_code == 1


def test_a_known_bug_is_shown_with_what_is_wanted(folder):
    edit(folder / "turn-limit.yaml", "known_bug: false", "known_bug: true")
    with pytest.raises(HarnessError, match="needs a wanted behaviour"):
        characterize(folder)
    edit(folder / "turn-limit.yaml", "wanted: same", "wanted: A new task begins.")
    assert "a known bug; wanted: A new task begins." in characterize(folder).stdout


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("max_turns: 2", "max_turn: 2", "did you mean 'max_turns'"),
        ("{say: Here you are.}", "{say: a, hang: true}", "a reply is one of"),
        ("{call: helper, text: Biscoe", "{call: other, text: Biscoe", "not among the agents"),
    ],
)
def test_a_mistake_in_a_scenario_is_named(folder, old, new, said):
    edit(folder / "turn-limit.yaml", old, new)
    with pytest.raises(HarnessError, match=f"turn-limit.yaml: .*{said}"):
        characterize(folder)


def test_no_stop_goes_on_by_itself_or_names_a_reviewer():
    stops = sorted(SHIPPED.glob("stop-*.yaml"))
    assert len(stops) == 6
    for path in stops:
        trace = json.loads(path.with_suffix(".golden.json").read_text())
        said = json.dumps(trace["steps"])
        assert not [word for word in ("review", "steward", "referral") if word in said], path
        assert trace["afterwards"]["further_calls"] == 0 and not Scenario.load(path).known_bug


@pytest.fixture
async def own_runs(tmp_path):
    """A verified answer, a withheld one, one that cites its input, a denial and a plain answer."""
    own = dd_agents.licence_advisor, dd_agents.careless_advisor, dd_agents.description_checker
    names = [agent.name for agent in own]
    here = Deployment(tmp_path, profile={"agents": dict.fromkeys([*names, "agent"], "advise")})
    settings = Settings.from_env(config=here.config).model_copy(
        update={"sources": ROOT / "sources.yaml"}
    )
    question = {"schema_class": "Question", "text": "CC BY 4"}
    description = {
        "schema_class": "DatasetDescription",
        "title": "Penguins",
        "description": "Counts.",
    }
    requests = [*(Request(name, question) for name in names[:2]), Request(names[2], description)]
    plain = ScriptedAgent("agent", "1.10"), ScriptedAgent("unlisted", "no")
    async with build_conductor(settings, [*own, *plain]) as conductor:
        asked = (*requests, say("no"), say("007", "unlisted"))
        return here, [await conductor.invoke(request) for request in asked]


def test_one_s_own_runs_become_cases_that_replay_alone(own_runs, tmp_path, monkeypatch):
    here, runs = own_runs
    states = [run.state for run in runs]
    assert states == ["completed", "failed", "completed", "completed", "rejected"]
    monkeypatch.setenv("DD_SOURCES_CONFIG", str(ROOT / "sources.yaml"))
    for position, run in enumerate(runs):
        added = characterize(tmp_path / "mine", "add", run.id, position, "--config", here.config)
        assert added.exit_code == 0
    with pytest.raises(HarnessError, match="exists already"):
        characterize(tmp_path / "mine", "add", runs[0].id, 0, "--config", here.config)
    shutil.rmtree(here.runs)
    assert "5 of 5 traces match" in command("characterize", "--dir", tmp_path / "mine").stdout
    (step,) = json.loads((tmp_path / "mine" / "0.golden.json").read_text())["steps"]
    assert step["envelope"]["checks"] == runs[0].document["checks"]
    assert "urn:test:researcher" not in (tmp_path / "mine" / "0.yaml").read_text()
