"""Compares an answer with the pinned sources: records (S1 to S3), quotes (Q1), identifiers (T1)."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

from dd_harness.checks.grounding import Account, Citation, is_own
from dd_harness.domain.answer import Output, readable, readings, strings_in
from dd_harness.domain.card import Path
from dd_harness.domain.case import Case
from dd_harness.domain.finding import Finding
from dd_harness.ledger.view import _OF_CONTENT
from dd_harness.sources.library import Sources
from dd_harness.sources.table import Pinned, Source
from dd_sdk.documents import Json

Copies = Mapping[tuple[str | None, str], Pinned | Literal["missing", "barred"]]
"""By snapshot ref and id. A ref that is not pinned has no key; `barred` is for want of a scope."""


@dataclass(slots=True)
class SourceCheck:
    cited: Citation
    status: str
    retrieval: str | None

    def in_full(self) -> Json:
        named = {"source_id": self.cited.source_id, "snapshot_ref": self.cited.snapshot_ref}
        return {**named, "status": self.status, "retrieval": self.retrieval}


def cited_records(account: Account) -> list[Citation]:
    """Each record once: the evidence, and references that no evidence item stands for."""
    records = {(item.key, item.snapshot_ref): item for item in account.evidence}
    covered = {*records, *((item.key, None) for item in account.evidence)}
    for ref in account.references:
        if (ref.key, ref.snapshot_ref) not in covered:
            records.setdefault((ref.key, ref.snapshot_ref), ref)
    return [cited for cited in records.values() if not is_own(cited.source_id)]


def look_up(account: Account, sources: Sources) -> Copies:
    return {
        (cited.snapshot_ref, cited.source_id): (
            source.get(cited.source_id) or "missing"
            if account.case.may_read(source.pin.scope)
            else "barred"
        )
        for cited in cited_records(account)
        if (source := sources.get(cited.snapshot_ref))
    }


def check_sources(
    account: Account, copies: Copies, linted: Iterable[Finding]
) -> tuple[list[SourceCheck], list[Finding]]:
    """A record with the true hash is still a `mismatch` if its content or a quote of it is not."""
    faults = {finding.path for finding in linted if finding.rule in _OF_CONTENT}
    altered = {(e.key, e.snapshot_ref): e for e in account.evidence if e.path in faults}
    misquoted = (
        c for c in (*account.references, *account.evidence) if (*c.path, "quote") in faults
    )
    unlike = {cited.key for cited in (*altered.values(), *misquoted)}
    retrieval = account.inherited | {span.key: "claimed" for span in account.retrievals}
    retrieval |= {span.key: "witnessed" for span in account.retrievals if span.witnessed}
    checks, findings = [], []
    for cited in cited_records(account):
        status, finding = _compare(account, cited, copies)
        if status == "verified" and cited.key in unlike:
            status = "mismatch"
        shown = altered.get((cited.key, cited.snapshot_ref), cited)
        checks.append(SourceCheck(shown, status, retrieval.get(cited.key)))
        if finding:
            findings.append(finding)
    return checks, findings


def _compare(account: Account, cited: Citation, copies: Copies) -> tuple[str, Finding | None]:
    pinned = copies.get((cited.snapshot_ref, cited.source_id))
    if isinstance(pinned, Pinned) and pinned.content_hash == cited.content_hash:
        return "verified", None
    found = {**cited.found, "snapshot_ref": cited.snapshot_ref}
    if pinned is None:
        cause = "the snapshot_ref is not pinned here for this agent"
        remedy = "name a snapshot that sources.yaml pins"
        warning = account.case.terms.unresolved == "warn"
        return "unresolved", Finding("S3", cited.path, cause, remedy, found, warning)
    if pinned == "barred":
        cause = "the caller lacks the scope that this source requires"
        return "unresolved", Finding("S3", cited.path, cause, "sign in with that scope", found)
    if pinned == "missing":
        cause = "the pinned copy holds no record with this id"
        return "missing", Finding("S1", cited.path, cause, "cite a record that exists", found)
    cause = "the pinned record has another hash"
    found["pinned_hash"] = pinned.content_hash
    return "mismatch", Finding("S2", cited.path, cause, "cite the record unchanged", found)


def quotes_occur(account: Account, copies: Copies) -> Iterator[Finding]:
    """Q1: within one string value, after NFC and collapsing white space."""
    texts: dict[tuple[str, str], list[str]] = {}
    for ref in (*account.references, *account.evidence):
        if ref.quote is None:
            continue
        if ref.key not in texts:
            texts[ref.key] = [_normal(text) for text in strings_in(_record(account, copies, ref))]
        quote = _normal(ref.quote)
        if not quote or not any(quote in text for text in texts[ref.key]):
            cause = "the quote does not occur in the cited record"
            remedy = "quote one string value of the record, word for word"
            yield Finding(
                "Q1", (*ref.path, "quote"), cause, remedy, ref.found | {"quote": ref.quote}
            )


def _record(account: Account, copies: Copies, ref: Citation) -> Any:
    """The harness's own copy of what is cited; failing that, the agent's, which E1 has hashed."""
    if ref.source_id == account.case.input_ref:
        return account.case.input
    if ref.source_id.startswith("invocation:"):
        return account.children.get(ref.source_id.removeprefix("invocation:"))
    for copy in copies.values():
        if isinstance(copy, Pinned) and (copy.source_id, copy.content_hash) == ref.key:
            return copy.content
    return next((item.content for item in account.evidence if item.key == ref.key), None)


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


Texts = Iterable[tuple[Path, Iterable[str]]]

_ACROSS_PIECES = ("messages",)
_FRAME = frozenset({"parts", "role", "messageId", "taskId", "contextId"})
_OPAQUE = re.compile(r"[0-9a-f]{64}|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
"""A hash or a UUID. Some of its digits may fit a pattern by chance."""
_NEXT_SENTENCE = re.compile(r"[.:!?]?[A-Z][a-z]")


@dataclass(frozen=True)
class Mention:
    path: Path
    identifier: str
    snapshot_ref: str | None
    """A source that holds it, if any does."""
    echoed: bool
    """The caller said it first, or a pinned record that the answer cites does."""


def watched(case: Case, sources: Sources) -> list[Source]:
    """The sources whose identifiers are looked for in this agent's answers."""
    return [] if case.terms.identifiers == "off" else [s for s in sources if s.pattern]


