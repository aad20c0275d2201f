"""Rule T1 reads everything that any agent releases."""

import base64
import json

import pytest
from support.accounts import (
    MIT,
    REF,
    account,
    ask,
    citing,
    evidence,
    reference,
    retrieval,
    rules,
    say,
    span,
    the_input,
)

from dd_harness import Request
from dd_harness.domain.events import Chunk, Status
from dd_harness.testing import PERMISSIVE, ScriptedAgent, make_conductor

REAL, INVENTED, RETIRED = "1000001", "1999999", "1000000"
SUCCESSOR = {"id": "1000002", "replaces": RETIRED}
# Seven digits also stand in most hashes, and in many runs' ids.
SOURCES = {REF: {"records": [MIT, {"id": REAL}, SUCCESSOR], "id_pattern": r"\d{7}"}}


def stating(status):
    def reply(name):
        said = citing(MIT) if status == "succeeded" else {"result": {}}
        said["result"]["outcome"] = {"status": status, "statement": f"Try {name}."}
        return said

    return reply


def unpinned(name):
    record = {"id": "elsewhere", "see": name}
    shown = evidence(record, snapshot_ref="other:1")
    return account([reference(record)], [shown], [retrieval(record)])


def in_a_span(name):
    return account([reference(MIT)], [evidence(MIT)], [retrieval(MIT), span("chat", 5, on=name)])


CONTRACT = {
    "payload": lambda name: citing(MIT, advice=f"Use {name}."),
    "nested": lambda name: citing(MIT, options=[{"see": [name]}]),
    "number": lambda name: citing(MIT, number=int(name)),
    "key": lambda name: citing(MIT, **{name: True}),
    "nested key": lambda name: citing(MIT, scores={name: 1}),
    "statement": stating("succeeded"),
    "abstention": stating("abstained"),
    "referral": stating("referred"),
    "failure": stating("failed"),
    "unpinned evidence": unpinned,
    "span": in_a_span,
}


def message(*parts, **more):
    return {"messageId": "m", "role": "ROLE_AGENT", "parts": list(parts), **more}


def ending_with(*parts, **more):
    return [Status("completed", message({"text": "See:"}, *parts, **more))]


def artifact(*parts, **more):
    return [Chunk({"artifactId": "a", "parts": list(parts), **more}), Status("completed")]


PLAIN = {
    "question": lambda name: [Status("input-required", message({"text": f"Is it {name}?"}))],
    "data": lambda name: ending_with({"data": {"id": int(name)}}),
    "data key": lambda name: ending_with({"data": {name: True}}),
    "url": lambda name: ending_with({"url": f"https://example.org/{name}"}),
    "file": lambda name: artifact({"raw": base64.b64encode(name.encode()).decode()}),
    "encoded url": lambda name: ending_with({"url": f"https://example.org/{name[:3]}%3{name[3:]}"}),
    "UTF-16": lambda name: artifact({"raw": base64.b64encode(name.encode("utf-16")).decode()}),
    "artifact name": lambda name: artifact({"text": "x"}, name=name),
    "part metadata": lambda name: ending_with({"text": "x", "metadata": {"id": name}}),
    "message metadata": lambda name: ending_with(metadata={"id": name}),
    "task metadata": lambda name: [Status("completed", message({"text": "x"}), metadata={name: 1})],
    "progress": lambda name: [Status("working", message({"text": name})), *artifact({"text": "x"})],
    "chunks": lambda name: artifact({"text": name[:3]}, {"text": name[3:]}),
    "unknown field": lambda name: ending_with(see=name),
    "message, then artifact": lambda name: [
        Status("working", message({"text": f"See {name[:3]}"})),
        *artifact({"text": name[3:]}),
    ],
    "parts": lambda name: ending_with({"text": name[:3]}, {"text": name[3:]}),
}


