"""The stewards' routes: reviews, exceptions to rules, and denial circuits."""

from typing import Literal

from pydantic import Field
from starlette.routing import BaseRoute

from dd_harness.conductor import circuits, exceptions
from dd_harness.conductor.reviews import Decision, Review, ReviewPage, ReviewSearch
from dd_harness.domain.principal import Principal
from dd_harness.ledger.erasure import Reason
from dd_harness.ledger.view import OVERSEERS
from dd_harness.transport import http
from dd_harness.transport.rest.admin import WRITES, Nothing
from dd_harness.transport.rest.operations import Given, Operations
from dd_sdk.documents import Json

STEWARD = frozenset({"steward"})

_SECOND = (*WRITES, "own-work", "review-closed")
_DECIDING = (*_SECOND, "review-claimed")
_APPROVING = (*_DECIDING, "review-changed")


class ReviewDecision(Given):
    decision: Decision
    reason: Reason = Field(description="It is recorded, and the requester is told it.")
    asked_at: str | None = Field(
        None, max_length=64, description="The review's, so as to decide no later referral."
    )
    accept: str | None = Field(
        None, max_length=64, description="The review's, so as to approve despite its `changes`."
    )


class ExceptionDecision(Given):
    decision: Literal["approve", "reject", "revoke"]
    reason: Reason


class Reset(Given):
    reason: Reason


def routes(site: http.Site) -> list[BaseRoute]:
    return [*_reviews(site), *_exceptions(site), *_circuits(site)]


def _reviews(site: http.Site) -> list[BaseRoute]:
    api, desk, one = Operations(site), site.harness.reviews, "/reviews/{id}"

    @api.route("GET", "/reviews", "List reviews", who="principal", reply=ReviewPage)
    async def list_reviews(caller: Principal, query: ReviewSearch) -> Json:
        """The caller's own or, for an auditor or a steward, their tenant's."""
        return await desk.page(caller, query)

    @api.route("GET", one, "Read a review", who="principal", reply=Review)
    async def get_review(caller: Principal, id: str) -> Json:
        """The id is the run's `invocation_id`."""
        return await desk.describe(await desk.referred(id, caller), caller)

    @api.route("POST", one, "Decide a review", who=STEWARD, reply=Review, refuses=_APPROVING)
    async def decide_review(caller: Principal, id: str, body: ReviewDecision) -> Json:
        """Answers once the decision is on disk. An approved run then goes on by itself."""
        record = await desk.decide(
            id, caller, body.decision, body.reason, body.asked_at, body.accept
        )
        return await desk.describe(record, caller)

    @api.route(
        "POST", f"{one}/claim", "Claim a review", who=STEWARD, reply=Review, refuses=_DECIDING
    )
    async def claim_review(caller: Principal, id: str, body: Nothing) -> Json:
        """Keeps other stewards off it for 30 minutes. Claiming again renews that."""
        return await desk.describe(await desk.claim(id, caller), caller)

    @api.route(
        "POST", f"{one}/release", "Give up a claim", who=STEWARD, reply=Review, refuses=_DECIDING
    )
    async def release_review(caller: Principal, id: str, body: Nothing) -> Json:
        return await desk.describe(await desk.claim(id, caller, release=True), caller)

    return api.routes


def _exceptions(site: http.Site) -> list[BaseRoute]:
    api, harness, book = Operations(site), site.harness, site.harness.exceptions
    every, one, shape = "/exceptions", "/exceptions/{id}", exceptions.RuleException

    @api.route("GET", every, "List exceptions", who=OVERSEERS, reply=exceptions.ExceptionPage)
    async def list_exceptions(caller: Principal, query: exceptions.ExceptionSearch) -> Json:
        """The tenant's, oldest first."""
        return await book.page(harness.snapshot.profile, caller, query)

    @api.route("POST", every, "Propose an exception", who=STEWARD, reply=shape, refuses=WRITES)
    async def propose_exception(caller: Principal, body: exceptions.Proposal) -> Json:
        """It has no effect until another steward approves it."""
        return await book.propose(harness.snapshot.profile, caller, body)

    @api.route(
        "GET",
        "/exception-choices",
        "List what an exception can name",
        who=STEWARD,
        reply=exceptions.Choices,
    )
    async def exception_choices(caller: Principal) -> exceptions.Choices:
        return await book.choices(harness.snapshot.profile, caller)

    @api.route("GET", one, "Read an exception", who=OVERSEERS, reply=shape)
    async def get_exception(caller: Principal, id: str) -> Json:
        return await book.describe(harness.snapshot.profile, caller, id)

    @api.route("POST", one, "Decide an exception", who=STEWARD, reply=shape, refuses=_SECOND)
    async def decide_exception(caller: Principal, id: str, body: ExceptionDecision) -> Json:
        """Any steward may revoke. Its proposer, and whom it is for, cannot approve or reject."""
        return await book.decide(harness.snapshot.profile, caller, id, body.decision, body.reason)

    return api.routes


def _circuits(site: http.Site) -> list[BaseRoute]:
    api, store = Operations(site), site.harness.store

    @api.route("GET", "/circuits", "List open circuits", who=OVERSEERS, reply=circuits.OpenCircuits)
    async def list_circuits(caller: Principal) -> Json:
        """The callers of the tenant whom the denial circuit has stopped."""
        return await circuits.open_circuits(store, caller)

    @api.route(
        "POST",
        "/circuits/{id}/reset",
        "Reset a circuit",
        who=STEWARD,
        reply=circuits.Circuit,
        refuses=_SECOND,
    )
    async def reset_circuit(caller: Principal, id: str, body: Reset) -> Json:
        """The id is that of any run of the stopped principal and that agent."""
        return await circuits.reset_circuit(store, caller, id, body.reason)

    return api.routes
