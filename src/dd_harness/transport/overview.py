"""The route of figures about runs."""

from typing import Literal

from starlette.routing import BaseRoute

from dd_harness.identity.principal import Principal
from dd_harness.runs.figures import Figures, figures
from dd_harness.transport import http
from dd_harness.transport.operations import Given, Operations


class Period(Given):
    period: Literal["day", "week", "month"] = "day"


class Overview(Figures):
    ledger_id: str
    ledger_writable: bool


def routes(site: http.Site) -> list[BaseRoute]:
    api, store = Operations(site), site.conductor.store

    @api.route("GET", "/overview", "Get figures about runs", who="principal", reply=Overview)
    async def get_overview(caller: Principal, query: Period) -> Overview:
        """Of the caller's own runs or, for an auditor or a steward, their tenant's."""
        found = await figures(store, caller, query.period)
        writable = await store.writable()
        return Overview(**vars(found), ledger_id=store.ledger_id, ledger_writable=writable)

    return api.routes
