"""The routes for ratings and corrections."""

from typing import Literal

from starlette.responses import Response
from starlette.routing import BaseRoute

from dd_harness.audit.export import MEDIA_TYPES
from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_harness.ledger.erasure import Reason
from dd_harness.ledger.listing import Name
from dd_harness.ledger.view import OVERSEERS
from dd_harness.releases import feedback
from dd_harness.releases.feedback import Feedback, FeedbackPage, FeedbackSearch, Remark
from dd_harness.releases.history import check_fix
from dd_harness.transport import http
from dd_harness.transport.rest.admin import WRITES
from dd_harness.transport.rest.operations import Given, Operations
from dd_harness.transport.rest.releases import STEWARD

_STORING = (*WRITES, "privacy-refused")


class FeedbackDecision(Given):
    decision: Literal["verify", "reject", "retire"]
    reason: Reason


class Fix(Given):
    release: Name
    evaluation: Name


class CaseExport(Given):
    agent: Name | None = None


def routes(site: http.Site) -> list[BaseRoute]:
    api, harness, store = Operations(site), site.harness, site.harness.store
    one = "/feedback/{id}"

    async def annotate(caller: Principal, *items: Feedback) -> None:
        releasing = caller.tenant == site.settings.release_tenant
        await feedback.annotate(store, harness.snapshot.profile, caller, releasing, list(items))

    @api.route(
        "POST",
        "/runs/{id}/feedback",
        "Rate or correct a run",
        who="principal",
        reply=Feedback,
        refuses=(*_STORING, "feedback-full"),
    )
    async def give_feedback(caller: Principal, id: str, body: Remark) -> Feedback:
        """On an ended run that the caller may read. A rating replaces the caller's last."""
        return await feedback.attach(store, harness.snapshot.profile, caller, id, body)

    @api.route("GET", "/feedback", "List feedback", who="principal", reply=FeedbackPage)
    async def list_feedback(caller: Principal, query: FeedbackSearch) -> FeedbackPage:
        """The caller's own or, for an auditor or a steward, their tenant's. Oldest first."""
        page = await feedback.page(store, caller, query)
        await annotate(caller, *page.items)
        return page

    @api.route(
        "POST",
        "/feedback/export",
        "Export verified cases",
        who=OVERSEERS,
        reply=MEDIA_TYPES["jsonl"],
        refuses=WRITES,
    )
    async def export_cases(caller: Principal, body: CaseExport) -> Response:
        """It is recorded. The header DD-Held-Back counts the cases that the privacy gate kept."""
        lines, held = await feedback.export(store, harness.snapshot.profile, caller, body.agent)
        headers = {"Content-Disposition": 'attachment; filename="corrections.jsonl"'}
        return Response(lines, 200, headers | {feedback.HELD_BACK: str(held)}, MEDIA_TYPES["jsonl"])

    @api.route("GET", one, "Read feedback", who="principal", reply=Feedback)
    async def get_feedback(caller: Principal, id: str) -> Feedback:
        found = await feedback.describe(store, await feedback.find(store, caller, id))
        await annotate(caller, found)
        return found

    @api.route(
        "POST",
        one,
        "Decide a correction",
        who=STEWARD,
        reply=Feedback,
        refuses=(*_STORING, "own-work", "review-closed"),
    )
    async def decide_feedback(caller: Principal, id: str, body: FeedbackDecision) -> Feedback:
        """Once verified it is a case, until it is retired. Its reporter cannot decide."""
        profile = harness.snapshot.profile
        decided = await feedback.decide(store, profile, caller, id, body.decision, body.reason)
        await annotate(caller, decided)
        return decided

    @api.route(
        "POST",
        f"{one}/resolve",
        "Name the fix",
        who=STEWARD,
        reply=Feedback,
        refuses=(*WRITES, "review-closed", "not-shown"),
    )
    async def resolve_feedback(caller: Principal, id: str, body: Fix) -> Feedback:
        """The release must have been published, and the evaluation must show it pass this case."""

        async def proof() -> tuple[str, str]:
            if caller.tenant != site.settings.release_tenant:
                detail = "releases are evaluated on the corrections of the release_tenant alone"
                raise Refused("not-shown", detail)
            release = await check_fix(store, caller, id, body.release, body.evaluation)
            return release, body.evaluation

        profile = harness.snapshot.profile
        return await feedback.decide(store, profile, caller, id, "resolve", None, proof)

    return api.routes
