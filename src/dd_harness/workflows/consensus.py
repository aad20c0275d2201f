"""Counts ballots, by weighted majority or Borda count."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from dd_sdk.hashing import canonical

Method = Literal["majority", "borda"]


@dataclass(frozen=True)
class Ballot:
    voter: str
    weight: Decimal
    ranking: Sequence[Any]
    """The best first. For a majority, the one choice."""


@dataclass(frozen=True)
class Count:
    undecided: Literal["quorum", "tie", "majority"] | None
    choice: Any = None
    tally: list[tuple[Any, Decimal]] = field(default_factory=list)
    dissent: list[Ballot] = field(default_factory=list)
    """Those whose first choice lost. Where nothing is decided, everyone."""


def ranking_of(said: Any, method: Method) -> list[Any] | None:
    """`None` for a spoilt ballot."""
    if method == "majority":
        return None if said is None else [said]
    is_ranking = isinstance(said, list) and len({canonical(c) for c in said}) == len(said) > 0
    return list(said) if is_ranking else None


def count(ballots: Sequence[Ballot], method: Method, quorum: int) -> Count:
    """A majority is over half of the weight cast.

    Of n options a Borda count gives the first n - 1 points, and one that a voter left out none.
    """
    options = {canonical(choice): choice for ballot in ballots for choice in ballot.ranking}
    scores = dict.fromkeys(options, Decimal(0))
    for ballot in ballots:
        for place, choice in enumerate(ballot.ranking):
            points = len(options) - 1 - place if method == "borda" else 1
            scores[canonical(choice)] += ballot.weight * points
    order = sorted(scores, key=lambda key: (-scores[key], key))
    tally = [(options[key], scores[key]) for key in order]
    if len(ballots) < quorum:
        return Count("quorum", None, tally, list(ballots))
    if len(order) > 1 and scores[order[0]] == scores[order[1]]:
        return Count("tie", None, tally, list(ballots))
    if method == "majority" and 2 * scores[order[0]] <= sum(scores.values()):
        return Count("majority", None, tally, list(ballots))
    dissent = [ballot for ballot in ballots if canonical(ballot.ranking[0]) != order[0]]
    return Count(None, options[order[0]], tally, dissent)
