"""Rule Q1: a quote occurs in the record that it is attributed to."""

import unicodedata
from collections.abc import Iterator
from typing import Any

from dd_harness.grounding.account import Account, Citation
from dd_harness.grounding.findings import Finding
from dd_harness.grounding.pinned import Copies
from dd_harness.grounding.text import strings_in
from dd_harness.sources.table import Pinned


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
