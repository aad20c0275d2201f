"""The verdicts of the scoring rules. If one must change, `scoring.VERSION` changes with it."""

import pytest
from support.accounts import say
from support.parts import make_conductor

from dd_harness.releases import scoring
from dd_harness.releases.cases import Expectation
from dd_harness.releases.report import Admitted
from dd_harness.testing import TEST_PRINCIPAL, ScriptedAgent

NOT_MADE = Admitted(decision="allowed", unperformed="it would act")
VERDICTS = {
    "2": [
        ({}, None, "NOT_MEASURED"),
        ({"outcome": "succeeded"}, None, "PASSED"),
        ({"outcome": "abstained"}, None, "FAILED"),
        ({"problem": "policy-denied"}, None, "FAILED"),
        ({"payload": {"message_text": "fine"}}, None, "PASSED"),
        ({"payload": {"message_text": "Fine"}}, None, "FAILED"),
        ({"payload": {"absent": None}}, None, "FAILED"),
        ({"cited": []}, None, "PASSED"),
        ({"cited": ["MIT"]}, None, "FAILED"),
        ({"outcome": "succeeded"}, NOT_MADE, "PASSED"),
        ({"outcome": "referred"}, NOT_MADE, "FAILED"),
        ({"payload": {"message_text": "fine"}}, NOT_MADE, "NOT_MEASURED"),
    ]
}


@pytest.fixture
async def envelope(tmp_path):
    async with make_conductor(tmp_path, ScriptedAgent("agent", "fine")) as conductor:
        return (await conductor.invoke(say("hello"), TEST_PRINCIPAL)).envelope


async def test_a_version_always_gives_the_same_verdicts(envelope):
    for expect, admission, verdict in VERDICTS[scoring.VERSION]:
        assert scoring.score(Expectation(**expect), envelope, admission)[0] == verdict, expect
