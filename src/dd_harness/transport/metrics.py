"""`/metrics`, for an overseer of one tenant or for the holder of the scrape token."""

import hmac

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from dd_harness.identity.principal import Principal
from dd_harness.runs.view import OVERSEERS, tenant_of
from dd_harness.telemetry.metrics import Metrics, Traffic
from dd_harness.transport import http
from dd_harness.transport.operations import Operations

_SCRAPER = Principal("urn:dd-harness:scraper", "Scraper", roles=frozenset({"auditor"}))


class _ScrapedSite(http.Site):
    """Only this module's route is declared on it, so the scrape token opens no other."""

    async def caller(self, request: Request) -> Principal:
        token, given = self.settings.metrics_token, http.bearer(request)
        expected = token.get_secret_value().strip().encode() if token else b""
        if given and hmac.compare_digest(given.encode("latin-1"), expected):
            return _SCRAPER
        return await super().caller(request)


def routes(site: http.Site, traffic: Traffic) -> list[BaseRoute]:
    api, metrics = Operations(_ScrapedSite(**vars(site))), Metrics(site.conductor, traffic)
    site.conductor.live.listeners.append(metrics.hear)

    @api.route("GET", "/metrics", "Read the metrics", who=OVERSEERS, reply="text/plain")
    async def get_metrics(caller: Principal) -> Response:
        """For Prometheus: the caller's tenant's figures or, with the scrape token, everyone's."""
        sees_all = caller is _SCRAPER or site.settings.oidc_tenant_claim is None
        tenant = None if sees_all else tenant_of(site.conductor.store.keys, caller)
        return Response(await metrics.exposition(tenant), media_type="text/plain; version=0.0.4")

    return api.routes
