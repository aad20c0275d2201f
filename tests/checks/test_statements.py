"""Where one statement of an agent ends and the next begins."""

import pytest
from support.accounts import say

from dd_harness.domain.answer import Output, answer_text
from dd_harness.domain.events import Status
from dd_harness.testing import PERMISSIVE, ScriptedAgent, make_conductor


def message(number, text):
    return {"messageId": str(number), "role": "ROLE_AGENT", "parts": [{"text": text}]}


@pytest.mark.parametrize(
    ("pieces", "hidden"),
    [
        (["Your card is ", "4111", "1111", "1111", "1111", "Done."], "1111"),
        (["IBAN ", "GB82", "WEST", "1234", "5698", "7654", "32", "All done."], "7654"),
        (["Step 1", "+44 20", " 7946", " 0958", "2 steps done"], "0958"),
        (["Use Pwd=Tr0", "Ubador", "99;"], "Ubador"),
        (["Card 411", "Card 411111111111111", "Card 4111111111111111"], "411"),
    ],
)
async def test_a_value_in_pieces_is_found_between_other_statements(tmp_path, pieces, hidden):
    events = [Status("working", message(*piece)) for piece in enumerate(pieces)]
    agent = ScriptedAgent("agent", [*events, Status("completed")])
    profile = {**PERMISSIVE, "privacy": {"stored": "redact"}}
    async with make_conductor(tmp_path, agent, profile=profile) as conductor:
        view = await conductor.invoke(say("go"))
    assert hidden not in "".join(p["text"] for m in view.output.messages for p in m["parts"])


@pytest.mark.parametrize(
    ("pieces", "last", "whole"),
    [
        (["Use ", "CC0."], {"data": {"tokens": 2}}, "Use CC0."),
        (["Use ", "CC0."], {"text": "\n"}, "Use CC0."),
        (["CC", "0", "."], {"text": ""}, "CC0."),
        (["東", "京", "です"], {"text": ""}, "東京です"),
        (["Looking it up."], {"data": {"licence": "CC0"}}, ""),
    ],
)
def test_the_answer_in_status_messages_outlives_an_artifact_with_no_text(pieces, last, whole):
    history = [{"messageId": text, "parts": [{"text": text}]} for text in pieces]
    artifacts = [{"artifactId": "a", "parts": [last]}]
    assert answer_text(Output(history=history, artifacts=artifacts)) == whole
