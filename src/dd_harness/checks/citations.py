"""Compares an answer with the pinned sources: records (S1 to S3), quotes (Q1), identifiers (T1)."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote

import orjson

from dd_harness.checks.case import Case
from dd_harness.checks.decision import Answer, Mention, check
from dd_harness.checks.grounding import Account, Citation, is_own
from dd_harness.domain.answer import Output, readable, readings, strings_in
from dd_harness.domain.card import Path
from dd_harness.domain.evidence import Evidence, Known
from dd_harness.domain.finding import Finding
from dd_harness.ledger.view import OF_CONTENT
from dd_harness.sources.table import Name, Source
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

MAX_LISTED_BYTES = 2**20
"""The content of what a plain agent read that its envelope holds. The rest is only named."""


def records_cited(account: Account) -> list[Evidence]:
    """Each once: the account's evidence, and references that no evidence item stands for."""
    records = {(item.key, item.snapshot_ref): item for item in account.evidence}
    covered = {*records, *((item.key, None) for item in account.evidence)}
    for ref in account.references:
        if (ref.key, ref.snapshot_ref) not in covered:
            records.setdefault((ref.key, ref.snapshot_ref), ref)
    known: dict[tuple[str, str], Any] = account.inherited | {
        span.key: "claimed" for span in account.retrievals
    }
    known |= {span.key: "witnessed" for span in account.retrievals if span.witnessed}
    pinned = (cited for cited in records.values() if not is_own(cited.source_id))
    return [_compared(account.case, cited, known.get(cited.key)) for cited in pinned]


def records_read(case: Case, witnessed: Sequence[Json]) -> list[Evidence]:
    """Each record that a plain agent read through its grant, once."""
    if not witnessed:
        return []
    spans = (span["attributes"] for span in witnessed if span["name"] == "retrieval")
    read = dict.fromkeys((s["source_id"], s["content_hash"], s["snapshot_ref"]) for s in spans)
    cited = (Citation(("evidence", position), *named) for position, named in enumerate(read))
    return [_compared(case, one, "witnessed") for one in cited]


def records_named(case: Case, answer: Answer) -> list[Evidence]:
    """The pinned records that an answer names without having cited or read them."""
    if not answer.mentions:
        return []
    known, named = {item.source_id for item in answer.evidence}, []
    for mention in answer.mentions:
        name, ref = mention.identifier, mention.snapshot_ref
        source = case.sources.get(ref)
        if source and (pinned := source.named(name)) and pinned.source_id not in known:
            known.add(name := pinned.source_id)
            content = pinned.content if case.may_read(source.pin.scope) else None
            named.append(Evidence("record", name, content, "named", pinned.content_hash, ref))
    return named


def listing_of(evidence: Sequence[Evidence]) -> list[Json]:
    """Records and tools' results, as an envelope lists them."""
    room, listed = MAX_LISTED_BYTES, []
    for one in evidence:
        item: Json = {"source_id": one.source_id}
        item["content_hash"] = one.content_hash or content_hash(one.content)
        item |= (
            {"tool": one.tool, "retrieval": one.known}
            if one.tool
            else {"snapshot_ref": one.snapshot_ref}
        )
        if room > 0 and one.content is not None:
            room -= len(orjson.dumps(one.content))
            item |= {"content": one.content} if room >= 0 else {}
        listed.append(item)
    return listed


def _compared(case: Case, cited: Citation, known: Known | None) -> Evidence:
    named = cited.content_hash, cited.snapshot_ref
    record = partial(Evidence, "record", cited.source_id, path=cited.path)
    found = {**cited.found, "snapshot_ref": cited.snapshot_ref}
    source = case.sources.get(cited.snapshot_ref)
    if source is None:
        cause = "the snapshot_ref is not pinned here for this agent"
        remedy = "name a snapshot that sources.yaml pins"
        fault = Finding("S3", cited.path, cause, remedy, found, case.terms.unresolved == "warn")
        return record(None, known, *named, "unresolved", fault)
    if not case.may_read(source.pin.scope):
        cause = "the caller lacks the scope that this source requires"
        fault = Finding("S3", cited.path, cause, "sign in with that scope", found)
        return record(None, known, *named, "unresolved", fault)
    if (pinned := source.get(cited.source_id)) is None:
        cause = "the pinned copy holds no record with this id"
        fault = Finding("S1", cited.path, cause, "cite a record that exists", found)
        return record(None, known, *named, "missing", fault)
    if pinned.content_hash != cited.content_hash:
        found["pinned_hash"] = pinned.content_hash
        cause = "the pinned record has another hash"
        fault = Finding("S2", cited.path, cause, "cite the record unchanged", found)
        return record(pinned.content, known, *named, "mismatch", fault)
    return record(pinned.content, known, *named, "verified")


