"""What the pipeline works on: an answer as the checks read it, a check, and the decision."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dd_harness.checks.case import Case
from dd_harness.checks.grounding import Account
from dd_harness.domain.answer import Output, Reply, all_text
from dd_harness.domain.card import Path
from dd_harness.domain.evidence import Evidence
from dd_harness.domain.failure import Failure, Referral
from dd_harness.domain.finding import Finding
from dd_harness.ledger.kinds import Judged
from dd_sdk.documents import Json

F = TypeVar("F")
F_co = TypeVar("F_co", covariant=True)

Redactions = dict[str, Counter[str]]
"""What the privacy gate removed: by `external` and `stored`, then by kind."""


@dataclass(frozen=True)
class Mention:
    """An identifier in an answer that fits a source's pattern."""

    path: Path
    identifier: str
    snapshot_ref: str | None
    """A source that holds it, if any does."""
    echoed: bool
    """The caller said it first, or a pinned record in the evidence does."""


@dataclass
class Verdicts:
    """Whether an answer's sentences follow from its evidence."""

    items: list[Json]
    about: Json
    """The mode, the status, the counts and the model. It holds none of the agent's words."""
    judged: Judged | None = None
    compared: Sequence[Evidence] = ()
    """What the passages are from, once the privacy gate has been through it."""

    @property
    def checks(self) -> Json:
        """Its part of an envelope's `checks`."""
        return {"claims": self.items, "claims_check": self.about}


@dataclass
class Answer:
    """An agent's reply as the checks read it, whether the agent is plain or has a contract."""

    outcome: Json = field(default_factory=dict)
    payload: Json | None = None
    evidence: list[Evidence] = field(default_factory=list)
    """All that the answer may rest on: the input, pinned records, children and tools' results."""
    listed: list[Json] = field(default_factory=list)
    """The records that the envelope lists under `evidence`."""
    mentions: list[Mention] = field(default_factory=list)
    witnessed: Sequence[Json] = ()
    """The spans that the harness wrote while it served the agent's grant."""
    claimed: list[Json] = field(default_factory=list)
    """The agent's own spans."""
    failure: Failure | None = None
    """The agent gave up, or its reply is unusable."""
    unusable: bool = False
    account: Account | None = None
    """Of a contract agent."""
    turn: Output | None = None
    """All that a plain agent said in this turn. It is released, though not all of it is payload."""
    passed_before: bool = False
    """It waited for a steward, and the privacy gate may have changed it since it was checked."""

    verdicts: Verdicts | None = None
    """`None` where the claim checks did not run."""

    @property
    def records(self) -> list[Evidence]:
        """Those that were cited or read, and so were compared with their pinned copies."""
        return [item for item in self.evidence if item.status]

    @property
    def released(self) -> Json:
        """Its part of an envelope."""
        payload = {} if self.payload is None else {"payload": self.payload}
        return {"outcome": self.outcome, **payload, "evidence": self.listed}

    @property
    def held(self) -> Json:
        """That, with its verdicts, as a steward sees it."""
        return self.released | (self.verdicts.checks if self.verdicts else {})

    @property
    def all_said(self) -> Json:
        """That, with what is released beside it, as rules and the assessor must judge it."""
        if self.payload is None or self.turn is None:
            return self.held
        payload = {**self.payload, "message_text": all_text(self.turn)}
        if others := [p for m in self.turn.history for p in m["parts"] if "text" not in p]:
            payload["parts"] = [*payload.get("parts", ()), *others]
        return {**self.held, "payload": payload}


@dataclass
class Decision:
    """What has been decided about a call so far."""

    case: Case
    redactions: Redactions = field(default_factory=dict)
    reply: Reply | None = None
    """`None` where the agent was not called."""
    answer: Answer = field(default_factory=Answer)
    findings: list[Finding] = field(default_factory=list)
    rulings: list[Json] = field(default_factory=list)
    """The profile's rules that held."""
    judgements: list[Json] = field(default_factory=list)
    """What guards said."""
    failure: Failure | None = None
    referral: Referral | None = None
    withheld: bool = False
    """The agent said something that the caller may not see."""
    unredacted: Output | None = None
    """The reply's output before the privacy gate changed it for the ledger."""
    holds_stream: Callable[[], bool] = lambda: True
    """Whether the agent's text must wait for a check. Most calls never need to know."""

    def stop(self, why: Failure | Referral | None) -> bool:
        """End the call or refer it, if there is a reason to. Says whether there was."""
        if isinstance(why, Failure):
            self.failure, self.referral, self.withheld = why, None, self.reply is not None
        elif why:
            self.referral = why
        return why is not None


@dataclass(frozen=True)
class Check(Generic[F_co]):
    run: F_co
    applies: Callable[[Case], object]
    holds_stream: Callable[[Case], object]
    """Whether it can withhold or change an answer, so that no part may reach the caller first."""


Rule = Callable[[Case, Answer], Iterable[Finding]]


def check(
    *,
    applies: Callable[[Case], object] = lambda case: True,
    holds_stream: Callable[[Case], object] = lambda case: True,
) -> Callable[[F], Check[F]]:
    """Make a function a check, to be listed in `conductor/pipeline.py`."""
    return lambda function: Check(function, applies, holds_stream)
