"""What a run adds to a report. It is among the facts of its result, so it outlasts an erasure."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import cast

from dd_harness.base.problems import PROBLEMS
from dd_harness.ledger.entries import Entry
from dd_harness.ledger.feature_kinds import TALLY, TallyFacts
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.kinds import DECISION, INTENT, REFERRAL, DecisionBody, Ending, RunFacts
from dd_harness.ledger.record import WAITING, WORKING, Record
from dd_harness.ledger.store import Conflict, Store
from dd_sdk.documents import Json

_GAVE_UP = ("failed", "rejected", "canceled")
_OF_AN_AGENT = ("agent-error", "run-cancelled")


def facts_of(keys: Keys, facts: RunFacts, entries: Sequence[Entry], ending: Ending) -> TallyFacts:
    """The facts `answer` and `tallies`, and a tag for each approver.

    `facts` are the run's, merged, and `ending` is empty if it works or is erased.
    """
    problem = facts.get("problem", "")
    withheld = bool(problem) and _is_withheld(problem, entries, ending)
    refused = bool(problem) and not withheld and _is_refusal(problem)
    approvals = [one for one in DECISION.among(entries) if one.facts["decision"] == "approve"]
    first: Json = {
        "runs": 1,
        "problem": problem if refused or withheld else "",
        "refused": int(refused),
        "withheld": int(withheld),
        "approved": int(bool(approvals)),
    }
    usage = ending.get("envelope", {}).get("usage")
    costs: list[Json] = []
    if usage:
        known = usage.get("at_least", usage)
        first |= {name: known[name] for name in ("input_tokens", "output_tokens")}
        first["metered_runs"] = int(known["input_tokens"] is not None)
        first["unmetered_runs"] = int(None in (usage["input_tokens"], usage["output_tokens"]))
        first["unpriced_runs"] = int(usage["cost"] is None)
        costs = [_in_units(cost) for cost in known["cost"] or ()]
    elif INTENT.among(entries) and not facts.get("tool"):
        # All that a workflow itself spends is metered.
        first["unmetered_runs"] = int("workflow" not in ending.get("envelope", ()))
    approvers = [approver_of(keys, one.body) for one in approvals]
    tallies = [first | (costs[0] if costs else {}), *costs[1:]]
    tallies += [{"approver": name, "approvals": 1} for name in approvers]
    return {
        "answer": "withheld" if withheld else "none" if problem else "given",
        # An evaluation has a report of its own.
        "tallies": [] if "evaluation" in facts else [_without_zeros(one) for one in tallies],
        "tags": sorted({name for name in approvers if name}),
    }


def of_record(keys: Keys, record: Record) -> TallyFacts:
    """As stored or, for a run that has not ended or that an earlier release wrote, worked out."""
    if "answer" in record.facts:
        return cast(TallyFacts, record.facts)
    return facts_of(keys, record.facts, record.entries, record.ending)


def answer_of(keys: Keys, record: Record) -> str | None:
    """`given`, `withheld` or `none`, once the run has ended."""
    return None if record.state in (WORKING, WAITING) else of_record(keys, record)["answer"]


async def keep(store: Store, run: str) -> None:
    """Write down the tallies of a run that has none, before its bodies are erased."""
    record = Record(await store.entries(run, alone=True))
    if "answer" not in record.facts:
        with suppress(Conflict):  # another erasure has
            await record.extended(store, TALLY.draft(of_record(store.keys, record), {}, run))


def approver_of(keys: Keys, decision: DecisionBody | None) -> str:
    """The pseudonym of the steward or assessor. It is empty where the decision is erased."""
    if decision is None:
        return ""
    if by := decision.get("by"):
        return keys.pseudonym("approver", by["principal_id"])
    return keys.pseudonym("assessor", decision["assessor"])


def amount_of(millionths: int, rest: int) -> Decimal:
    return Decimal(millionths * 10**9 + rest).scaleb(-15)


def _in_units(cost: Json) -> Json:
    """Two whole numbers, which a database can add up exactly. A price has nine decimal places."""
    millionths, rest = divmod(int(Decimal(cost["amount"]).scaleb(15)), 10**9)
    return {"currency": cost["currency"], "millionths": millionths, "rest": rest}


def _is_withheld(problem: str, entries: Sequence[Entry], ending: Ending) -> bool:
    """The agent answered, and a check, a rule, a guard or a review kept that from the caller."""
    if not ending:
        return problem == "grounding-violation"
    if "reply" not in ending:
        return any(held.body and "reply" in held.body for held in REFERRAL.among(entries))
    gave_up = problem in _OF_AN_AGENT and ending["reply"].get("state") in _GAVE_UP
    return "withheld" in ending and "failure" not in ending and not gave_up


def _is_refusal(problem: str) -> bool:
    known = PROBLEMS.get(problem)
    return problem.startswith("release-") or (known is not None and known.state == "rejected")


def _without_zeros(tally: Json) -> Json:
    return {name: value for name, value in tally.items() if value}