class Speaking(ScriptedAgent):
    """A plain agent that sends the events it is given."""

    def __init__(self, *turns):
        super().__init__("agent", "unused")
        self._turns = iter(turns)

    async def call(self, call):
        for event in next(self._turns):
            yield event


def conducting(tmp_path, agent, identifiers="enforce"):
    terms = {"action_class": "advise", "identifiers": identifiers, "unresolved": "warn"}
    profile = {**PERMISSIVE, "agents": {"agent": terms}}
    return make_conductor(tmp_path, agent, profile=profile, sources=SOURCES)


def contract(*replies):
    return ScriptedAgent("agent", *replies, grounding_mode="retrieval")


@pytest.mark.parametrize("place", [*CONTRACT, *PLAIN])
async def test_an_invented_identifier_is_withheld_wherever_it_stands(tmp_path, place):
    replies = map((CONTRACT | PLAIN)[place], (REAL, INVENTED))
    agent, request = (contract, ask()) if place in CONTRACT else (Speaking, say("x"))
    async with conducting(tmp_path, agent(*replies)) as conductor:
        real, invented = await conductor.invoke(request), await conductor.invoke(request)
    assert "T1" not in rules(real)
    assert "T1" in rules(invented)
    assert invented.envelope.problem.slug == "grounding-violation"
    assert INVENTED not in json.dumps([invented.document, invented.spans, invented.output])


@pytest.mark.parametrize(("mode", "found"), [("observe", ["warning"]), ("off", [])])
async def test_a_contract_agent_s_identifiers_can_be_observed_or_let_be(tmp_path, mode, found):
    async with conducting(tmp_path, contract(CONTRACT["payload"](INVENTED)), mode) as conductor:
        envelope = (await conductor.invoke(ask())).envelope
    assert INVENTED in envelope.payload["advice"]
    assert [finding.severity for finding in envelope.checks.grounding] == found


async def test_what_the_caller_or_a_cited_record_says_is_no_invention(tmp_path):
    counted = citing(SUCCESSOR, advice=f"It replaces {RETIRED}.")
    counted["spans"].append(span("chat", 5, **{"gen_ai.usage.input_tokens": 1234567}))
    agent = contract(CONTRACT["abstention"](INVENTED), counted, CONTRACT["payload"](RETIRED))
    async with conducting(tmp_path, agent) as conductor:
        asked = Request("agent", {"schema_class": "Question", "id": int(INVENTED)})
        runs = [await conductor.invoke(request) for request in (asked, ask(), ask())]
    assert [rules(run) for run in runs] == [set(), set(), {"T1"}]


async def test_the_harness_s_own_ids_and_hashes_are_not_read_as_identifiers(tmp_path):
    agent = ScriptedAgent("agent", lambda call: account([the_input(call)]), grounding_mode="none")
    sources = {REF: {"records": [MIT], "id_pattern": r"[0-9a-f]{8}"}}
    async with make_conductor(tmp_path, agent, sources=sources) as conductor:
        assert (await conductor.invoke(ask())).envelope.outcome.status == "succeeded"


@pytest.mark.parametrize(("then", "found"), [("Found it.", set()), ("9", {"T1"})])
async def test_the_next_sentence_does_not_lengthen_a_true_identifier(tmp_path, then, found):
    said = [Status("working", message({"text": "Reading 10.1/a"})), *artifact({"text": then})]
    sources = {REF: {"records": [{"id": "10.1/a"}], "id_pattern": r"10\.\d+/\w+"}}
    async with make_conductor(tmp_path, Speaking(said), sources=sources) as conductor:
        assert rules(await conductor.invoke(say("x"))) == found


async def test_the_digits_of_an_artifact_s_uuid_are_no_identifier(tmp_path):
    said = artifact({"text": "x"}, artifactId="19999990-aaaa-4bbb-8ccc-dddddddddddd")
    async with conducting(tmp_path, Speaking(said)) as conductor:
        assert rules(await conductor.invoke(say("x"))) == set()
