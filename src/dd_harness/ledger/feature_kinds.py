"""The kinds of entry that releases, evaluations, feedback, rules, workflows and projects write.

They are declared as in `kinds`. Beside each are the names of the keys and counters that it uses.
In facts, `tenant`, `owner` and `by` are pseudonyms.
"""

from collections.abc import Sequence
from typing import Generic, Literal, NotRequired, TypedDict, TypeVar

from dd_harness.ledger.entries import Damaged, Entry
from dd_harness.ledger.kinds import ActorBody, ActorFacts, Empty, EntryKind, Facts
from dd_sdk.documents import Json

V = TypeVar("V")


def body_of(entry: Entry[object, V]) -> V:
    """The body of an entry that cannot have been erased. Raises `Damaged` if it is blank."""
    if entry.body is None:
        raise Damaged(f"the {entry.kind} entry {entry.seq} has no body", "run `dd-harness verify`")
    return entry.body


class IdFacts(Facts):
    id: str


class Decided(TypedDict):
    """Who decided, why, and how sure it is that they were not the author."""

    by: Json
    reason: str | None
    second_person: NotRequired[Literal["proven", "asserted"]]


# Releases


class ProposalFacts(IdFacts):
    hash: str


class ProposalBody(TypedDict):
    by: Json
    note: str | None
    manifest: Json
    policy_bundle_ref: str


class TrialFacts(Facts):
    release: str
    dataset: str
    publications: int


class VerdictFacts(Facts):
    release: str
    evaluation: str


class VerdictBody(TypedDict):
    reasons: list[str]
    measured: dict[str, int]
    """By scenario, the number of measured cases."""
    corrections: list[str]
    notes: NotRequired[list[str]]
    """About corrections that were left out, or that fail as they did before."""


class Switch(TypedDict):
    action: Literal["publish", "rollback", "withdraw"]
    release: str | None
    """The release in force from then on. `None` after a withdrawal."""
    back: int
    """The number of the publication to which a rollback would return, or 0."""


class PublicationFacts(Facts, Switch):
    number: int
    replaced: str | None


class PublicationBody(Decided, total=False):
    evaluation: str | None
    account: Json
    """What it changed from what was then in force."""


RELEASE_PROPOSAL = EntryKind[ProposalFacts, ProposalBody]("release-proposal")
RELEASE_TRIAL = EntryKind[TrialFacts, Empty]("release-trial")
RELEASE_VERDICT = EntryKind[VerdictFacts, VerdictBody]("release-verdict")
PUBLICATION = EntryKind[PublicationFacts, PublicationBody]("publication")

Proposed = Entry[ProposalFacts, ProposalBody]
Publication = Entry[PublicationFacts, PublicationBody]


def release_key(release: str) -> str:
    return f"release:{release}"


def publication_key(number: int) -> str:
    return f"publication:{number}"


def trials_counter(release: str) -> str:
    return f"release-trials:{release}"


def trial_key(release: str, number: int, part: Literal["begun", "ended"]) -> str:
    return f"release-trial:{release}:{number}:{part}"


def verdict_key(evaluation: str) -> str:
    return f"release-evaluation:{evaluation}"


# Evaluations


class EvaluationFacts(IdFacts):
    tenant: str
    by: str
    configuration: str
    dataset: str
    scorers: str
    replica: NotRequired[str]


class EvaluationEndFacts(IdFacts):
    ended: str
    """The report's state."""
    passed: bool
    revision: NotRequired[int]


class EvaluationStopFacts(ActorFacts, IdFacts):
    pass


class StoredResult(TypedDict, total=False):
    invocation_id: str | None
    misses: list[dict[str, str]]


class StoredCase(TypedDict, total=False):
    input: str | None
    run: str | None
    candidate: StoredResult
    baseline: StoredResult | None


class StoredReport(TypedDict, total=False):
    """The parts of a report that an erasure reads. `releases.report.Report` validates the whole."""

    cases: list[StoredCase] | None


