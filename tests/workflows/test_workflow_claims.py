"""A workflow's sentences are checked against what its steps said."""

from support.parts import make_conductor
from support.workflows import flow, job, worker

from dd_harness.testing import PERMISSIVE


async def test_its_own_count_of_steps_is_no_claim_and_citations_are_no_evidence(tmp_path):
    skipped = [{"id": f"s{n}", "agent": "w", "when": "false"} for n in range(16)]
    output = {"said": "steps.a.payload.said", "more": "'Nothing else matters here.'"}
    agents = flow({"id": "a", "agent": "w"}, *skipped, output=output), worker("w", {"said": "x y"})
    terms = {"flow": {"action_class": "advise", "claims": "withhold"}, "w": "advise"}
    async with make_conductor(tmp_path, *agents, profile={**PERMISSIVE, "agents": terms}) as one:
        run = await one.invoke(job())
    assert run.document["outcome"]["statement"] == "1 of 17 steps gave an answer."
    assert run.document["outcome"]["status"] == "succeeded"
    claims = run.document["checks"]["claims"]
    assert {claim["place"] for claim in claims} <= {"/payload/said", "/payload/more"}
    assert claims and not any("hash" in claim["passage"] for claim in claims)