def without_false_verification(answer: Answer, findings: Sequence[Finding]) -> list[Evidence]:
    """A record with the true hash is still a `mismatch` if its content or a quote of it is not."""
    faults, account = {f.path for f in findings if f.rule in OF_CONTENT}, answer.account
    if not faults or account is None:
        return answer.evidence
    altered: dict[tuple[str, str | None], Path] = {
        item.key: item.path for item in account.evidence if item.path in faults
    }
    cited = (*account.references, *account.evidence)
    unlike = {one.key for one in cited if (*one.path, "quote") in faults} | altered.keys()
    return [
        replace(item, status="mismatch", path=altered.get(item.key, item.path))
        if item.status == "verified" and item.key in unlike
        else item
        for item in answer.evidence
    ]


@check(applies=lambda case: case.spec)
def records_are_pinned(case: Case, answer: Answer) -> Iterator[Finding]:
    """S1, S2, S3: each cited record is in its source (S1), unchanged (S2), and pinned here (S3)."""
    return (record.fault for record in answer.records if record.fault)


@check(applies=lambda case: case.spec)
def quotes_occur(case: Case, answer: Answer) -> Iterator[Finding]:
    """Q1: a quote stands within one string of what it cites, after NFC and collapsing spaces."""
    account, texts = answer.account, dict[tuple[str, str], list[str]]()
    if account is None or answer.passed_before:
        return
    for ref in (*account.references, *account.evidence):
        if ref.quote is None:
            continue
        if ref.key not in texts:
            texts[ref.key] = [_normal(text) for text in strings_in(_content(answer, account, ref))]
        quote = _normal(ref.quote)
        if not quote or not any(quote in text for text in texts[ref.key]):
            cause = "the quote does not occur in the cited record"
            remedy = "quote one string value of the record, word for word"
            yield Finding(
                "Q1", (*ref.path, "quote"), cause, remedy, ref.found | {"quote": ref.quote}
            )


def _content(answer: Answer, account: Account, ref: Citation) -> Any:
    """The harness's own copy of what is cited; failing that, the agent's, which E1 has hashed."""
    for item in answer.evidence:
        same = item.key == ref.key if item.status == "verified" else item.kind != "record"
        if same and item.source_id == ref.source_id:
            return item.content
    return next((item.content for item in account.evidence if item.key == ref.key), None)


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


Texts = Iterable[tuple[Path, Iterable[str]]]

