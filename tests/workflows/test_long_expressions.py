"""A stored workflow opens however long the chains in its expressions are."""

import pytest
from support.parts import make_conductor
from support.workflows import flow, job, worker

from dd_harness.workflows.agent import Workflow


@pytest.mark.parametrize(
    ("sign", "status", "total"), [("+", "succeeded", 41), ("*", "failed", None)]
)
async def test_a_stored_workflow_with_a_long_chain_opens(tmp_path, sign, status, total):
    step = {"id": "one", "agent": "worker"}
    workflow = flow(step, output={"total": f"1 {sign} " * 40 + "1"})
    async with make_conductor(tmp_path, workflow, worker("worker")) as conductor:
        envelope = (await conductor.invoke(job())).document
    assert envelope["outcome"]["status"] == status
    assert (envelope.get("payload") or {}).get("total") == total


def test_a_new_workflow_that_is_too_deep_to_run_is_refused():
    stored = flow({"id": "one", "agent": "worker"}, output={"total": "1 * " * 40 + "1"})
    with pytest.raises(ValueError, match="group a long chain in brackets"):
        Workflow(stored.definition)
