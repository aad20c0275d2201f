import subprocess
import sys

import bagit
import pytest
import yaml
from support.processes import ROOT

import dd_agents
from dd_harness.domain.request import Request
from dd_harness.testing import make_conductor

DATASET = {
    "title": "Body sizes of three penguin species, Palmer Archipelago, 2007 to 2009",
    "description": "Bill length, bill depth, flipper length and body mass of adult penguins, "
    "measured by hand at their nests on three islands in three breeding seasons.",
    "creators": [{"name": "Josiah Carberry", "orcid": "https://orcid.org/0000-0002-1825-0097"}],
    "licence": "CC0-1.0",
    "keywords": ["penguins"],
    "issued": "2020-07",
}


@pytest.fixture
async def ask(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPOSITS_DIR", str(tmp_path / "deposits"))
    agents = [getattr(dd_agents, name) for name in dd_agents.__all__]
    async with make_conductor(tmp_path / "runs", *agents, sources=ROOT / "sources.yaml") as harness:

        async def ask(agent, schema_class, **fields):
            view = await harness.invoke(Request(agent, {"schema_class": schema_class, **fields}))
            return view.envelope

        yield ask


def test_the_script_reproduces_the_pinned_table(tmp_path):
    script = [sys.executable, ROOT / "scripts/build_spdx.py", tmp_path / "spdx.jsonl"]
    printed = yaml.safe_load(subprocess.check_output(script))
    pin, *_ = yaml.safe_load((ROOT / "sources.yaml").read_text())["sources"]
    assert printed == {"snapshot_ref": pin["snapshot_refs"][0], "sha256": pin["sha256"]}
    assert (tmp_path / "spdx.jsonl").read_bytes() == (ROOT / pin["path"]).read_bytes()


async def test_each_licence_in_the_advice_is_witnessed_and_verified(ask):
    envelope = await ask("licence-advisor", "Question", text="MIT licence, or Apache 2")
    found = [(item["spdx_id"], item["osi_approved"]) for item in envelope.payload["licences"]]
    assert found == [("MIT", True), ("Apache-2.0", True)]
    checks = [(check.status, check.retrieval) for check in envelope.checks.sources]
    assert checks == [("verified", "witnessed")] * 2


async def test_a_deprecated_id_is_flagged_with_its_successor(ask):
    (licence,) = (await ask("licence-advisor", "Question", text="LGPL-2.1+")).payload["licences"]
    assert licence["deprecated"]
    assert licence["notes"] == ["This id is deprecated; use LGPL-2.1-or-later."]


@pytest.mark.parametrize(("text", "said"), [("BSD", "BSD-3-Clause"), ("ask me", "no SPDX licence")])
async def test_the_advisor_abstains_when_unsure(ask, text, said):
    envelope = await ask("licence-advisor", "Question", text=text)
    assert (envelope.outcome.status, envelope.payload) == ("abstained", None)
    assert said in envelope.outcome.statement


async def test_advice_stands_without_its_model_and_says_it_is_degraded(ask, monkeypatch):
    monkeypatch.setenv("DD_ADVISOR_MODEL", "absent")
    envelope = await ask("licence-advisor", "Question", text="cc0")
    assert (envelope.outcome.status, envelope.outcome.degraded) == ("succeeded", True)
    assert "explanation" not in envelope.payload


async def test_the_careless_advisor_is_caught_by_the_source_check(ask):
    envelope = await ask("careless-advisor", "Question", text="MIT")
    assert [finding.rule for finding in envelope.checks.grounding] == ["S1"]
    assert envelope.payload is None


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        ({}, []),
        (
            {"description": "南极半岛三个岛屿上成年企鹅的喙长喙深鳍长和体重" * 2, "issued": "2020"},
            [],
        ),
        ({"title": "final_v2.xlsx"}, ["title"]),
        ({"description": "TODO"}, ["description", "description"]),
        ({"creators": [{"name": "J", "orcid": "0000-0002-1825-0079"}]}, ["creators/0/orcid"]),
        ({"creators": [], "keywords": [" "], "licence": ""}, ["creators", "licence", "keywords"]),
        ({"issued": "2021-02-29"}, ["issued"]),
        ({"issued": "01/02/2024"}, ["issued"]),
    ],
)
async def test_the_checker_names_each_gap(ask, change, fields):
    report = (await ask("description-checker", "DatasetDescription", **DATASET | change)).payload
    assert [gap["field"] for gap in report["gaps"]] == fields
    assert report["ready"] == (not fields)


async def test_a_deposit_is_one_valid_bag_until_it_is_withdrawn(ask, tmp_path):
    for _ in range(2):
        done = await ask("depositor", "Deposit", title="Two\nlines", files={"a.csv": "é,1\r\n"})
        assert done.outcome.status == "succeeded"
    assert done.model_dump(mode="json")["checks"]["claims"] == []  # no evidence has its new id
    (folder,) = (tmp_path / "deposits").iterdir()
    assert folder.name == done.payload["deposit_id"]
    assert bagit.Bag(str(folder)).is_valid()
    assert (folder / "data/a.csv").read_bytes() == "é,1\r\n".encode()
    for status in ("succeeded", "abstained"):
        withdrawn = await ask("withdrawer", "Withdrawal", deposit_id=folder.name)
        assert (withdrawn.outcome.status, folder.exists()) == (status, False)


@pytest.mark.parametrize("name", ["../a", "a/b", "..", "a\n", ""])
async def test_a_file_name_that_is_a_path_is_not_accepted(ask, tmp_path, name):
    envelope = await ask("depositor", "Deposit", title="T", files={name: ""})
    assert envelope.problem.slug == "input-not-accepted"
    assert not (tmp_path / "deposits").exists()
