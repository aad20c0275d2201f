"""Verified corrections as evaluation cases, for the release gate and for export."""

from collections import Counter
from collections.abc import AsyncIterator

import orjson

from dd_harness.evaluation.cases import Case
from dd_harness.feedback.reports import key_of
from dd_harness.identity.principal import Principal
from dd_harness.policy.profile import Profile
from dd_harness.privacy.gate import screen
from dd_harness.runs.erasure import deed
from dd_harness.runs.record import Record
from dd_harness.runs.view import tenant_of
from dd_harness.store.entries import Draft
from dd_harness.store.protocol import Reader, Store

SCENARIO = "verified corrections"
HELD_BACK = "DD-Held-Back"
"""The header that counts the cases which the privacy gate kept out of an export."""


async def verified_cases(store: Reader, tenant: str) -> AsyncIterator[Case]:
    """In the order of their verification. `tenant` is a pseudonym."""
    position = 0
    while batch := await store.scan("feedback-step", after=position):
        position = batch[-1][0]
        for facts in (entry.facts for _, entry in batch):
            if (facts["tenant"], facts["action"]) != (tenant, "verify"):
                continue
            entry = await store.holder(key_of(facts["id"]))
            record = await Record.load(store, facts["about"])
            retired = await store.holder(key_of(facts["id"], "retired"))
            if entry and entry.body and record and not record.erased and not retired:
                yield Case(
                    id=facts["id"],
                    scenario=SCENARIO,
                    agent=facts["agent"],
                    input=record.opening["request"]["input"],
                    expect=entry.body["remark"]["expect"],
                    run=record.id,
                )


async def export(
    store: Store, profile: Profile, who: Principal, agent: str | None
) -> tuple[bytes, int]:
    """JSONL, once the ledger says who took which cases; and how many the privacy gate held back."""
    lines, names, redacted, held = [], [], Counter[str](), 0
    async for case in verified_cases(store, tenant_of(store.keys, who)):
        if agent not in (None, case.agent):
            continue
        whole = case.model_dump(mode="json", exclude_defaults=True)
        # The policy for storing too, as it may be stricter now than when the run was stored.
        stored = screen(profile.privacy.stored, {key: whole[key] for key in ("input", "expect")})
        leaving = screen(profile.privacy.external, stored.value)
        if stored.refused or leaving.refused:
            held += 1
            continue
        redacted.update(stored.counts)
        redacted.update(leaving.counts)
        names.append(case.id)
        lines.append(orjson.dumps(whole | leaving.value, option=orjson.OPT_APPEND_NEWLINE))
    facts, body = deed(store, who, cases=names, held_back=held, redactions=dict(redacted))
    await store.append(Draft("feedback-export", None, facts | {"count": len(names)}, body))
    return b"".join(lines), held
