"""The kinds of entry, each with the types of its facts and its body. docs/ledger.md lists them.

An `EntryKind` writes and reads entries of one kind, so that mypy checks the keys on both sides.
Nothing is checked or converted at run time. A key that an earlier release did not write must be
`NotRequired`, since stored entries never change.
"""

from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, NotRequired, TypedDict, TypeVar, cast

from dd_harness.ledger.entries import Draft, Entry
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from dd_harness.ledger.store import Reader

F = TypeVar("F")
B = TypeVar("B")


class EntryKind(str, Generic[F, B]):
    """The name of a kind, with the types `F` of its facts and `B` of its body."""

    __slots__ = ()

    def draft(self, facts: F, body: B, run: str | None = None) -> Draft:
        return Draft(str(self), run, cast(Json, facts), cast(Json, body))

    def of(self, entry: Entry | None) -> Entry[F, B] | None:
        """The entry with its types, or `None` if it is of another kind."""
        return cast("Entry[F, B]", entry) if entry and entry.kind == self else None

    def among(self, entries: Iterable[Entry]) -> list[Entry[F, B]]:
        return cast("list[Entry[F, B]]", [entry for entry in entries if entry.kind == self])

    async def holder(self, store: "Reader", key: str) -> Entry[F, B] | None:
        """The entry of this kind that holds a key."""
        return self.of(await store.holder(key))

    async def scan(
        self, store: "Reader", after: int = 0, page: int = 1000
    ) -> AsyncIterator[tuple[int, Entry[F, B]]]:
        """Every entry of this kind that belongs to no run, oldest first, each with its cursor."""
        while batch := await store.scan(str(self), after=after, limit=page):
            for cursor, entry in batch:
                yield cursor, cast("Entry[F, B]", entry)
            after = batch[-1][0]


class Facts(TypedDict, total=False):
    """The facts that any entry may have. `store.py` says what a store does with them."""

    keys: list[str]
    counts: dict[str, int]
    tags: list[str]
    mac: str


class Empty(TypedDict):
    """A body with nothing in it."""


# What a run's entries have in common


class FirstFacts(Facts, total=False):
    """The facts of a run's first entry. `tenant`, `owner`, `app` and `context` are pseudonyms."""

    tenant: str
    owner: str
    app: str
    evaluation: str
    agent: str
    task: str
    context: str
    parent: str
    step: bool
    tool: bool
    durable: bool
    previous: str


class RunFacts(FirstFacts, total=False):
    """The facts of all of a run's entries, merged in order."""

    version: int
    state: str
    status: str | None
    problem: str
    expires: str | None
    awaits: list[str]
    replica: str


class Paused(TypedDict):
    state: str
    expires: str | None


class Earlier(TypedDict, total=False):
    """What a task had before this turn."""

    history: list[Json]
    artifacts: list[Json]
    paused: Paused


class Opening(TypedDict):
    """What an attempt began with. A run has another attempt after each approval or recovery."""

    invocation_id: str
    at: str
    request: Json
    principal: Json
    context_id: str
    turn: int
    upstream: Json
    policy_bundle_ref: str
    policy_digest: str
    sources_digest: str
    trace_id: str
    span_id: str
    parent: NotRequired[str]
    release: NotRequired[str]
    lineage: NotRequired[list[str]]
    parent_span_id: NotRequired[str]
    earlier: NotRequired[Earlier]
    standing: NotRequired[Json]
    external: NotRequired[bool]
    request_digest: NotRequired[str]
    """Of the request as it came, where `request` is less than that."""
    idempotent: NotRequired[bool]
    forwarded: NotRequired[list[str]]
    card_digest: NotRequired[str]
    agent_version: NotRequired[str | None]
    grounding_mode: NotRequired[str]
    """Only a contract agent has one."""


class RunBody(TypedDict, total=False):
    """An attempt's first entry, of whatever kind, carries its opening."""

    run: Opening


# A call


class StateFacts(Facts):
    state: str
    status: str | None
    expires: str | None


class IntentBody(RunBody):
    grant: str | None
    """The digest of the grant's token."""


class GrantFacts(Facts):
    use: Literal["chat", "settled"]
    target: NotRequired[str]


class GrantBody(TypedDict, total=False):
    attributes: Json


class Withheld(TypedDict):
    """The checks of an answer that the caller did not get, in full."""

    findings: list[Json]
    sources: list[Json]
    found: Json | None
    claims: NotRequired[list[Json]]


class Judged(TypedDict):
    """What the claims model said, so that a replay needs no model."""

    name: str
    digest: str
    scores: dict[str, float | None]
    """By the hash of a passage and a sentence. `None` where it had no time."""


