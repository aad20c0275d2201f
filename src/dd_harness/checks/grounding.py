"""Reads a contract agent's reply into an account, and lints that account by the G rules."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, get_args

from dd_harness.base.clock import stamp
from dd_harness.checks.case import Case
from dd_harness.domain.answer import Output, joined
from dd_harness.domain.card import Path, Spec
from dd_harness.domain.events import PAUSED
from dd_harness.domain.failure import Failure
from dd_harness.domain.finding import Finding
from dd_sdk.contract import RESULT_ARTIFACT, Status
from dd_sdk.documents import DocumentError, Json, check_contract
from dd_sdk.hashing import content_hash

MAX_ITEMS = 1000
"""References, evidence items or spans in one result."""

_SHA256 = re.compile(r"[0-9a-f]{64}")
_TEXT_OR_NONE = (str, type(None))
_STATUSES = get_args(Status)


@dataclass(slots=True)
class Citation:
    """A reference in the payload, or an evidence item."""

    path: Path
    source_id: str
    content_hash: str
    snapshot_ref: str | None = None
    quote: str | None = None
    content: Any = None
    key: tuple[str, str] = field(init=False)

    def __post_init__(self) -> None:
        self.key = self.source_id, self.content_hash

    @property
    def found(self) -> Json:
        return {"source_id": self.source_id, "content_hash": self.content_hash}

    def evidence_item(self) -> Json:
        item = self.found
        if self.snapshot_ref is not None:
            item["snapshot_ref"] = self.snapshot_ref
        if self.content is not None:
            item["content"] = self.content
        return item


@dataclass(slots=True)
class Span:
    path: Path
    name: str
    start: datetime
    end: datetime
    attributes: Json
    witnessed: bool

    @property
    def key(self) -> tuple[str, str]:
        return self.attributes["source_id"], self.attributes["content_hash"]

    def stored(self) -> Json:
        times = {"start": stamp(self.start), "end": stamp(self.end)}
        return {"name": self.name, "origin": "claimed", **times, "attributes": self.attributes}


@dataclass
class Account:
    """What an agent says of its run, beside what the harness saw of it."""

    case: Case
    spec: Spec
    outcome: Json
    payload: Json | None = None
    references: list[Citation] = field(default_factory=list)
    evidence: list[Citation] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    children: Mapping[str, Json] = field(default_factory=dict)
    """The envelopes of the run's own children, by id."""
    malformed: list[Finding] = field(default_factory=list)
    retrievals: list[Span] = field(default_factory=list)
    """Like `chats`, the spans that count: under `witnessed`, only those that the harness saw."""
    chats: list[Span] = field(default_factory=list)

    @property
    def succeeded(self) -> bool:
        return bool(self.outcome["status"] == "succeeded")

    @property
    def inherited(self) -> dict[tuple[str, str], str | None]:
        """The pinned records that its children released, each with how it was retrieved.

        Only for an agent whose card says that it passes their evidence on, as a workflow's does.
        """
        found: dict[tuple[str, str], str | None] = {}
        for child in self.children.values() if self.spec.params.get("passes_evidence") else ():
            how = {c.get("source_id"): c.get("retrieval") for c in child["checks"]["sources"]}
            for item in child.get("evidence", ()):
                if not is_own(item["source_id"]):
                    found[item["source_id"], item["content_hash"]] = how.get(item["source_id"])
        return found

    def add_span(self, span: Span) -> None:
        self.spans.append(span)
        if span.witnessed or not self.case.terms.witnessed:
            (self.chats if span.name == "chat" else self.retrievals).append(span)


def is_own(source_id: str) -> bool:
    """Whether an id names something that the harness made, and so no pinned record."""
    return source_id.startswith(("input:", "invocation:"))


def read_account(
    case: Case, spec: Spec, output: Output, witnessed: Sequence[Json], children: Mapping[str, Json]
) -> Account | Failure:
    if output.state in PAUSED:
        parts = output.message["parts"] if output.message else ()
        question = joined(part.get("text", "") for part in parts)
        return Account(case, spec, {"status": "suspended", "statement": question})
    data = _result_data(output)
    if isinstance(data, str):
        return Failure("agent-error", f"the agent's reply is unusable: {data}", acted=True)
    result = data["result"]
    kept = {"status": str, "statement": str, "degraded": bool}.items()
    outcome = {k: v for k, t in kept if isinstance(v := result["outcome"].get(k), t) and v}
    account = Account(case, spec, outcome, children=children)
    if outcome["status"] != "failed":
        _read_payload(account, result.get("payload"))
        for path, item in _items(account, ("evidence",), result.get("evidence")):
            _read_citation(account, account.evidence, path, item)
    for path, item in _items(account, ("spans",), data.get("spans")):
        _read_span(account, path, item, witnessed=False)
    for item in witnessed:
        if item["name"] in ("retrieval", "chat"):
            _read_span(account, ("spans",), item, witnessed=True)
    return account


