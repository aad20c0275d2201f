"""A run as a Process Run Crate 0.5, over RO-Crate 1.1.

A crate is a function of the ledger entry that holds the run's envelope and of those before it.
Nothing in it may depend on the clock, the signing key, the settings or a later entry.
"""

import functools
import hashlib
import re
from urllib.parse import quote

import orjson

from dd_harness.errors import Refused
from dd_harness.provenance.packing import pack
from dd_harness.runs.view import View
from dd_sdk.documents import Json

METADATA = "ro-crate-metadata.json"
PROFILE = "https://w3id.org/ro/wfrun/process/0.5"

_CONTEXT = [
    "https://w3id.org/ro/crate/1.1/context",
    "https://w3id.org/ro/terms/workflow-run/context",
]
_FILES = {
    "request.json": "The request",
    "envelope.json": "The envelope: outcome, payload, evidence and checks",
    "reply.json": "The agent's messages and artifacts, as released",
    "trace.json": "The trace",
}
_AGENTS = {"person": "Person", "accountable_role": "Organization", "service": "SoftwareApplication"}
# Only what no JSON-LD reader would rewrite, or take for a term of the context or another entity.
_WEB_ID = re.compile(r"https?://[a-z0-9.-]+(:\d+)?(/(?!\.)([\w.~@+=-]|%[0-9A-F]{2})+)+", re.ASCII)


def zipped(seen: View) -> bytes:
    """The crate as one zip. Raises `Refused` for a run that has none."""
    return pack(_files(seen))


def _files(seen: View) -> dict[str, bytes]:
    """The crate's files by name. It is the caller's view, whoever asks."""
    seen = seen.as_caller()
    if seen.erased:
        raise Refused("not-found", "the run was erased, and its crate with it")
    if seen.document is None:
        raise Refused("not-found", "the run is under way, and has no crate until it answers")
    # In its canonical form, the file's SHA-256 is the `envelope_hash` of the receipt.
    envelope, envelope_hash = seen.canonical_envelope()
    data = {"request.json": _json(seen.request), "envelope.json": envelope}
    if seen.output:
        data["reply.json"] = _json(seen.output.stored())
    data["trace.json"] = _json({"trace_id": seen.trace_id, "spans": seen.spans})
    parts = {
        name: _file(name, content, envelope_hash if content is envelope else None)
        for name, content in data.items()
    }
    described = {"@context": _CONTEXT, "@graph": _graph(seen, seen.document, parts)}
    return {METADATA: orjson.dumps(described, option=orjson.OPT_INDENT_2), **data}


def _graph(seen: View, envelope: Json, parts: dict[str, Json]) -> list[Json]:
    who, agent, profile = _who(envelope["acting_for"]), _agent(envelope), _profile(envelope)
    cited = _cited(envelope)
    if cited:
        parts["envelope.json"]["citation"] = _links(*cited)
    action = _action(seen, envelope) | {
        "agent": _link(who),
        "instrument": _link(agent),
        "object": _links(parts["request.json"], profile, *cited),
        "result": [{"@id": name} for name in ("envelope.json", "reply.json") if name in parts],
        "subjectOf": _link(parts["trace.json"]),
    }
    terms = {
        "@id": "#terms",
        "@type": "CreativeWork",
        "name": "No licence is granted",
        "description": "The request, the answer and the cited records keep their owners' terms.",
    }
    followed = {"@id": PROFILE, "@type": "CreativeWork", "name": "Process Run Crate"}
    root = {
        "@id": "./",
        "@type": "Dataset",
        "conformsTo": _link(followed),
        "identifier": seen.id,
        "name": f"Run {seen.id} of {seen.agent_id}",
        "description": f"A call to {seen.agent_id}, governed under {profile['name']}.",
        "datePublished": _time(str(seen.answered)),
        "license": _link(terms),
        "hasPart": _links(*parts.values()),
        "mentions": _link(action),
    }
    descriptor = {
        "@id": METADATA,
        "@type": "CreativeWork",
        "conformsTo": {"@id": "https://w3id.org/ro/crate/1.1"},
        "about": _link(root),
    }
    context = [who, agent, profile, *cited, terms, followed | {"version": "0.5"}]
    return [descriptor, root, action, *parts.values(), *context]