EVALUATION = EntryKind[EvaluationFacts, StoredReport]("evaluation")
EVALUATION_PROGRESS = EntryKind[IdFacts, Empty]("evaluation-progress")
EVALUATION_STOP = EntryKind[EvaluationStopFacts, ActorBody]("evaluation-stop")
EVALUATION_END = EntryKind[EvaluationEndFacts, StoredReport]("evaluation-end")
EVALUATION_REVISION = EntryKind[EvaluationEndFacts, StoredReport]("evaluation-revision")

EvaluationStart = Entry[EvaluationFacts, StoredReport]
EvaluationEnd = Entry[EvaluationEndFacts, StoredReport]


def evaluation_key(name: str, part: str) -> str:
    return f"evaluation:{name}:{part}"


# Feedback

FeedbackAction = Literal["verify", "reject", "retire", "resolve"]
FeedbackStage = Literal["decided", "resolved", "retired"]


class AboutFacts(IdFacts):
    about: str
    """The id of the run."""
    tenant: str
    agent: str


class FeedbackFacts(AboutFacts):
    by: str


class FeedbackBody(TypedDict):
    by: Json
    remark: Json


class FeedbackStepFacts(AboutFacts):
    action: FeedbackAction


class FeedbackStepBody(Decided, total=False):
    release: str
    evaluation: str


class FeedbackExportFacts(ActorFacts):
    count: int


class FeedbackExportBody(ActorBody):
    cases: list[str]
    held_back: int
    redactions: dict[str, int]


FEEDBACK = EntryKind[FeedbackFacts, FeedbackBody]("feedback")
FEEDBACK_STEP = EntryKind[FeedbackStepFacts, FeedbackStepBody]("feedback-step")
FEEDBACK_EXPORT = EntryKind[FeedbackExportFacts, FeedbackExportBody]("feedback-export")

FeedbackEntry = Entry[FeedbackFacts, FeedbackBody]


def feedback_prefix(run: str) -> str:
    """Begins the key of every entry about a run's feedback."""
    return f"feedback:{run}:"


def feedback_key(name: str, *stage: FeedbackStage) -> str:
    """A feedback's id is its run's id, a dot and its number."""
    run, _, number = name.rpartition(".")
    return feedback_prefix(run) + ":".join((number, *stage))


# Exceptions to rules, and the denial circuit


class ExceptionFacts(IdFacts):
    tenant: str
    rule_digest: str
    until: str


class ExceptionBody(TypedDict):
    proposal: Json
    by: Json


class ExceptionDecisionFacts(IdFacts):
    decision: str


class ExceptionDecisionBody(Decided):
    decision: str
    at: str


class CircuitFacts(Facts):
    tenant: str
    owner: str
    agent: str
    until: str


class CircuitBody(TypedDict, total=False):
    """A trip has `tripped_by`, the id of the denied run. A reset has the rest."""

    tripped_by: str
    by: Json
    reason: str
    second_person: Literal["proven", "asserted"]


EXCEPTION = EntryKind[ExceptionFacts, ExceptionBody]("exception")
EXCEPTION_DECISION = EntryKind[ExceptionDecisionFacts, ExceptionDecisionBody]("exception-decision")
EXCEPTION_USE = EntryKind[IdFacts, Empty]("exception-use")
CIRCUIT = EntryKind[CircuitFacts, CircuitBody]("circuit")


def exception_key(name: str, *part: str) -> str:
    """Without a part, it also names the counter of the exception's uses."""
    return ":".join(("exception", name, *part))


def circuit_key(owner: str, agent: str, *number: int) -> str:
    """Without a number, it names the counter of the circuit's entries."""
    return ":".join(("circuit", owner, agent, *map(str, number)))


# Reports


class TallyFacts(Facts):
    tallies: list[Json]
    answer: NotRequired[str]


TALLY = EntryKind[TallyFacts, Empty]("tally")
REFUSALS = EntryKind[TallyFacts, Empty]("refusals")


# Webhooks


class PushBody(TypedDict):
    sealed: str