def _result_data(output: Output) -> Json | str:
    """The data of the result artifact, or what is wrong with it."""
    results = [a for a in output.artifacts if a.get("name") == RESULT_ARTIFACT]
    if len(results) != 1 or len(results[0]["parts"]) != 1:
        return f"it must have one artifact named {RESULT_ARTIFACT}, with one data part"
    data = results[0]["parts"][0].get("data")
    result = data.get("result") if isinstance(data, dict) else None
    if not isinstance(result, dict) or not isinstance(result.get("outcome"), dict):
        return "its data part has no result.outcome"
    if result["outcome"].get("status") not in _STATUSES:
        return f"result.outcome.status is not one of {', '.join(_STATUSES)}"
    try:
        evidence = result.get("evidence")
        for document in (result.get("payload"), data.get("spans")):
            check_contract(document)
        check_contract(evidence, depth=-1)  # a record's own depth is what counts
    except DocumentError as error:
        return error.cause
    return dict(data)


def _g0(account: Account, path: Path, cause: str, remedy: str, found: Json | None = None) -> None:
    if len(account.malformed) < MAX_ITEMS:
        account.malformed.append(Finding("G0", path, cause, remedy, found))


def _read_payload(account: Account, payload: Any) -> None:
    emits = account.spec.emits
    if payload is None:
        if account.succeeded:
            _g0(account, ("payload",), "a success has no payload", "give a payload, or abstain")
        return
    if not isinstance(payload, dict):
        _g0(account, ("payload",), "the payload is not an object", "give an object")
        return
    account.payload = payload
    if emits.of(payload) is None:
        cause = "the payload's schema_class is not one that the agent emits"
        found = {"schema_class": payload.get("schema_class")}
        _g0(account, ("payload", "schema_class"), cause, f"name one of {emits.names}", found)
    for path, listed in _grounded_on(payload, ("payload",)):
        for place, item in _items(account, path, listed):
            _read_citation(account, account.references, place, item)


def _grounded_on(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if key == "grounded_on":
            yield (*path, key), inner
        if isinstance(inner, (dict, list)):
            yield from _grounded_on(inner, (*path, key))


def _items(account: Account, path: Path, listed: Any) -> Iterator[tuple[Path, Json]]:
    if not isinstance(listed, list):
        if listed is not None:
            _g0(account, path, "this is not a list", "give a list of objects")
        return
    for position, item in enumerate(listed):
        if position >= MAX_ITEMS or len(account.references) > MAX_ITEMS:
            _g0(account, path, f"there are over {MAX_ITEMS} items", "give fewer")
            return
        if isinstance(item, dict):
            yield (*path, position), item
        else:
            _g0(account, (*path, position), "this is not an object", "give an object")


def _names_a_record(item: Json) -> bool:
    source_id, digest = item.get("source_id"), item.get("content_hash")
    named = isinstance(source_id, str) and source_id != ""
    return named and isinstance(digest, str) and _SHA256.fullmatch(digest) is not None


def _read_citation(account: Account, into: list[Citation], path: Path, item: Json) -> None:
    ref, quote = item.get("snapshot_ref"), item.get("quote")
    if not _names_a_record(item):
        remedy = "give source_id as text, and content_hash as 64 lower-case hex digits"
        _g0(account, path, "this does not name a record", remedy)
    elif not isinstance(ref, _TEXT_OR_NONE) or not isinstance(quote, _TEXT_OR_NONE):
        _g0(account, path, "snapshot_ref or quote is not text", "give text, or leave it out")
    else:
        content = item.get("content") if into is account.evidence else None
        into.append(Citation(path, item["source_id"], item["content_hash"], ref, quote, content))


def _read_span(account: Account, path: Path, item: Json, *, witnessed: bool) -> None:
    name, attributes = item.get("name"), item.get("attributes") or {}
    start, end = _time(item.get("start")), _time(item.get("end"))
    if name not in ("retrieval", "chat") or not isinstance(attributes, dict):
        _g0(account, path, "this is not a span", "name it retrieval or chat", {"name": name})
    elif start is None or end is None or end < start:
        remedy = "give start and end in RFC 3339, with a time zone, in that order"
        _g0(account, path, "the span's times are not well formed", remedy)
    elif name == "retrieval" and not _names_a_record(attributes):
        remedy = "give source_id and content_hash in its attributes"
        _g0(account, path, "the retrieval does not name a record", remedy)
    else:
        account.add_span(Span(path, name, start, end, attributes, witnessed))


def _time(text: Any) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text.upper())
        return moment.astimezone(UTC) if moment.tzinfo else None
    except (AttributeError, ValueError, OverflowError):
        return None


Rule = Callable[[Account], Iterator[Finding]]


def lint(account: Account) -> list[Finding]:
    """G0: a success has a payload of a class that the agent emits, and all is well formed.

    The rules of the agent's mode follow, for any payload or evidence that would be released.
    """
    if account.payload is None and not account.evidence:
        return account.malformed
    rules = (evidence_hashes_to_its_hash, *_BY_MODE[account.spec.grounding_mode])
    return [*account.malformed, *(finding for rule in rules for finding in rule(account))]


