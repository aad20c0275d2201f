"""Accounts of a run, as a contract agent would give them."""

from dd_harness import Request
from dd_sdk import content_hash

REF = "licences:1"
MIT = {"id": "MIT", "name": "MIT License", "osi": True, "note": "Caf\u00e9  use is\nallowed"}
ISC = {"id": "ISC", "name": "ISC License", "osi": True}
SOURCES = {REF: [MIT, ISC]}
QUESTION = {"schema_class": "Question", "text": "Which licence is MIT?"}


def ask(agent="agent", **more):
    return Request(agent, QUESTION, **more)


def say(text, agent="agent", **more):
    return Request(agent, {"schema_class": "Message", "message_text": text}, **more)


def reference(record, **more):
    return {"source_id": record["id"], "content_hash": content_hash(record), **more}


def evidence(record, **more):
    return {**reference(record), "snapshot_ref": REF, "content": record, **more}


def span(name, second, **attributes):
    times = {"start": f"2020-01-01T00:00:{second:02}Z", "end": f"2020-01-01T00:00:{second + 1:02}Z"}
    return {"name": name, **times, "attributes": attributes}


def retrieval(record, second=0):
    return span("retrieval", second, **reference(record))


def account(cites=(), shows=(), spans=(), status="succeeded", **payload):
    payload = {"schema_class": "Answer", "grounded_on": list(cites), **payload}
    result = {"outcome": {"status": status}, "payload": payload, "evidence": list(shows)}
    return {"result": result, "spans": list(spans)}


def citing(record, **payload):
    """An account that agrees with itself in every point."""
    return account([reference(record)], [evidence(record)], [retrieval(record)], **payload)


def the_input(call, **more):
    given = call.message["metadata"]
    return {"source_id": given["dd.input_ref"], "content_hash": given["dd.input_hash"], **more}


def rules(run):
    return {finding.rule for finding in run.envelope.checks.grounding}
