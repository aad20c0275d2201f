"""Agents that end runs in every way, for tests of what is read back."""

from dd_harness.domain.events import Status
from dd_harness.domain.request import Request
from dd_harness.testing import ScriptedAgent
from dd_sdk.hashing import content_hash
from support.parts import make_conductor

SECRET = "invented-by-the-agent"
"""In everything that the careless agent says."""
RECORDS = [{"id": "MIT", "name": "MIT License"}, {"id": 'odd id <é> #1/"x"', "name": "Odd"}]
ACTIONS = {
    **dict.fromkeys(("honest", "careless", "plain", "asking", "slow"), "advise"),
    "depositor": "deposit",
}
PROFILE = {
    "profile_id": "test",
    "version": 1,
    "agents": ACTIONS,
    "actions_requiring_approval": ["deposit"],
}


def answer_citing(records, text="Use this."):
    refs = [{"source_id": r["id"], "content_hash": content_hash(r)} for r in records]
    evidence = [
        ref | {"snapshot_ref": "licences:1", "content": record}
        for ref, record in zip(refs, records, strict=True)
    ]
    when = {"start": "2026-01-01T00:00:00Z", "end": "2026-01-01T00:00:01Z"}
    result = {
        "outcome": {"status": "succeeded", "statement": text},
        "payload": {"schema_class": "Answer", "text": text, "grounded_on": refs},
        "evidence": evidence,
    }
    spans = [{"name": "retrieval", **when, "attributes": ref} for ref in refs]
    return {"result": result, "spans": spans}


def agents():
    """The profile does not permit `barred`, and refers `depositor` to a steward."""
    invented = answer_citing([RECORDS[0], {"id": SECRET}], SECRET)
    return [
        ScriptedAgent("honest", answer_citing(RECORDS), grounding_mode="retrieval"),
        ScriptedAgent("careless", invented, grounding_mode="retrieval"),
        ScriptedAgent("barred", {}, grounding_mode="none"),
        ScriptedAgent("depositor", {}, grounding_mode="none", action_class="deposit"),
        ScriptedAgent("plain", "Hello."),
        ScriptedAgent("asking", Status("input-required")),
        ScriptedAgent("slow", [600, "Late."]),
    ]


def conductor_on(runs_dir):
    return make_conductor(runs_dir, *agents(), profile=PROFILE, sources={"licences:1": RECORDS})


def asking(agent, text="Which licence?", **more):
    if agent in ("plain", "asking", "slow"):
        return Request(agent, {"schema_class": "Message", "message_text": text}, **more)
    return Request(agent, {"schema_class": "Question", "text": text, "scale": 1e21}, **more)