def evidence_hashes_to_its_hash(account: Account) -> Iterator[Finding]:
    """E1: the content of each evidence item has the hash that the item gives."""
    for item in account.evidence:
        if item.content is not None and (actual := content_hash(item.content)) != item.content_hash:
            cause = "the content does not hash to its content_hash"
            remedy = "give the record unchanged, with the SHA-256 of its RFC 8785 form"
            yield Finding("E1", item.path, cause, remedy, {**item.found, "actual_hash": actual})


def models_follow_retrieval(account: Account) -> Iterator[Finding]:
    """G1: a model call, if any, follows a finished retrieval."""
    first = min((span.end for span in account.retrievals), default=None)
    for chat in account.chats:
        if first is None or chat.start < first:
            cause = "a model was called before any retrieval had finished"
            yield Finding("G1", chat.path, cause, "retrieve first, then call the model")


def references_were_retrieved(account: Account) -> Iterator[Finding]:
    """G2: a success cites something, and each reference matches a retrieval."""
    if account.succeeded and not account.references:
        yield Finding("G2", ("payload",), "nothing is cited", "cite a record, or abstain")
    for ref in _unread(account, account.references):
        cause = "the cited record was not retrieved with this hash"
        yield Finding("G2", ref.path, cause, "retrieve the record, then cite it", ref.found)


def evidence_was_retrieved(account: Account) -> Iterator[Finding]:
    """G3: each evidence item was retrieved."""
    for item in _unread(account, account.evidence):
        cause = "the evidence item was not retrieved with this hash"
        yield Finding("G3", item.path, cause, "give only what was retrieved", item.found)


def references_have_evidence(account: Account) -> Iterator[Finding]:
    """G4: each reference has its evidence item."""
    given = {(item.key, ref) for item in account.evidence for ref in (None, item.snapshot_ref)}
    for ref in account.references:
        if (ref.key, ref.snapshot_ref) not in given:
            cause = "the reference has no evidence item"
            yield Finding("G4", ref.path, cause, "add the record to the evidence", ref.found)


def nothing_was_retrieved(account: Account) -> Iterator[Finding]:
    """R1, D1: nothing was retrieved."""
    for span in account.retrievals:
        cause = f"a record was retrieved in the mode {account.spec.grounding_mode}"
        yield Finding(f"{_family(account)}1", span.path, cause, "declare the mode retrieval")


def only_own_things_are_cited(account: Account) -> Iterator[Finding]:
    """R2, D2: only the input is cited and, in delegation, the run's own children."""
    case, family = account.case, _family(account)
    citable = {(case.input_ref, case.input_hash)}
    what, remedy = "the input", "cite dd.input_ref with dd.input_hash"
    if family == "D":
        citable |= {(f"invocation:{i}", content_hash(e)) for i, e in account.children.items()}
        citable |= account.inherited.keys()
        what += " or one of this run's children"
        remedy += ", or invocation:<child id> with the hash of the child's envelope"
    for cited in (*account.references, *account.evidence):
        if cited.key not in citable:
            cause = f"this is not {what}, with the harness's hash"
            yield Finding(f"{family}2", cited.path, cause, remedy, cited.found)


def the_input_is_cited(account: Account) -> Iterator[Finding]:
    """R3, D3: the input is cited."""
    cited = {ref.source_id for ref in account.references}
    if account.payload is not None and account.case.input_ref not in cited:
        remedy = "add dd.input_ref, with dd.input_hash, to grounded_on"
        yield Finding(f"{_family(account)}3", ("payload",), "the input is not cited", remedy)


def no_model_was_called(account: Account) -> Iterator[Finding]:
    """N1: no model was called."""
    for chat in account.chats:
        cause = "a model was called in the mode none"
        yield Finding("N1", chat.path, cause, "declare the mode input_only")


def _unread(account: Account, cited: list[Citation]) -> list[Citation]:
    # The source check passes over `input:` and `invocation:` ids, so a span that names one must
    # not count as a retrieval: it would let any invention through.
    read = {span.key for span in account.retrievals if not is_own(span.key[0])}
    return [citation for citation in cited if citation.key not in read]


def _family(account: Account) -> str:
    return "D" if account.spec.grounding_mode == "delegation" else "R"


_WITHOUT_RETRIEVAL = (nothing_was_retrieved, only_own_things_are_cited, the_input_is_cited)
_BY_MODE: dict[str, tuple[Rule, ...]] = {
    "retrieval": (
        models_follow_retrieval,
        references_were_retrieved,
        evidence_was_retrieved,
        references_have_evidence,
    ),
    "input_only": _WITHOUT_RETRIEVAL,
    "none": (*_WITHOUT_RETRIEVAL, no_model_was_called),
    "delegation": _WITHOUT_RETRIEVAL,
}
