"""Turns a stored run into a scenario whose expectations are what that run did."""

import re

from dd_harness.errors import HarnessError
from dd_harness.runs.record import Record
from dd_harness.runs.recorder import document_key
from dd_harness.sources.library import Sources
from dd_harness.store.protocol import Query, Reader
from dd_harness.testing.golden.scenario import THIS_RUN, rewritten
from dd_sdk.documents import Json

_FIRST_RUN = "<id 1>"
_PIN_KEYS = {"snapshot_refs", "id_field", "id_pattern"}
_CALLERS = ("roles", "apps")
"""The keys of a profile that name people."""


async def capture(store: Reader, record: Record, sources: Sources) -> Json:
    """The scenario, as its file would hold it. `sources` supplies the records that the run used."""
    opening, ending = record.opening, record.ending
    if why := await _beyond_replay(store, record):
        raise HarnessError(f"the run cannot become a case: {why}", "write the scenario by hand")
    name, envelope = record.facts["agent"], ending["envelope"]
    profile = await _document(store, opening["policy_digest"])
    actor: Json = {"replies": [_reply(record)]}
    if "card_digest" in opening:
        actor["card"] = await _document(store, opening["card_digest"])
        actor["card"].pop("supportedInterfaces", None)
    options: Json = {"boundary": "external"} if opening.get("external") else {}
    options |= {"grant": True} if "reads" in actor["replies"][0] else {}
    problem = envelope.get("problem")
    expect = {"outcome.status": envelope["outcome"]["status"]}
    expect |= {"problem.type": problem["type"]} if problem else {}
    expect |= {"payload": envelope["payload"]} if envelope.get("payload") else {}
    expect = {f"steps.0.envelope.{path}": value for path, value in expect.items()}
    ended = problem["type"].rpartition("/")[2] if problem else envelope["outcome"]["status"]
    return {
        "v": 1,
        "current": f"A call to {name} ends as {ended}, as the run {record.id} did.",
        "wanted": "same",
        "known_bug": False,
        "profile": {"agents": {}} | {k: v for k, v in profile.items() if k not in _CALLERS},
        "sources": _used(record, sources),
        "agents": {name: actor | ({"options": options} if options else {})},
        "steps": [{"call": name, "input": opening["request"]["input"]}],
        "expect": rewritten(expect, lambda text: text.replace(record.id, _FIRST_RUN)),
    }


async def _beyond_replay(store: Reader, record: Record) -> str | None:
    if record.erased or record.answer is None:
        return "it has been erased" if record.erased else "it is still working"
    if record.facts.get("evaluation"):
        return "it was part of an evaluation, whose cases may be blind"
    if record.opening["turn"] > 1:
        return "it is a later turn of a task"
    if "parent" in record.facts or await store.count(Query(parent=record.id)):
        return "it has a parent, a child or a guard"
    if any(span["name"] == "chat" and span["origin"] == "witnessed" for span in _spans(record)):
        return "it called a model through its grant"
    return None


async def _document(store: Reader, digest: str) -> Json:
    entry = await store.holder(document_key(digest))
    if entry is None or entry.body is None:
        raise HarnessError(f"the ledger lacks the document {digest}", "run `dd-harness verify`")
    return dict(entry.body)


def _spans(record: Record) -> list[Json]:
    spans: list[Json] = record.ending.get("spans", [])
    return spans


def _reply(record: Record) -> Json:
    ending = record.ending
    if "reply" not in ending:
        return {"say": "The agent was not called."}
    reads = [
        [span["attributes"]["snapshot_ref"], span["attributes"]["source_id"]]
        for span in _spans(record)
        if span["name"] == "retrieval" and span["origin"] == "witnessed"
    ]
    said: Json = {"output": rewritten(ending["reply"], lambda t: t.replace(record.id, THIS_RUN))}
    if failure := ending.get("failure"):
        said = {"fail": {key: failure[key] for key in ("slug", "detail", "acted")}}
    return ({"reads": reads} if reads else {}) | said


def _used(record: Record, sources: Sources) -> Json:
    """Of each source, only the records that the run names anywhere."""
    texts: set[str] = set()
    rewritten([record.ending.get("reply"), _spans(record)], texts.add)
    used: Json = {}
    for source in sources:
        named = set(texts)
        if pattern := source.pin.id_pattern:
            named |= {m[0] for text in texts for m in re.finditer(pattern, text)}
        found = (source.get(name) for name in sorted(named))
        pin = source.pin.model_dump(mode="json", include=_PIN_KEYS, exclude_defaults=True)
        used[source.pin.snapshot_refs[0]] = pin | {"records": [one.content for one in found if one]}
    return used
