"""Step 4: the linter. Each rule takes an account and yields every finding."""

from collections.abc import Callable, Iterator

from dd_harness.grounding.account import Account, Citation, is_own
from dd_harness.grounding.findings import Finding
from dd_sdk.hashing import content_hash

Rule = Callable[[Account], Iterator[Finding]]


def lint(account: Account) -> list[Finding]:
    """G0, and the rules of the agent's mode for any payload or evidence that would be released."""
    if account.payload is None and not account.evidence:
        return account.malformed
    rules = (evidence_hashes_to_its_hash, *_BY_MODE[account.spec.grounding_mode])
    return [*account.malformed, *(finding for rule in rules for finding in rule(account))]


def evidence_hashes_to_its_hash(account: Account) -> Iterator[Finding]:
    """E1."""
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
    """G3."""
    for item in _unread(account, account.evidence):
        cause = "the evidence item was not retrieved with this hash"
        yield Finding("G3", item.path, cause, "give only what was retrieved", item.found)


def references_have_evidence(account: Account) -> Iterator[Finding]:
    """G4."""
    given = {(item.key, ref) for item in account.evidence for ref in (None, item.snapshot_ref)}
    for ref in account.references:
        if (ref.key, ref.snapshot_ref) not in given:
            cause = "the reference has no evidence item"
            yield Finding("G4", ref.path, cause, "add the record to the evidence", ref.found)


def nothing_was_retrieved(account: Account) -> Iterator[Finding]:
    """R1 and D1."""
    for span in account.retrievals:
        cause = f"a record was retrieved in the mode {account.spec.grounding_mode}"
        yield Finding(f"{_family(account)}1", span.path, cause, "declare the mode retrieval")


def only_own_things_are_cited(account: Account) -> Iterator[Finding]:
    """R2 and D2: only the input, and in delegation the run's own children, with our hashes."""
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
    """R3 and D3."""
    cited = {ref.source_id for ref in account.references}
    if account.payload is not None and account.case.input_ref not in cited:
        remedy = "add dd.input_ref, with dd.input_hash, to grounded_on"
        yield Finding(f"{_family(account)}3", ("payload",), "the input is not cited", remedy)


def no_model_was_called(account: Account) -> Iterator[Finding]:
    """N1."""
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
