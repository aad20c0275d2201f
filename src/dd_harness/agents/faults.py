"""What can go wrong in one request to an agent, and what follows from it.

A `detail` is for the caller and quotes nothing. What the agent said goes in `found`, for stewards.
"""

from dataclasses import replace
from typing import Self

import httpx

from dd_harness import outbound
from dd_harness.agents.events import AgentFailed
from dd_harness.protocol.dialects import ErrorReply
from dd_harness.protocol.shapes import Malformed
from dd_harness.retry import LOST, REFUSED, retry_after
from dd_sdk.documents import DocumentError, Json

_NONSENSE = (DocumentError, Malformed, outbound.TooLarge, httpx.DecodingError)
ERRORS = (ErrorReply, outbound.NoCredentials, *_NONSENSE, *outbound.NETWORK_ERRORS)

_REFUSALS = frozenset({-32700, -32600, -32601, -32602, -32001, -32004, -32005, -32008, -32009})
"""The errors with which an agent turns a request away before it does anything."""


class Fault(AgentFailed):
    def __init__(
        self,
        slug: str,
        detail: str,
        found: Json,
        *,
        acted: bool,
        healthy: bool | None,
        wait_s: float | None = None,
    ) -> None:
        super().__init__(slug, detail, acted=acted, found=found)
        self.healthy = healthy
        """What it tells the breaker."""
        self.reached = True
        """The request got to the agent, so the caller's input may be the cause."""
        self.wait_s = wait_s
        """The least wait before trying again, or `None` where that would not help."""
        self.gone = False
        """The connection failed, as when an agent restarts."""

    def after_acting(self) -> Self:
        """The same fault, where an earlier request of the call may have had its effect."""
        self.failure = replace(self.failure, acted=True)
        return self


def of_error(error: Exception) -> Fault:
    """For one of `ERRORS`."""
    if isinstance(error, ErrorReply):
        found = {"code": error.code, "message": error.message[:2000]}
        detail, acted = f"the agent answered with error {error.code}", error.code not in _REFUSALS
        return Fault("agent-error", detail, found, acted=acted, healthy=True)
    if isinstance(error, _NONSENSE):
        cause = error.cause if isinstance(error, DocumentError) else error
        detail = f"the agent's reply is unusable: {cause}"
        if isinstance(error, outbound.TooLarge):
            detail += " (max_reply_bytes)"
        return Fault("agent-error", detail, {"error": str(error)}, acted=True, healthy=None)
    if isinstance(error, outbound.NoCredentials):
        detail = "the harness cannot get a token for the agent"
        acted, said, wait_s = False, str(error), error.wait_s
    else:
        acted, said, wait_s = not outbound.never_sent(error), outbound.describe(error), 0
        detail = "the connection to the agent broke" if acted else "the agent cannot be reached"
    found = {"error": said}
    fault = Fault("agent-unavailable", detail, found, acted=acted, healthy=False, wait_s=wait_s)
    fault.gone = not isinstance(error, outbound.NoCredentials)
    fault.reached = acted
    return fault


def of_status(reply: outbound.Response, found: Json) -> Fault:
    """For an HTTP error that holds no A2A error."""
    status = reply.status_code
    detail, healthy = f"the agent answered HTTP {status}", False if status >= 500 else None
    if status in REFUSED | LOST:
        wait_s, acted = retry_after(reply.headers) or 0, status in LOST
        return Fault(
            "agent-unavailable", detail, found, acted=acted, healthy=healthy, wait_s=wait_s
        )
    if 300 <= status < 400:
        detail += ", and redirects are not followed"
    elif status == 401:
        detail += ": it does not accept the harness's credentials"
    # 303 is how a server points to the result of what it has done.
    return Fault(
        "agent-error", detail, found, acted=status >= 500 or status == 303, healthy=healthy
    )