def _action(seen: View, envelope: Json) -> Json:
    outcome, problem = envelope["outcome"], envelope.get("problem")
    status = "Failed" if problem else "Completed" if outcome["final"] else "Potential"
    action: Json = {
        "@id": f"urn:uuid:{seen.id}",
        "@type": "CreateAction",
        "name": f"Call to {seen.agent_id}",
        "description": f"Outcome: {outcome['status']}.",
        "actionStatus": f"http://schema.org/{status}ActionStatus",
        "startTime": _time(seen.started),
    }
    if outcome["final"]:
        action["endTime"] = _time(str(seen.answered))
    if problem:
        action["error"] = f"{problem['type'].rpartition('/')[2]}: {problem['detail']}"
    if seen.parent:
        action["isPartOf"] = {"@id": f"urn:uuid:{seen.parent}"}
    return action


def _who(acting_for: Json) -> Json:
    named = acting_for["principal_id"]
    own_address = _WEB_ID.fullmatch(named) and not named.startswith("https://w3id.org/ro/")
    return {
        "@id": named if own_address else _local("principal", named),
        "@type": _AGENTS[acting_for["principal_kind"]],
        "identifier": named,
        "name": acting_for["name"],
        "description": f"The identity was {acting_for['assurance']}.",
    }


def _agent(envelope: Json) -> Json:
    named = envelope["agent_id"]
    agent = {"@id": _local("agent", named), "@type": "SoftwareApplication", "name": named}
    version = envelope["agent_version"]  # unknown where the agent's card was never read
    return agent | {"softwareVersion": version} if version else agent


def _profile(envelope: Json) -> Json:
    return {
        "@id": "#profile",
        "@type": "CreativeWork",
        "name": envelope["policy_bundle_ref"],
        "description": "The profile that governed the run.",
        "sha256": envelope["policy_digest"],
    }


def _cited(envelope: Json) -> list[Json]:
    """The records that a released answer cites. The checks of a withheld one name none."""
    hashes = {
        (item.get("snapshot_ref"), item["source_id"]): item["content_hash"]
        for item in envelope.get("evidence", ())
    }
    records: dict[str, Json] = {}
    for check in envelope["checks"]["sources"]:
        snapshot, source_id = check.get("snapshot_ref"), check.get("source_id")
        if source_id is None:
            continue
        record = {
            "@id": _local("source", snapshot or "", source_id),
            "@type": "CreativeWork",
            "identifier": source_id,
            "name": source_id,
            "description": f"A cited record. Check against the pinned copy: {check['status']}.",
            "version": snapshot,
            "sha256": hashes.get((snapshot, source_id)),
        }
        records[record["@id"]] = {name: value for name, value in record.items() if value}
    return list(records.values())


def _file(name: str, content: bytes, sha256: str | None) -> Json:
    return {
        "@id": name,
        "@type": "File",
        "name": _FILES[name],
        "encodingFormat": "application/json",
        "contentSize": str(len(content)),
        "sha256": sha256 or hashlib.sha256(content).hexdigest(),
    }


@functools.lru_cache(maxsize=1024)
def _local(kind: str, *names: str) -> str:
    """An id within the crate, valid and distinct whatever the names hold."""
    return "/".join((f"#{kind}", *(quote(name, safe="") for name in names)))


def _link(entity: Json) -> Json:
    return {"@id": entity["@id"]}


def _links(*entities: Json) -> list[Json]:
    return [{"@id": entity["@id"]} for entity in entities]


def _time(stamp: str) -> str:
    """The form that the profile's shapes ask for: milliseconds, and a numeric offset."""
    return f"{stamp[:23]}+00:00"


def _json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
