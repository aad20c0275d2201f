"""The four gates. Each gives its numbers, open or closed; what is unknown closes a gate."""

from collections.abc import Iterable, Iterator
from decimal import Decimal

from dd_harness.workflows.definition import Limits
from dd_sdk.documents import Json


def before(
    step: Limits, whole: Limits, risk: float, most: Decimal | None, committed: Decimal
) -> Iterator[Json]:
    """`most` is what the call can cost; `committed` what the run has paid or reserved."""
    if limits := [limit for limit in (step.risk, whole.risk) if limit is not None]:
        yield {"gate": "risk", "open": risk <= min(limits), "value": risk, "limit": min(limits)}
    if step.cost is not None:
        yield _cost(most, step.cost, Decimal(0))
    if whole.cost is not None:
        yield _cost(most, whole.cost, committed) | {"committed": money(committed)}


def after(floor: float | None, confidence: float | None, failed: int | None) -> Iterator[Json]:
    """`failed` counts the verifiers that objected, and is `None` where there are none."""
    if failed is not None:
        yield {"gate": "verification", "open": not failed, "value": failed, "limit": 0}
    if floor is not None:
        passes = confidence is not None and confidence >= floor
        yield {"gate": "confidence", "open": passes, "value": confidence, "limit": floor}


def first_closed(gates: Iterable[Json]) -> Json | None:
    return next((gate for gate in gates if not gate["open"]), None)


def explain(gate: Json) -> str:
    name, limit = gate["gate"], gate["limit"]
    value = "unknown" if gate["value"] is None else gate["value"]
    if name == "verification":
        return f"the verification gate closed: {value} of its verifiers objected"
    if name == "confidence":
        return f"the confidence gate closed: the confidence is {value}, and must be {limit} or more"
    beside = f", {gate['committed']} is committed" if "committed" in gate else ""
    return f"the {name} gate closed: the {name} is {value}{beside}, and the limit is {limit}"


def money(amount: Decimal) -> str:
    """As text, since JSON's numbers are not exact."""
    return f"{amount.normalize():f}"


def _cost(most: Decimal | None, limit: Decimal, committed: Decimal) -> Json:
    numbers = {"value": None if most is None else money(most), "limit": money(limit)}
    return {"gate": "cost", "open": most is not None and committed + most <= limit, **numbers}