_ACROSS_PIECES = ("messages",)
_FRAME = frozenset({"parts", "role", "messageId", "taskId", "contextId"})
_OPAQUE = re.compile(r"[0-9a-f]{64}|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
"""A hash or a UUID. Some of its digits may fit a pattern by chance."""
_NEXT_SENTENCE = re.compile(r"[.:!?]?[A-Z][a-z]")


def watched(case: Case) -> list[Source]:
    """The sources whose identifiers are looked for in this agent's answers."""
    return [s for s in case.sources if s.pin.is_watched and case.terms.identifiers != "off"]


def mentions_in_output(case: Case, output: Output, records: Sequence[Evidence]) -> list[Mention]:
    """Of a plain agent, whose messages and artifacts are released as they are."""
    if not (mentions := _mentions(case, _output_texts(output), records)):
        return []
    known = {m.identifier for m in mentions if m.snapshot_ref or m.echoed}
    longest = max(map(len, known), default=0)

    def runs_on(name: str) -> bool:
        """A known identifier ended one piece, and a sentence began the next."""
        return any(
            name[: m.start()] in known for m in _NEXT_SENTENCE.finditer(name, 0, longest + 3)
        )

    return [m for m in mentions if m.path != _ACROSS_PIECES or not runs_on(m.identifier)]


def mentions_in_account(account: Account, records: Sequence[Evidence]) -> list[Mention]:
    """Of a contract agent. An id that rule S1 has found missing is not reported twice."""
    missing = {record.source_id for record in records if record.status == "missing"}
    mentions = _mentions(account.case, _account_texts(account), records)
    return [mention for mention in mentions if mention.identifier not in missing]


def _mentions(case: Case, released: Texts, records: Sequence[Evidence]) -> list[Mention]:
    patterned = watched(case)
    if not patterned:
        return []
    said = [text for message in case.said for text in readable(message, "\n")]
    said += strings_in([case.input, *(record.content for record in records)], keys=True)
    echoes = {name for name, _ in _matches(said, patterned)}
    spellings = {name.key or name.said for name in echoes}
    folded = {name.said.lower() for name in echoes}
    loose = {name.said.lower() for name in echoes if name.any_case}
    places: dict[str, Path] = {}
    holders: dict[str, str] = {}
    echoed: set[str] = set()
    for path, texts in released:
        for name, source in dict.fromkeys(_matches(texts, patterned)):
            places.setdefault(name.said, path)
            if name.said not in holders and source.holds(name):
                holders[name.said] = source.pin.snapshot_refs[0]
            in_any_case = folded if name.any_case else loose
            if (name.key or name.said) in spellings or name.said.lower() in in_any_case:
                echoed.add(name.said)
    return [Mention(path, name, holders.get(name), name in echoed) for name, path in places.items()]


@check(applies=watched, holds_stream=lambda case: case.terms.identifiers == "enforce")
def identifiers_exist(case: Case, answer: Answer) -> Iterator[Finding]:
    """T1: each identifier is in its source, in a cited record, or in the caller's own words."""
    cause = "it names an identifier that is not in the pinned source"
    remedy = "have the agent look identifiers up, or pin a newer copy of the source"
    observed = case.terms.identifiers == "observe"
    for mention in answer.mentions:
        if mention.snapshot_ref is None and not mention.echoed:
            found = {"source_id": mention.identifier}
            yield Finding("T1", mention.path, cause, remedy, found, warning=observed)


def _account_texts(account: Account) -> Texts:
    """Digits in a hash, a run's id or a span's token count are no identifier."""
    ours = {account.case.input_ref, account.case.invocation_id, *account.children}
    ours |= {f"invocation:{child}" for child in account.children}
    ours |= {cited.content_hash for cited in (*account.references, *account.evidence)}
    ours |= {span.attributes["content_hash"] for span in account.spans if span.name == "retrieval"}
    ours |= {ref for source in account.case.sources for ref in source.pin.snapshot_refs}

    def texts(value: object) -> Iterator[str]:
        return (text for text in strings_in(value, keys=True) if text not in ours)

    yield ("outcome", "statement"), texts(account.outcome.get("statement"))
    for name, value in (account.payload or {}).items():
        yield ("payload", name), texts([name, value])
    for item in account.evidence:
        if not is_own(item.source_id):  # else it is the input, or a child's checked envelope
            yield item.path, texts([item.source_id, item.snapshot_ref, item.content])
    for span in account.spans:
        if not span.witnessed:
            said = {k: v for k, v in span.attributes.items() if not _is_count(k, v)}
            yield span.path, texts(said)


def _is_count(name: str, value: object) -> bool:
    return name.endswith("_tokens") and isinstance(value, int)


def _output_texts(output: Output) -> Texts:
    # An artifact's parts are the chunks of a stream, and an identifier may straddle two of them.
    for position, artifact in enumerate(output.artifacts):
        yield ("artifacts", position), _all_of(artifact, "")
    for position, message in enumerate(output.messages):
        yield ("messages", position), _all_of(message, "\n")
    yield ("metadata",), strings_in(_unlabelled(output.metadata), keys=True)
    yield _ACROSS_PIECES, readings(output)


def _all_of(holder: Json, between: str) -> Iterator[str]:
    """With the fields that A2A does not define, since they are passed on too."""
    labelled = holder.keys() & {"metadata", "extensions"}
    holder = holder | {name: _unlabelled(holder[name]) for name in labelled}
    yield from readable(holder, between)
    yield from strings_in([v for name, v in holder.items() if name not in _FRAME], keys=True)


def _unlabelled(value: Any) -> Any:
    """A2A names extensions and their metadata by URI. Those are no links, but are still read."""

    def label(name: Any) -> Any:
        return name.replace("://", " ", 1).replace(" www.", " ") if isinstance(name, str) else name

    if isinstance(value, dict):
        return [[label(name), item] for name, item in value.items()]
    return [label(name) for name in value] if isinstance(value, list) else value


def _matches(texts: Iterable[str], sources: Sequence[Source]) -> Iterator[tuple[Name, Source]]:
    for given in texts:
        for text in dict.fromkeys((given, given.replace("\0", ""))):  # a file in UTF-16
            opaque = _OPAQUE.fullmatch(text)
            for source in sources:
                names = [*source.ids_in(text), *source.identifiers_in(text)]
                if "%" in text:  # an id in a link
                    names += source.ids_in(unquote(text))
                yield from ((name, source) for name in names if not opaque or name.said == text)
