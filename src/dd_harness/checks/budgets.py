"""Budgets as counters in the ledger. An entry reserves its share atomically, or is refused."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from decimal import ROUND_CEILING, Decimal

from dd_harness.base.clock import stamp
from dd_harness.base.errors import Refused
from dd_harness.checks.case import Case
from dd_harness.domain.failure import Failure
from dd_harness.domain.profile import Budget
from dd_harness.domain.usage import Usage
from dd_harness.ledger.keys import Keys
from dd_sdk.documents import Json

_WINDOW_DIGITS = {"minute": 16, "hour": 13, "day": 10, "month": 7}
"""How much of a time stamp names its window."""


@dataclass
class Charge:
    """What one entry adds to which counters, and the limit that each may not pass."""

    counts: dict[str, int] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=dict)
    _described: dict[str, tuple[str, Budget]] = field(default_factory=dict)

    @property
    def facts(self) -> Json:
        counts = {name: amount for name, amount in self.counts.items() if amount}
        return {"counts": counts} if counts else {}

    def refusal(self, counter: str) -> Failure:
        measure, budget = self._described[counter]
        detail = f"the {budget.per}'s budget of {measure} for this {budget.window} is spent"
        return Failure("budget-exceeded", detail)

    def settled(self, used: Usage) -> "Charge":
        """What makes a reservation equal to the use. What is unknown stays reserved."""
        amounts = _amounts(used)
        return Charge(
            {
                name: amounts[measure] - self.counts[name]
                for name, (measure, _) in self._described.items()
                if measure in amounts
            }
        )

    def _add(self, name: str, measure: str, budget: Budget, amount: int, limit: int) -> None:
        self.counts[name], self._described[name] = amount, (measure, budget)
        self.limits[name] = min(limit, self.limits.get(name, limit))


def for_call(keys: Keys, case: Case) -> Charge:
    """One call. An agent with models is not called once its tokens or money are all spent."""
    charge = Charge()
    for name, measure, budget, limit in _counters(keys, case, case.at):
        if measure == "calls" and case.kind != "guard":
            charge._add(name, measure, budget, 1, limit)
        elif measure != "calls" and case.terms.models and limit:
            charge._add(name, measure, budget, 0, limit - 1)
    return charge


def for_model(keys: Keys, case: Case, at: datetime, most: Usage) -> Charge:
    """The most that one model call can use."""
    charge, amounts = Charge(), _amounts(most)
    for name, measure, budget, limit in _counters(keys, case, at):
        if measure in amounts:
            charge._add(name, measure, budget, amounts[measure], limit)
        elif measure == "tokens":
            raise Refused("budget-exceeded", "a budget counts tokens, and this call's are unknown")
    currencies = {m for m, _ in charge._described.values()} - {"tokens"}
    if not currencies and any(budget.money for budget, _ in _subjects(case)):
        detail = "a budget counts money, and the model has no price in one of its currencies"
        raise Refused("budget-exceeded", detail)
    return charge


def _counters(keys: Keys, case: Case, at: datetime) -> Iterator[tuple[str, str, Budget, int]]:
    for budget, subject in _subjects(case):
        window = stamp(at)[: _WINDOW_DIGITS[budget.window]]
        money = {currency: _billionths(amount) for currency, amount in budget.money.items()}
        for measure, limit in {"calls": budget.calls, "tokens": budget.tokens, **money}.items():
            if limit is not None:
                # The limit is no part of the name, so changing it keeps what has been spent.
                scope = " ".join(sorted(budget.agents or ()))
                name = keys.pseudonym("budget", budget.per, subject, scope, window, measure)
                yield f"budget:{name}", measure, budget, limit


def _subjects(case: Case) -> Iterator[tuple[Budget, str]]:
    """A child spends from the budgets of the agents above it too; an evaluation from none."""
    if case.principal.evaluation:
        return
    agents, who = (*case.lineage, case.agent_id), case.principal
    for budget in case.profile.budgets:
        counted = [name for name in agents if budget.agents is None or name in budget.agents]
        if budget.per == "agent":
            yield from ((budget, name) for name in counted)
        elif counted:
            yield budget, who.tenant if budget.per == "tenant" else repr(who.key)


def _amounts(usage: Usage) -> dict[str, int]:
    amounts = {usage.cost.currency: _billionths(usage.cost.amount)} if usage.cost else {}
    if usage.input_tokens is not None and usage.output_tokens is not None:
        amounts["tokens"] = usage.input_tokens + usage.output_tokens
    return amounts


def _billionths(amount: Decimal) -> int:
    return int(amount.scaleb(9).to_integral_value(ROUND_CEILING))