class AgentError(TypedDict):
    code: int
    message: str | None


class ToolResult(TypedDict):
    """What a tool gave the agent. A witnessed one has its content in the tool's own run."""

    source_id: str
    tool: str
    content: NotRequired[Any]


class Observed(RunBody, total=False):
    """What the harness saw of an attempt. A run that was ended from outside has none of it."""

    spans: list[Json]
    withheld: Withheld
    judged: Judged
    reply: Json
    failure: Json
    children: list[str]
    tool_results: list[ToolResult]
    tool_calls: dict[str, str]
    released: Literal["reply", "envelope"]
    agent_error: AgentError
    request_hash: str
    """For the receipt. It is here because only an entry with an envelope has a MAC."""


class Ending(Observed):
    """The body of an entry with an envelope: a result, a referral or a pause."""

    envelope: Json


class ResultFacts(StateFacts):
    problem: NotRequired[str]


class LateBody(TypedDict):
    reply: Json


class ClosedFacts(Facts, Paused):
    pass


class ClosedBody(TypedDict):
    detail: str


INTENT = EntryKind[StateFacts, IntentBody]("intent")
GRANT = EntryKind[GrantFacts, GrantBody]("grant")
RELEASE = EntryKind[Facts, Empty]("release")
RESULT = EntryKind[ResultFacts, Ending]("result")
LATE = EntryKind[Facts, LateBody]("late")
CLOSED = EntryKind[ClosedFacts, ClosedBody]("closed")


# A run that waits


class WaitingFacts(Facts):
    state: str
    status: str
    expires: str


class PauseFacts(WaitingFacts):
    awaits: list[str]


class Binding(TypedDict):
    """What an approval is of."""

    request_digest: str
    agent_version: str | None
    policy_digest: str
    terms_digest: NotRequired[str]


class Review(TypedDict):
    reason: str
    expires: str
    stage: str
    grounds: list[str]
    binds: Binding


class ReferralBody(Ending):
    held: Json | None
    assessment: Json | None
    review: Review


class ClaimBody(TypedDict):
    by: Json
    until: str


class DecisionFacts(StateFacts):
    decision: Literal["approve", "reject"]
    use_by: str


class Verdict(TypedDict):
    """What a steward (`by`) or the assessor decided."""

    decision: Literal["approve", "reject"]
    reason: str
    second_person: str
    by: NotRequired[Json]
    accepted: NotRequired[list[str]]
    assessor: NotRequired[str]
    asked_digest: NotRequired[str]
    assessment_digest: NotRequired[str]


class DecisionBody(Verdict):
    stage: str
    binds: Binding
    at: str


class SealedBody(TypedDict):
    request: str


REFERRAL = EntryKind[WaitingFacts, ReferralBody]("referral")
PAUSE = EntryKind[PauseFacts, Ending]("pause")
CLAIM = EntryKind[Facts, ClaimBody]("claim")
DECISION = EntryKind[DecisionFacts, DecisionBody]("decision")
SEALED = EntryKind[Facts, SealedBody]("sealed")


# The ledger's own


class DocumentFacts(Facts):
    what: str


class ChainFacts(Facts):
    ledger: str
    pseudonyms: NotRequired[str]


class ActorFacts(Facts, total=False):
    by: str
    """The pseudonym of whoever did it. The harness itself has none."""


class ActorBody(TypedDict, total=False):
    by: Json
    reason: str
    chosen: Json
    """Which runs were erased, exported or cancelled."""


class KeyFacts(ActorFacts):
    jwk: Json
    vouch: NotRequired[str]


class ErasureFacts(ActorFacts):
    runs: list[str]
    erases: dict[str, list[int]]
    """For each chain, the entries whose bodies go."""


class ExportFacts(ActorFacts):
    count: int


class ExportBody(ActorBody):
    format: str
    content: NotRequired[bool]


DOCUMENT = EntryKind[DocumentFacts, Json]("document")
CHAIN_START = EntryKind[ChainFacts, Empty]("chain")
KEY = EntryKind[KeyFacts, ActorBody]("key")
ERASURE = EntryKind[ErasureFacts, ActorBody]("erasure")
EXPORT = EntryKind[ExportFacts, ExportBody]("export")
CANCELLATION = EntryKind[ActorFacts, ActorBody]("cancellation")
RELOAD = EntryKind[ActorFacts, ActorBody]("reload")
UNANCHORED = EntryKind[Facts, Empty]("unanchored")


def erased_by(entry: Entry, chain: str) -> list[int]:
    """The entries of a chain whose bodies this one removes."""
    erasure = ERASURE.of(entry)
    return erasure.facts["erases"].get(chain, []) if erasure else []