def mentions_in_output(case: Case, output: Output, sources: Sources) -> list[Mention]:
    """Of a plain agent, whose messages and artifacts are released as they are."""
    mentions = _mentions(case, sources, _output_texts(output))
    known = {m.identifier for m in mentions if m.snapshot_ref or m.echoed}
    longest = max(map(len, known), default=0)

    def runs_on(name: str) -> bool:
        """A known identifier ended one piece, and a sentence began the next."""
        return any(
            name[: m.start()] in known for m in _NEXT_SENTENCE.finditer(name, 0, longest + 3)
        )

    return [m for m in mentions if m.path != _ACROSS_PIECES or not runs_on(m.identifier)]


def mentions_in_account(
    account: Account, checks: Sequence[SourceCheck], copies: Copies, sources: Sources
) -> list[Mention]:
    """Of a contract agent. An id that rule S1 has found missing is not reported twice."""
    pinned = (copy.content for copy in copies.values() if isinstance(copy, Pinned))
    given = (text for content in pinned for text in strings_in(content, keys=True))
    missing = {check.cited.source_id for check in checks if check.status == "missing"}
    mentions = _mentions(account.case, sources, _account_texts(account, sources), given)
    return [mention for mention in mentions if mention.identifier not in missing]


def _mentions(
    case: Case, sources: Sources, released: Texts, given: Iterable[str] = ()
) -> list[Mention]:
    patterned = watched(case, sources)
    if not patterned:
        return []
    said = [text for message in case.said for text in readable(message, "\n")]
    said += [*strings_in(case.input, keys=True), *given]
    echoed = {found for found, _ in _matches(said, patterned)}
    places: dict[str, Path] = {}
    holders: dict[str, str] = {}
    for path, texts in released:
        for identifier, source in _matches(texts, patterned):
            places.setdefault(identifier, path)
            if identifier not in holders and source.get(identifier):
                holders[identifier] = source.pin.snapshot_refs[0]
    return [Mention(path, name, holders.get(name), name in echoed) for name, path in places.items()]


def identifiers_exist(case: Case, mentions: Sequence[Mention]) -> Iterator[Finding]:
    """T1."""
    cause = "the answer holds an identifier that its source lacks"
    remedy = "have the agent look identifiers up, or pin a newer copy of the source"
    observed = case.terms.identifiers == "observe"
    for mention in mentions:
        if mention.snapshot_ref is None and not mention.echoed:
            found = {"source_id": mention.identifier}
            yield Finding("T1", mention.path, cause, remedy, found, warning=observed)


def _account_texts(account: Account, sources: Sources) -> Texts:
    """Digits in a hash, a run's id or a span's token count are no identifier."""
    ours = {account.case.input_ref, account.case.invocation_id, *account.children}
    ours |= {f"invocation:{child}" for child in account.children}
    ours |= {cited.content_hash for cited in (*account.references, *account.evidence)}
    ours |= {span.attributes["content_hash"] for span in account.spans if span.name == "retrieval"}
    ours |= {ref for source in sources for ref in source.pin.snapshot_refs}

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
    yield ("metadata",), strings_in(output.metadata, keys=True)
    yield _ACROSS_PIECES, readings(output)


def _all_of(holder: Json, between: str) -> Iterator[str]:
    """With the fields that A2A does not define, since they are passed on too."""
    yield from readable(holder, between)
    yield from strings_in([v for name, v in holder.items() if name not in _FRAME], keys=True)


def _forms(text: str) -> Iterator[str]:
    yield text
    if "%" in text:  # a DOI in a link
        yield unquote(text)
    if "\0" in text:  # a file in UTF-16
        yield text.replace("\0", "")


def _matches(texts: Iterable[str], sources: Sequence[Source]) -> Iterator[tuple[str, Source]]:
    for text in (form for given in texts for form in _forms(given)):
        opaque = _OPAQUE.fullmatch(text)
        for source in sources:
            for match in source.pattern.finditer(text) if source.pattern else ():
                if not opaque or match[0] == text:
                    yield match[0], source
