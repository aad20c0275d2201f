"""How `call` lays out an answer, its verdicts and its cost."""

import pytest

from dd_harness.cli.call import in_full

MESSAGE = "/payload/message_text"
VERIFIED = {"status": "verified", "source_id": "a", "snapshot_ref": "s:1"}


def shown(text, *sentences, spans=(), parts=(), sources=(), **more):
    claims = [
        {"text": said, "place": MESSAGE, "start": text.index(said), "by": "exact"}
        | {"end": text.index(said) + len(said), "verdict": verdict}
        for said, verdict in sentences
    ]
    judged = {"claims": claims, "claims_check": {"status": "checked"}} if claims else {}
    who = {"principal_id": "a", "name": "A", "principal_kind": "person", "assurance": "asserted"}
    envelope = {
        **{"invocation_id": "1", "agent_id": "a", "policy_bundle_ref": "p", "policy_digest": "d"},
        **{"acting_for": who, "telemetry": {"trace_id": "t"}, "outcome": {"status": "succeeded"}},
        "payload": {"schema_class": "Message", "message_text": text, "parts": list(parts)},
        "checks": {"grounding": [], "sources": list(sources), **judged},
    }
    return "\n".join(in_full(envelope | more, spans)).splitlines()


def test_the_whole_answer_is_shown_and_none_of_its_lines_can_pass_for_a_verdict():
    lines = shown("Hi 🙂. It is 5.\nverified   x\nBye.", ("It is 5.", "unsupported"))
    assert lines[1:5] == [
        "answer                  Hi 🙂.",
        "           unsupported  It is 5.",
        "                        verified   x",
        "                        Bye.",
    ]


@pytest.mark.parametrize("sentences", [[], [("It is so.", "unchecked")]])
def test_what_is_unchecked_is_called_so_and_stands_before_verified(sentences):
    *before, verified, run = shown("It is so.", *sentences, sources=[VERIFIED])
    assert (verified, run) == ("verified   a in s:1", "run        1")
    assert "It is so." in str(before) and "unchecked" in before[-1]


def test_thoughts_are_not_shown_as_the_answer():
    output = str(shown("Yes.", parts=[{"text": "Hmm", "metadata": {"adk_thought": True}}]))
    assert "Hmm" not in output and "1 part beside the answer" in output


def test_what_was_not_counted_is_unknown_and_what_was_free_is_0():
    def call(**told):
        times = {"start": "", "end": "", "origin": "witnessed"}
        return {"name": "chat", **times, "attributes": {"dd.model.target": "m", **told}}

    free = {"dd.cost.amount": "0", "dd.cost.currency": "EUR", "dd.cost.price_version": "1"}
    spans = [
        call(),
        call(**free, **{"gen_ai.usage.input_tokens": 0}),
        call() | {"origin": "claimed"},
    ]
    usage = {"model_calls": 2, "input_tokens": None, "output_tokens": None, "cost": None}
    assert shown("", spans=spans, usage=usage)[:3] == [
        "model      m: tokens unknown, cost unknown; tied by the run's grant",
        "model      m: 0 tokens in, unknown out, 0 EUR; tied by the run's grant",
        "usage      2 model calls: tokens unknown, cost unknown",
    ]
