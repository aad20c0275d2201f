"""Tokens and cost. What was not counted is `None`, never 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from pydantic import Field

from dd_harness.base.config import Section
from dd_sdk.documents import Json

Rate = Annotated[Decimal, Field(ge=0, le=10**9, decimal_places=9)]


@dataclass(frozen=True)
class Tokens:
    input: int | None = None
    output: int | None = None
    cached: int = 0
    """Those of `input` that the provider read from its cache."""
    written: int = 0
    """Those of `input` that it wrote to its cache."""
    written_for_long: int = 0
    """Those of `written` that it keeps for an hour."""


@dataclass(frozen=True)
class Cost:
    amount: Decimal
    currency: str
    price_version: str

    def document(self) -> Json:
        """The amount is text, since JSON's numbers are not exact."""
        amount = f"{self.amount.normalize():f}"
        return {"amount": amount, "currency": self.currency, "price_version": self.price_version}


@dataclass(frozen=True)
class Usage:
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: Cost | None = None

    def attributes(self, tokens: str, cost: str) -> Json:
        """What is known of it, as a span's attributes with these two prefixes."""
        counts = {"input_tokens": self.input_tokens, "output_tokens": self.output_tokens}
        known = {f"{tokens}.{name}": n for name, n in counts.items() if n is not None}
        priced = self.cost.document() if self.cost else {}
        return known | {f"{cost}.{name}": value for name, value in priced.items()}

    @classmethod
    def of_span(cls, attributes: Json, tokens: str, cost: str) -> "Usage":
        priced = None
        if amount := attributes.get(f"{cost}.amount"):
            names = attributes[f"{cost}.currency"], attributes[f"{cost}.price_version"]
            priced = Cost(Decimal(amount), *names)
        counts = attributes.get(f"{tokens}.input_tokens"), attributes.get(f"{tokens}.output_tokens")
        return cls(*counts, priced)


MODEL_SPANS = "chat", "embeddings"
COUNTED = "gen_ai.usage", "dd.cost"
AT_MOST = "dd.at_most", "dd.at_most.cost"
"""The prefixes of a `chat` span's attributes. It has the second kind where its count is short."""


class Price(Section):
    input_per_million: Rate
    """The price of a million input tokens."""
    output_per_million: Rate
    """The price of a million output tokens."""
    cached_input_per_million: Rate | None = None
    """Of input that is read from the provider's cache. By default, as input."""
    cache_write_per_million: Rate | None = None
    """Of input that is written to it. By default as input, and for Anthropic 1.25 times that."""
    cache_write_1h_per_million: Rate | None = None
    """Of input that is kept there for an hour. For Anthropic, twice the input's by default."""
    currency: str = Field(pattern=r"^[A-Z]{3}$")
    """Such as `EUR`."""
    version: str = Field(min_length=1, max_length=128)
    """Your name for this price list, which each cost records."""

    def of(self, tokens: Tokens) -> Cost | None:
        if tokens.input is None or tokens.output is None:
            return None
        cached, write = self.cached_input_per_million, self.cache_write_per_million
        write = self.input_per_million if write is None else write
        for_long = self.cache_write_1h_per_million
        amount = (
            (tokens.input - tokens.cached - tokens.written) * self.input_per_million
            + tokens.cached * (self.input_per_million if cached is None else cached)
            + (tokens.written - tokens.written_for_long) * write
            + tokens.written_for_long * (write if for_long is None else for_long)
            + tokens.output * self.output_per_million
        )
        return Cost(amount.scaleb(-6), self.currency, self.version)


def count(given: object) -> int | None:
    """A number of tokens as a provider reports it, if it can be one."""
    return given if type(given) is int and 0 <= given < 10**9 else None


def usage_of(witnessed: Sequence[Json]) -> Json | None:
    """A run's own model calls, added up. A child's are in the child's envelope alone."""
    calls = [span["attributes"] for span in witnessed if span["name"] in MODEL_SPANS]
    if not calls:
        return None
    worked = [call for call in calls if not call.get("dd.model.turned_away")]
    counted = [Usage.of_span(call, *COUNTED) for call in worked]
    usage = {"model_calls": len(calls), "failed_calls": sum("error.type" in c for c in calls)}
    if not any("dd.at_most.input_tokens" in call for call in worked):
        total = _total(counted)
        unpriced = total["cost"] is None and any(part.cost for part in counted)
        return usage | total | ({"at_least": _total(counted, known=True)} if unpriced else {})
    ceilings = [
        Usage.of_span(call, *(AT_MOST if "dd.at_most.input_tokens" in call else COUNTED))
        for call in worked
    ]
    bounds = {"at_least": _total(counted, known=True), "at_most": _total(ceilings)}
    return usage | _total([]) | bounds


def _total(parts: Sequence[Usage], known: bool = False) -> Json:
    """One unknown part makes a sum unknown, unless only the `known` ones are wanted."""

    def of(values: list[int | None]) -> int | None:
        given = [value for value in values if value is not None]
        return sum(given) if given and (known or len(given) == len(values)) else None

    amounts: dict[tuple[str, str], Decimal] = {}
    for cost in (part.cost for part in parts if part.cost):
        key = cost.currency, cost.price_version
        amounts[key] = amounts.get(key, Decimal(0)) + cost.amount
    costs = [Cost(amount, *key).document() for key, amount in sorted(amounts.items())]
    return {
        "input_tokens": of([part.input_tokens for part in parts]),
        "output_tokens": of([part.output_tokens for part in parts]),
        "cost": costs if costs and (known or all(part.cost for part in parts)) else None,
    }
