"""Step 5: each cited record against the pinned copy (rules S1 to S3)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dd_harness.grounding.account import Account, Citation, is_own
from dd_harness.grounding.findings import Finding
from dd_harness.sources.library import Sources
from dd_harness.sources.table import Pinned
from dd_sdk.documents import Json

Copies = Mapping[tuple[str | None, str], Pinned | Literal["missing", "barred"]]
"""By snapshot ref and id. A ref that is not pinned has no key; `barred` is for want of a scope."""

_OF_CONTENT = ("E1", "Q1")
"""The rules that compare what the agent shows of a record. S2 compares only the hash it gives."""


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


def as_compared(sources: Sequence[Json], findings: Sequence[Json]) -> list[Json]:
    """Stored source checks. Older ledgers say `verified` of a record that broke E1 or Q1."""
    unlike = {f.get("found", {}).get("source_id") for f in findings if f["rule"] in _OF_CONTENT}
    return [
        {**check, "status": "mismatch"}
        if check["status"] == "verified" and check.get("source_id") in unlike
        else check
        for check in sources
    ]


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
