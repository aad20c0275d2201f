"""The route of the catalogue."""

from starlette.routing import BaseRoute

from dd_harness.catalogue import Catalogue, describe
from dd_harness.identity.principal import Principal
from dd_harness.transport import http
from dd_harness.transport.operations import Operations


def routes(site: http.Site) -> list[BaseRoute]:
    api = Operations(site)

    @api.route("GET", "/api/harnesses", "Read the catalogue", who="principal", reply=Catalogue)
    async def get_catalogue(caller: Principal) -> Catalogue:
        """Every permitted agent and every gate, from the configuration and cards now in force."""
        return await describe(site.conductor.snapshot, caller)

    return api.routes