class NoticeFacts(IdFacts):
    event: str
    delivered: bool


PUSH = EntryKind[Facts, PushBody]("push")
REVIEW_NOTICE = EntryKind[NoticeFacts, Empty]("review-notice")


# Workflows. Money is decimal text, and `None` where it is unknown.


class StepKey(str, Generic[V]):
    """The key of a value in a workflow's journal, with the type `V` of that value."""

    __slots__ = ()


class StepBody(TypedDict):
    key: str
    value: Json


class Begin(TypedDict):
    digest: str
    """Of the workflow's definition."""


class Halt(TypedDict):
    step: str
    """The required step that ended without an answer. No call begins after it."""


class Survey(TypedDict):
    """What was known of a member before a call."""

    ready: bool
    idempotent: bool
    acts: bool
    risk: float
    most: str | None
    """The most that the call can cost."""


class Seen(TypedDict):
    standings: NotRequired[dict[str, Sequence[float]]]
    members: dict[str, Survey]
    committed: str
    retries: int
    halted: bool


class Plan(TypedDict):
    seen: Seen
    chosen: str | None
    reserved: str
    retry: bool


class StepReply(TypedDict):
    """It names the agent's run or, where there is none, holds what stands for an envelope."""

    schema_class: str | None
    cost: str | None
    tokens: int | None
    latency_ms: int
    invocation_id: NotRequired[str]
    envelope: NotRequired[Json]
    model: NotRequired[str | None]
    spans: NotRequired[list[Json]]
    unmetered: NotRequired[list[str]]


class PaidReply(StepReply):
    paid: str


class Shares(TypedDict):
    shares: dict[str, float]


class Findings(TypedDict):
    findings: list[str]


class PullFacts(Facts):
    pool: str


class PullBody(TypedDict):
    pull: Json
    workflow: str
    step: str
    runs: list[str]


STEP = EntryKind[Facts, StepBody]("step")
PULL = EntryKind[PullFacts, PullBody]("pull")

BEGIN = StepKey[Begin]("begin")
HALT = StepKey[Halt]("halt")


def plan_key(call: str) -> StepKey[Plan]:
    return StepKey(f"{call}/plan")


def sent_key(call: str) -> StepKey[Empty]:
    return StepKey(f"{call}/sent")


def answer_key(call: str) -> StepKey[PaidReply]:
    return StepKey(f"{call}/answer")


def receipt_key(call: str) -> StepKey[Json]:
    return StepKey(f"{call}/receipt")


def route_key(step: str) -> StepKey[Shares]:
    return StepKey(f"{step}/route")


def pull_key(name: str) -> str:
    return f"pull:{name}"


# The events of a project, which has a chain of its own


class EventFacts(TypedDict):
    format: int
    blobs: list[str]


class EventBody(TypedDict):
    by: Json


class CreatedBody(EventBody):
    title: str
    tenant: str
    owner: list[str]


class DescribedBody(EventBody):
    fields: dict[str, list[str]]


class InventoryTotals(TypedDict):
    files: int
    bytes: int
    tables: int
    unread: int
    unhashed: int
    media_types: dict[str, int]
    first_tables: list[Json]
    first_unread: list[Json]


class InventoryBody(EventBody, InventoryTotals):
    name: str
    origin: str
    replace: bool
    parts: list[str]


class Repository(TypedDict):
    re3data: str
    name: str
    snapshot_ref: str
    content_hash: str


class RepositoryBody(EventBody, Repository):
    requirements: str
    requirements_sha256: str
    sets: dict[str, str]


PROJECT_CREATED = EntryKind[EventFacts, CreatedBody]("created")
PROJECT_DESCRIBED = EntryKind[EventFacts, DescribedBody]("described")
INVENTORY_ADDED = EntryKind[EventFacts, InventoryBody]("inventory-added")
REPOSITORY_CHOSEN = EntryKind[EventFacts, RepositoryBody]("repository-chosen")

Event = Entry[EventFacts, EventBody]
