"""The routes that run evaluations and read their reports."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Literal

from pydantic import BaseModel, Field
from starlette.responses import Response
from starlette.routing import BaseRoute

from dd_harness.base.errors import Refused
from dd_harness.base.html import POLICY
from dd_harness.base.jobs import Background
from dd_harness.base.problems import problem
from dd_harness.base.room import Page
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Name
from dd_harness.ledger.listing import Paging
from dd_harness.releases import evaluations
from dd_harness.releases.report import Report
from dd_harness.releases.report_formats import junit, page
from dd_harness.releases.runner import Order, Progress, carry_out, define_job
from dd_harness.transport import http
from dd_harness.transport.rest.admin import WRITES, Nothing
from dd_harness.transport.rest.operations import Given, Operations
from dd_sdk.documents import Json

EVALUATORS = frozenset({"steward", "publisher", "admin"})
READERS = EVALUATORS | {"auditor"}
MAX_AT_ONCE = 4

_PROGRESS_EVERY_S = 0.2


class EvaluationOrder(Order):
    stream: bool = Field(False, strict=True)


class EvaluationSearch(Paging):
    configuration: Name | None = Field(None, description="The candidate's hash.")


class EvaluationPage(BaseModel):
    items: list[Report]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


class Showing(Given):
    format: Literal["json", "junit", "html"] = "json"
    beside: Name | None = Field(None, description="Another evaluation, to stand as the baseline.")


def routes(site: http.Site) -> list[BaseRoute]:
    api, store, running = Operations(site), site.harness.store, Background()
    site.harness.lifetime.attach(close=running.close)
    define_job(site.harness.jobs, site.harness.store)
    lives = site.harness.replicas.holds if site.harness.replicas else None

    def begin(caller: Principal, order: Order, progress: Progress) -> asyncio.Task[Report]:
        if len(running) >= MAX_AT_ONCE:
            raise Refused("overloaded", f"{MAX_AT_ONCE} evaluations are running already")
        return running.spawn(carry_out(site.harness, site.settings, caller, order, progress))

    async def followed(caller: Principal, order: Order) -> AsyncGenerator[Json, None]:
        counts: Json = {}
        work = begin(caller, order, lambda done, of: counts.update(done=done, of=of))
        try:
            while not (await asyncio.wait([work], timeout=_PROGRESS_EVERY_S))[0]:
                if counts:
                    yield {"progress": dict(counts)}
                    counts.clear()
            yield {"report": work.result().model_dump(mode="json")}
        finally:
            work.cancel()

    @api.route(
        "POST",
        "/evaluations",
        "Run an evaluation",
        who=EVALUATORS,
        reply=Report,
        refuses=[*WRITES, "not-found", "overloaded"],
    )
    async def run_evaluation(caller: Principal, body: EvaluationOrder) -> Report | Response:
        """Measures the deployment's files as they now are, and answers with the report.

        With `stream` the server-sent events are `progress`, then `report` or `problem`, and
        hanging up interrupts the evaluation.
        """
        if not body.stream:
            return await begin(caller, body, lambda done, of: None)
        return await http.event_stream(
            followed(caller, body), lambda why: {"problem": problem(why.slug, why.detail)}
        )

    @api.route("GET", "/evaluations", "List evaluations", who=READERS, reply=EvaluationPage)
    async def list_evaluations(caller: Principal, query: EvaluationSearch) -> EvaluationPage:
        """The tenant's, newest first, without their cases."""
        items, filling = list[Report](), Page(query.limit)
        async for report in evaluations.reports(
            store, caller, query.configuration, query.cursor, lives
        ):
            if not filling.has_room_for(report):
                return EvaluationPage(items=items, next=items[-1].id)
            items.append(report)
        return EvaluationPage(items=items, next=None)

    @api.route("GET", "/evaluations/{id}", "Read an evaluation", who=READERS, reply=Report)
    async def get_evaluation(caller: Principal, id: str, query: Showing) -> Report | Response:
        """A blind dataset's cases are left out for whoever may propose a release."""
        if query.beside:
            report = await evaluations.compare(store, caller, query.beside, id, lives)
        else:
            report = await evaluations.find(store, caller, id, lives)
        if query.format == "html":
            return Response(page(report), 200, {"Content-Security-Policy": POLICY}, "text/html")
        if query.format == "junit":
            return Response(junit(report), media_type="application/xml")
        return report

    @api.route(
        "POST",
        "/evaluations/{id}/cancel",
        "Cancel an evaluation",
        who=EVALUATORS,
        reply=Report,
        refuses=WRITES,
    )
    async def cancel_evaluation(caller: Principal, id: str, body: Nothing) -> Report:
        """Wherever it runs. Answers once it has ended or, after ten seconds, as it then stands."""
        return await evaluations.cancel(store, caller, id, lives)

    return api.routes
