"""Every problem that the harness names, with how each protocol says it."""

from dataclasses import dataclass

from dd_sdk.documents import Json


@dataclass(frozen=True)
class ProblemType:
    title: str
    state: str | None = None
    """The state in which it leaves a task; `None` where it refuses a request and makes no run."""
    retryable: bool = False
    http: int = 400
    rpc: int = -32602
    terminal_basis: str | None = None
    """Why nothing follows, for a run that the harness stopped and that names no way forward."""


_NO_WAY = "no_safe_continuation"

PROBLEMS: dict[str, ProblemType] = {
    "agent-not-permitted": ProblemType(
        "The profile does not permit this agent", "rejected", terminal_basis=_NO_WAY
    ),
    "action-class-mismatch": ProblemType(
        "The agent declares another action class", "rejected", terminal_basis=_NO_WAY
    ),
    "policy-denied": ProblemType(
        "The profile denies this call", "rejected", terminal_basis=_NO_WAY
    ),
    "review-expired": ProblemType(
        "No steward decided in time", "rejected", terminal_basis="review_expired"
    ),
    "input-not-accepted": ProblemType("The agent does not accept this input", "rejected"),
    "agent-unavailable": ProblemType("The agent is unavailable", "failed", retryable=True),
    "agent-timeout": ProblemType(
        "The agent did not answer in time", "failed", retryable=True, terminal_basis="deadline"
    ),
    "agent-error": ProblemType("The agent failed, or its reply cannot be used", "failed"),
    "grounding-violation": ProblemType("The answer does not rest on what it cites", "failed"),
    "run-interrupted": ProblemType(
        "The harness stopped during the call",
        "failed",
        retryable=True,
        terminal_basis="interrupted",
    ),
    "run-cancelled": ProblemType("The run was cancelled", "canceled", terminal_basis="cancelled"),
    "not-json": ProblemType("The body is not JSON", rpc=-32700),
    "invalid-request": ProblemType("The request is malformed", rpc=-32600),
    "invalid-params": ProblemType("A parameter is wrong"),
    "unknown-method": ProblemType("There is no such method", http=404, rpc=-32601),
    "unknown-agent": ProblemType("There is no such agent", http=404),
    "idempotency-conflict": ProblemType("The key was used for another request", http=409),
    "task-not-found": ProblemType("There is no such task", http=404, rpc=-32001),
    "task-not-cancelable": ProblemType("The task has ended", http=409, rpc=-32002),
    "push-not-supported": ProblemType("Push notifications are off", rpc=-32003),
    "unsupported-operation": ProblemType("The operation is not supported", rpc=-32004),
    "content-type-not-supported": ProblemType("Wrong content type", http=415, rpc=-32005),
    "invalid-agent-response": ProblemType("The agent's response is invalid", http=502, rpc=-32006),
    "no-extended-card": ProblemType("There is no extended card", rpc=-32007),
    "extension-required": ProblemType("The agent requires an extension", rpc=-32008),
    "version-not-supported": ProblemType("This A2A version is not supported", rpc=-32009),
    "unauthenticated": ProblemType("A valid token is needed", http=401, rpc=-32600),
    "forbidden": ProblemType("The caller may not do this", http=403, rpc=-32600),
    "not-found": ProblemType("There is nothing here", http=404),
    "wrong-method": ProblemType("The route takes another method", http=405, rpc=-32600),
    "request-timeout": ProblemType("The request came too slowly", None, True, 408, -32600),
    "too-large": ProblemType("The request is too large", http=413, rpc=-32600),
    "head-too-large": ProblemType("The request's headers are too large", http=431, rpc=-32600),
    "too-many-requests": ProblemType("The caller has too many calls open", None, True, 429, -32603),
    "own-work": ProblemType("A second person must decide", http=403, rpc=-32600),
    "review-closed": ProblemType("The matter is no longer open", http=409),
    "review-claimed": ProblemType("Another steward has claimed the review", http=409),
    "review-changed": ProblemType(
        "What governs the call has changed since it was referred", http=409
    ),
    "review-rejected": ProblemType(
        "A review rejected it", "rejected", terminal_basis="review_rejected"
    ),
    "circuit-open": ProblemType(
        "The caller has been denied too often", "rejected", terminal_basis="denial_circuit"
    ),
    "not-performed": ProblemType("An evaluation does not make this call", "rejected"),
    "gate-closed": ProblemType(
        "A workflow's gate closed", "rejected", terminal_basis="gate_closed"
    ),
    "release-required": ProblemType(
        "No release is published", "failed", terminal_basis="release_withdrawn"
    ),
    "release-mismatch": ProblemType(
        "The agent is not the one that was released", "failed", terminal_basis=_NO_WAY
    ),
    "release-not-ready": ProblemType("The release cannot go live", http=409),
    "not-shown": ProblemType("The evaluation does not show the fix", http=409),
    "feedback-full": ProblemType("The run takes no more feedback", http=409),
    "grant-spent": ProblemType("The grant has reached a limit", http=429, rpc=-32600),
    "privacy-refused": ProblemType(
        "Personal data or a secret may not go there", "rejected", http=403, terminal_basis=_NO_WAY
    ),
    "budget-exceeded": ProblemType(
        "A budget is spent", "rejected", http=403, terminal_basis="budget_spent"
    ),
    "model-unavailable": ProblemType("The model cannot be reached", None, True, 503, -32603),
    "model-timeout": ProblemType("The model did not answer in time", None, True, 504, -32603),
    "model-error": ProblemType(
        "The model's server failed or answered nonsense", http=502, rpc=-32603
    ),
    "internal-error": ProblemType("The harness failed", http=500, rpc=-32603),
    "overloaded": ProblemType("The harness is busy", None, True, 503, -32603),
    "release-unavailable": ProblemType("The release cannot be loaded", None, True, 503, -32603),
    "ledger-unavailable": ProblemType("The ledger cannot be written", None, True, 503, -32603),
    "issuer-unavailable": ProblemType("The issuer cannot be reached", None, True, 503, -32603),
    "card-unavailable": ProblemType("The agent's card cannot be read", None, True, 503, -32603),
}


def problem(slug: str, detail: str, *, acted: bool = False, idempotent: bool = False) -> Json:
    """An RFC 9457 problem, without `status`.

    `acted` says that the agent may have acted. Only an idempotent one may then be asked again.
    """
    kind = PROBLEMS[slug]
    retryable = kind.retryable and (idempotent or not acted)
    described = {"type": f"/problems/{slug}", "title": kind.title, "detail": detail}
    return {**described, "retryable": retryable, **({"effect": "unknown"} if acted else {})}
