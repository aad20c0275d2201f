"""Reviews that version 1 left waiting can be decided, and are bound like new ones."""

import shutil
from dataclasses import replace

import pytest
from support.parts import build_conductor
from support.processes import ROOT
from support.releasing import atlas

from dd_harness import Principal, Settings
from dd_harness.conductor import reviews
from dd_harness.domain.profile import Profile
from dd_harness.testing import ScriptedAgent

STEWARD = Principal("urn:example:second", "Second", roles=frozenset({"steward"}))


@pytest.mark.parametrize(("edited", "told"), [("plain", []), ("depositor", ["the agent's terms"])])
async def test_a_waiting_review_of_version_1_is_approved(tmp_path, monkeypatch, edited, told):
    for module in (reviews, reviews):  # before they expire
        monkeypatch.setattr(
            module, "stamp", lambda at=None, real=module.stamp: real(at) if at else ""
        )
    folder = shutil.copytree(ROOT / "tests/fixtures/v1/deployment", tmp_path / "v1")
    plain, depositor = ScriptedAgent("plain", "Fine."), ScriptedAgent("depositor", "Deposited.")
    settings = Settings.from_env(config=folder / "harness.yaml")
    conductor = build_conductor(settings, [atlas, plain, depositor])
    try:
        document = conductor.parts.snapshot.profile.model_dump(mode="json")
        document["agents"][edited]["max_reads"] = 5
        conductor.parts.snapshots.current = replace(
            conductor.parts.snapshot, profile=Profile.model_validate(document)
        )
        queue = (await conductor.parts.reviews.page(STEWARD, reviews.ReviewSearch()))["items"]
        records = [
            await conductor.parts.reviews.referred(one["invocation_id"], STEWARD) for one in queue
        ]
        run = next(record for record in records if "step" not in record.facts)
        review = await conductor.parts.reviews.describe(run, STEWARD)
        assert review["changes"] == told
        decided = await conductor.parts.reviews.decide(
            run.id, STEWARD, "approve", "Fine.", accept=review["accept"]
        )
        assert ((await conductor.resume(decided)).state, len(depositor.calls)) == ("completed", 1)
    finally:
        await conductor.close()
