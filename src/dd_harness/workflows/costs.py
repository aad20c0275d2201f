"""What a call can cost, and what it did. An unknown cost is `None`, never 0."""

from decimal import Decimal

from dd_harness.models.usage import Usage
from dd_harness.runs.run import is_durable
from dd_harness.runs.snapshot import Snapshot
from dd_harness.workflows.definition import Definition, Step
from dd_sdk.documents import Json


def most_of_agent(
    definition: Definition, step: Step, name: str, snapshot: Snapshot
) -> Decimal | None:
    """Its price and, if it can spend through the harness, the step's `reserve`."""
    price, terms = definition.prices.get(name, Decimal(0)), snapshot.profile.agents.get(name)
    if step.reserve is not None:
        return price + step.reserve
    spends = is_durable(snapshot.agents.get(name)) or (terms and terms.models)
    return None if spends else price


def of_estimate(usage: Usage, currency: str) -> Decimal | None:
    return usage.cost.amount if usage.cost and usage.cost.currency == currency else None


def of_usage(usage: Json | None, currency: str) -> tuple[int | None, Decimal | None]:
    """The tokens and money of the model calls that the harness made for a run."""
    if usage is None:
        return 0, Decimal(0)
    counts, costs = (usage["input_tokens"], usage["output_tokens"]), usage["cost"]
    priced = costs and all(cost["currency"] == currency for cost in costs)
    amount = sum((Decimal(cost["amount"]) for cost in costs), Decimal(0)) if priced else None
    return None if None in counts else sum(counts), amount


def unmetered(envelope: Json, *, metered: bool, priced: bool) -> list[str]:
    """The fields of a child's receipt that the harness cannot know, though it can charge for it."""
    if report := envelope.get("workflow"):
        receipts = [receipt for step in report["steps"] for receipt in step.get("receipts", ())]
        return sorted({name for receipt in receipts for name in receipt.get("unmetered", ())})
    if metered or envelope.get("children"):
        return []
    return ["tokens"] if priced else ["cost", "tokens"]


def of_child(envelope: Json, currency: str) -> tuple[int | None, Decimal | None]:
    if report := envelope.get("workflow"):
        called = [r for step in report["steps"] for r in step.get("receipts", ()) if "cost" in r]
        tokens, charged = [receipt["tokens"] for receipt in called], report["charged"]
        settled = (r["cost"] is not None or "cost" in r.get("unmetered", ()) for r in called)
        known = charged["currency"] == currency and all(settled)
        return None if None in tokens else sum(tokens), Decimal(
            charged["amount"]
        ) if known else None
    if envelope.get("children"):  # what those spent is in their own envelopes
        return None, None
    return of_usage(envelope.get("usage"), currency)
