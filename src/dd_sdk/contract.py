"""The documents that callers, the harness and contract agents exchange."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

AGENT_SPEC = "urn:dd-harness:agent-spec:1"
RESULT_ARTIFACT = "agent-result"
ENVELOPE_ARTIFACT = "envelope"
FROM_RECORD = "x-from-record"

GroundingMode = Literal["retrieval", "input_only", "none", "delegation"]
Status = Literal["succeeded", "abstained", "referred", "suspended", "failed"]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Reference(BaseModel):
    """A citation: which record, in exactly which form."""

    source_id: str = Field(min_length=1)
    content_hash: Sha256
    snapshot_ref: str | None = Field(None, exclude_if=lambda value: value is None)
    quote: str | None = Field(None, exclude_if=lambda value: value is None)


class Grounded(BaseModel):
    """A payload, or a part of one, that says what it rests on."""

    grounded_on: list[Reference]


def from_record(field: str, **options: Any) -> Any:
    """Declare that a payload's field is a copy of this field of a record that it cites.

    `field` is a key, or a JSON Pointer. `options` are those of pydantic's `Field`.
    """
    pointer = field if field.startswith("/") else "/" + field.replace("~", "~0").replace("/", "~1")
    extra = {**options.pop("json_schema_extra", {}), FROM_RECORD: pointer}
    return Field(json_schema_extra=extra, **options)


class Evidence(BaseModel):
    """A cited record."""

    source_id: str = Field(min_length=1)
    content_hash: Sha256
    snapshot_ref: str | None = None
    content: Any = None


def _empty(kind: type) -> Any:
    """A default of `[]` or `{}`. Written as such, pydantic deep-copies it for each document."""
    return Field(default_factory=kind, json_schema_extra={"default": kind()})


class _Open(BaseModel):
    """Keeps fields that a later harness adds."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class Outcome(_Open):
    status: Status
    final: bool = True
    statement: str | None = None
    degraded: bool = False


class Problem(_Open):
    """Why a run failed (RFC 9457)."""

    type: str
    title: str
    detail: str
    retryable: bool
    effect: Literal["unknown"] | None = None
    instead: str | None = None
    terminal_basis: str | None = None

    @property
    def slug(self) -> str:
        return self.type.rpartition("/")[2]


class Finding(_Open):
    """A rule that did not hold: where, why, and what to do."""

    rule: str
    place: str
    cause: str
    remedy: str
    severity: Literal["error", "warning"] = "error"


class SourceCheck(_Open):
    """One cited record against its pinned copy. A withheld result has places and no ids."""

    status: Literal["verified", "missing", "mismatch", "unresolved"]
    retrieval: Literal["witnessed", "claimed"] | None = None
    source_id: str | None = None
    snapshot_ref: str | None = None
    place: str | None = None


class Judgement(_Open):
    """A guard's opinion. The harness has not verified it."""

    kind: Literal["judgement"]
    guard: str
    stage: Literal["input", "output"]
    mode: Literal["enforce", "observe"]
    status: Literal["passed", "objected", "unavailable"]


class Claim(_Open):
    """One sentence, at `start:end` of the string at `place`, beside the passage that it met."""

    text: str
    place: str
    start: int
    end: int
    verdict: Literal["supported", "unsupported", "unclear", "unchecked"]
    by: Literal["exact", "model"]
    """A model's verdict is a judgement. The harness has not verified it."""
    source_id: str | None = None
    passage: str | None = None
    cause: str | None = None
    retrieval: str | None = None
    """How the harness knows the passage: `witnessed`, `claimed` or `named`."""
    score: float | None = None


class Checks(_Open):
    grounding: list[Finding]
    sources: list[SourceCheck]
    guards: list[Judgement] = _empty(list)
    rules: list[dict[str, Any]] = _empty(list)
    claims: list[Claim] = _empty(list)
    claims_check: dict[str, Any] | None = None
    """`mode`, `status`, `counts` and `model`. `None` where no sentence was looked at."""


class ActingFor(_Open):
    principal_id: str
    name: str
    principal_kind: Literal["person", "accountable_role", "service"]
    assurance: Literal["asserted", "authenticated"]
    via: "ActingFor | None" = None
    """The app that named this principal."""


class Telemetry(_Open):
    trace_id: str


class Envelope(_Open):
    """How a run ended, and on what grounds."""

    invocation_id: str
    agent_id: str
    agent_version: str | None = None
    grounding_mode: GroundingMode | None = None
    outcome: Outcome
    payload: dict[str, Any] | None = None
    evidence: list[Evidence] = _empty(list)
    problem: Problem | None = None
    checks: Checks
    acting_for: ActingFor
    policy_bundle_ref: str
    policy_digest: str
    release: str | None = None
    telemetry: Telemetry
    usage: dict[str, Any] | None = None
    """Tokens and cost of the model calls that went through the grant."""
    parent_invocation_id: str | None = None
    children: list[str] = _empty(list)
    reviews: list[dict[str, Any]] = _empty(list)
    redactions: dict[str, dict[str, int]] = _empty(dict)
    workflow: dict[str, Any] | None = None
    """A workflow's steps, each with the receipts of its calls."""
    awaits: list[str] = _empty(list)
    """The reviews that a workflow waits for."""
