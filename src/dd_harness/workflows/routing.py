"""Picks a workflow for a goal in free text, by a softmax over its likeness to examples."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

THRESHOLD = 0.5
TEMPERATURE = 0.04
NONE_OF_THESE = 0.12
"""The likeness of a rival that stands for any other goal. Without it, a lone candidate wins."""
MAX_GOAL_LENGTH = 2000

Vector = dict[str, float]


class Router:
    """Likeness is the cosine of TF-IDF vectors of words and their pieces, so it needs no model."""

    def __init__(self, examples: Mapping[str, Sequence[str]]) -> None:
        counted = {name: [_features(text) for text in texts] for name, texts in examples.items()}
        self._spread = Counter(f for texts in counted.values() for f in set().union(*texts))
        self._routes = len(counted)
        self._centres: dict[str, Vector] = {}
        for name, texts in counted.items():
            centre: Vector = {}
            for text in texts:
                for feature, weight in self._vector(text).items():
                    centre[feature] = centre.get(feature, 0) + weight
            self._centres[name] = _unit(centre)

    def shares(self, goal: str) -> dict[str, float]:
        """Each workflow's probability, the highest first. The rest is for none of them."""
        asked = self._vector(_features(goal[:MAX_GOAL_LENGTH]))
        odds = {
            name: math.exp(sum(w * centre.get(f, 0) for f, w in asked.items()) / TEMPERATURE)
            for name, centre in self._centres.items()
        }
        total = sum(odds.values()) + math.exp(NONE_OF_THESE / TEMPERATURE)
        return {n: round(odds[n] / total, 4) for n in sorted(odds, key=lambda n: (-odds[n], n))}

    def _vector(self, counts: Counter[str]) -> Vector:
        return _unit(
            {
                feature: (1 + math.log(n))
                * math.log(1 + self._routes / (self._spread[feature] or 1))
                for feature, n in counts.items()
            }
        )


def ranked(shares: Mapping[str, float]) -> list[tuple[str, float]]:
    return sorted(shares.items(), key=lambda item: (-item[1], item[0]))


def chosen(shares: Mapping[str, float], threshold: float) -> str | None:
    """`None` below the threshold, and for a tie."""
    (name, best), *others = ranked(shares)
    return name if best >= threshold and all(share < best for _, share in others) else None


def candidates(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{name} ({share:.2f})" for name, share in ranked(shares)[:3])


def _features(text: str) -> Counter[str]:
    """Pieces of words bear inflection and slips. Scripts without spaces get shorter pieces."""
    found: Counter[str] = Counter()
    for word in re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold()):
        padded, sizes = f" {word} ", (1, 2) if max(word) >= "\u2e80" else (3, 4, 5)
        found.update(padded[i : i + n] for n in sizes for i in range(len(padded) - n + 1))
    del found[" "]
    return found


def _unit(vector: Vector) -> Vector:
    length = math.hypot(*vector.values())
    return {feature: weight / length for feature, weight in vector.items()}
