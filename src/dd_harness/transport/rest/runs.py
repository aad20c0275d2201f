"""The routes that read runs, their crates, conversations and figures, and `/openapi.json`."""

from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from dd_harness.audit import conversations, report, report_page
from dd_harness.audit.figures import Figures, figures
from dd_harness.base.errors import Refused
from dd_harness.base.room import aside
from dd_harness.domain.principal import Principal
from dd_harness.ledger import crates, listing
from dd_harness.transport import http
from dd_harness.transport.rest import operations
from dd_harness.transport.rest.operations import Given, Operations
from dd_sdk.documents import Json


class Withheld(BaseModel):
    """What the agent said and the caller did not get. None of it has passed a check."""

    reply: dict[str, Any] | None = Field(description="The agent's task; null if it was released.")
    findings: list[dict[str, Any]] = Field([], description="The findings, with ids and values.")
    sources: list[dict[str, Any]] = Field([], description="The source checks, with ids.")
    claims: list[dict[str, Any]] = Field([], description="Its sentences, with their verdicts.")
    found: dict[str, Any] | None = Field(None, description="The particulars of a failure.")
    late: list[dict[str, Any]] = Field(description="Answers that came after the run had ended.")


class ReportAsked(report.Period):
    format: Literal["json", "csv", "html"] = Field("json", description="The last two are files.")


def routes(site: http.Site) -> list[BaseRoute]:
    api, store = Operations(site), site.harness.store

    @api.route("GET", "/runs", "List runs", who="principal", reply=listing.Page)
    async def list_runs(caller: Principal, query: listing.Search) -> Json:
        """Newest first: the caller's own or, for an auditor or a steward, their tenant's."""
        return await listing.page(store, caller, query)

    @api.route("GET", "/runs/{id}", "Read a run", who="principal", reply=listing.Detail)
    async def get_run(caller: Principal, id: str) -> Json:
        seen = await listing.find(store, caller, id)
        return await aside(seen.weight(), listing.detail, seen)

    @api.route("GET", "/runs/{id}/crate", "Get a crate", who="principal", reply="application/zip")
    async def get_crate(caller: Principal, id: str) -> Response:
        """The run's Process Run Crate. A run that is under way or erased has none."""
        seen = await listing.find(store, caller, id)
        headers = {"Content-Disposition": f'attachment; filename="{seen.id}.crate.zip"'}
        zipped = await aside(seen.weight(), crates.zipped, seen)
        return Response(zipped, 200, headers, "application/zip")

    @api.route(
        "GET",
        "/runs/{id}/withheld",
        "Read what was withheld",
        who="principal",
        reply=Withheld,
        refuses=["forbidden"],
    )
    async def get_withheld(caller: Principal, id: str) -> Json:
        """For an auditor or a steward of the run's tenant. The run's own caller gets 403."""
        withheld = (await listing.find(store, caller, id)).withheld
        if withheld is None:
            raise Refused("forbidden", "this needs the role auditor or steward")
        return withheld

    @api.route("GET", "/report", "Report on a period", who="principal", reply=report.Report)
    async def get_report(caller: Principal, query: ReportAsked) -> Json | Response:
        """Of the caller's own runs or, for an auditor or a steward, their tenant's."""
        await site.harness.refusals.write()
        period = report.Period(since=query.since, until=query.until)
        made = await report.report(store, caller, period)
        if query.format == "json":
            return made
        write = report_page.as_csv if query.format == "csv" else report_page.as_html
        headers = {"Content-Disposition": f'attachment; filename="report.{query.format}"'}
        return Response(write(made), 200, headers, f"text/{query.format}")

    @api.route(
        "GET",
        "/conversations",
        "List conversations",
        who="principal",
        reply=conversations.Conversations,
    )
    async def list_conversations(caller: Principal, query: conversations.Whose) -> Json:
        """The one with the newest run first."""
        return await conversations.page(store, caller, query)

    @api.route(
        "GET",
        "/conversations/{id:path}",
        "List a conversation's runs",
        who="principal",
        reply=listing.Page,
    )
    async def get_conversation(caller: Principal, id: str, query: conversations.Whose) -> Json:
        """Oldest first. The id is an A2A `contextId`."""
        return await conversations.runs(store, caller, id, query)

    @cache
    def description(app: Starlette) -> Json:
        signs_in = bool(site.identity.security_schemes())
        return operations.describe(app.routes, site.url, signs_in=signs_in)

    @api.route(
        "GET", "/openapi.json", "Describe the routes", who="public", reply="application/json"
    )
    async def get_openapi(request: Request) -> Json:
        return description(request.app)

    return api.routes


class Period(Given):
    period: Literal["day", "week", "month"] = "day"


class Overview(Figures):
    ledger_id: str
    ledger_writable: bool


def overview_routes(site: http.Site) -> list[BaseRoute]:
    api, store = Operations(site), site.harness.store

    @api.route("GET", "/overview", "Get figures about runs", who="principal", reply=Overview)
    async def get_overview(caller: Principal, query: Period) -> Overview:
        """Of the caller's own runs or, for an auditor or a steward, their tenant's."""
        found = await figures(store, caller, query.period)
        writable = await store.writable()
        return Overview(**vars(found), ledger_id=store.ledger_id, ledger_writable=writable)

    return api.routes
