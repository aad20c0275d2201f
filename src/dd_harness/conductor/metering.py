"""Whose tokens and money a budget can count: those of agents that call models through a grant."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.card import Card
from dd_harness.domain.failure import Failure
from dd_harness.domain.profile import Budget
from dd_harness.upstream.models import reachable

Cards = Mapping[str, Card | Failure]
"""An agent whose card is not known is taken for one that has a grant and may delegate."""

REMEDY = "give an agent `models` in the profile, and a plain one a `key` in agents.yaml too"


@dataclass(frozen=True)
class Coverage:
    """The agents that one budget of tokens or money applies to."""

    position: int
    budget: str
    seen: list[str]
    unseen: list[str]

    def __str__(self) -> str:
        if not self.unseen:
            return f"{self.budget} applies to no agent that the profile permits"
        names = ", ".join(self.unseen)
        return f"{self.budget} cannot see {names}: the harness meters no model call of theirs"


def coverage(snapshot: Snapshot, cards: Cards) -> Iterator[Coverage]:
    for position, budget in enumerate(snapshot.profile.budgets):
        if budget.tokens is None and not budget.money:
            continue
        under = _under(budget, snapshot, cards)
        seen = [name for name in under if _is_metered(name, snapshot, cards)]
        # A workflow's own model calls all pass through the harness.
        agents = [name for name in under if not hasattr(snapshot.agents[name], "callees")]
        label = f"budget {position + 1} ({'tokens' if budget.tokens is not None else 'money'})"
        yield Coverage(position, label, seen, [name for name in agents if name not in seen])


def has_grant(name: str, snapshot: Snapshot, cards: Cards) -> bool:
    card, options = cards.get(name), snapshot.agents[name].options
    return not isinstance(card, Card) or bool(card.spec) or options.grant or bool(options.key_value)


def _is_metered(name: str, snapshot: Snapshot, cards: Cards) -> bool:
    targets = reachable(snapshot.profile.agents[name], cards.get(name), snapshot.models)
    return bool(targets) and has_grant(name, snapshot, cards)


def _under(budget: Budget, snapshot: Snapshot, cards: Cards) -> list[str]:
    """The agents that the budget names, and those that can run below them."""
    permitted = snapshot.profile.agents.keys() & snapshot.agents.keys()
    found: set[str] = set()
    level = permitted.intersection(budget.agents or permitted)
    while level:
        found |= level
        level = {below for name in level for below in _below(name, snapshot, cards)}
        level = (level & permitted) - found
    return sorted(found)


def _below(name: str, snapshot: Snapshot, cards: Cards) -> set[str]:
    profile, card = snapshot.profile, cards.get(name)
    terms = profile.agents[name]
    below = {guard.agent for guard in terms.guards}
    if profile.assessor and terms.action_class in profile.assessor.action_classes:
        below.add(profile.assessor.agent)
    if hasattr(agent := snapshot.agents[name], "callees"):
        return below | set(agent.callees)
    if isinstance(card, Card) and not (card.spec and card.spec.grounding_mode == "delegation"):
        return below
    return below | set(profile.agents if terms.delegates is None else terms.delegates)
