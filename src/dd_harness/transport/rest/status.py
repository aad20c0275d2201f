"""The routes about the server itself: health, metrics, public keys, problem pages and sign-in."""

import hmac
from typing import Literal

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from dd_harness.base.errors import Refused
from dd_harness.base.problems import PROBLEMS
from dd_harness.domain.principal import Principal
from dd_harness.ledger.view import OVERSEERS, tenant_of
from dd_harness.transport import http
from dd_harness.transport.metrics import Metrics, Traffic
from dd_harness.transport.rest.operations import Operations
from dd_sdk.contract import ActingFor
from dd_sdk.documents import Json


class Healthy(BaseModel):
    status: Literal["ok"] = "ok"


class KeySet(BaseModel):
    keys: list[Json] = Field(description="JSON Web Keys.")


class ProblemPage(BaseModel):
    type: str
    title: str
    retryable: bool
    task_state: str | None = Field(None, description="Where it ends a run: the task's state.")
    status: int | None = Field(None, description="Where it refuses a request: the HTTP status.")
    code: int | None = Field(None, description="Where it refuses a request: the JSON-RPC code.")


def public_routes(site: http.Site) -> list[BaseRoute]:
    api, harness = Operations(site), site.harness

    @api.route("GET", "/healthz", "Ask whether the server is alive", who="public", reply=Healthy)
    async def get_health() -> Healthy:
        return Healthy()

    @api.route(
        "GET",
        "/readyz",
        "Ask whether the server takes new runs",
        who="public",
        reply=Healthy,
        refuses=["overloaded", "ledger-unavailable", "release-unavailable"],
    )
    async def get_readiness() -> Healthy:
        """Not while it shuts down, nor while the ledger cannot be written."""
        if harness.lifetime.closing:
            raise Refused("overloaded", "the harness is shutting down")
        if not await harness.store.writable():
            raise Refused("ledger-unavailable", "the ledger cannot be written; see the log")
        await harness.snapshots.catch_up()
        return Healthy()

    @api.route("GET", "/.well-known/jwks.json", "Get the public keys", who="public", reply=KeySet)
    async def get_public_keys() -> Json:
        """Every key that has ever signed for this ledger."""
        return {"keys": await harness.store.public_keys()}

    @api.route("GET", "/problems/{slug}", "Look up a problem type", who="public", reply=ProblemPage)
    async def get_problem(slug: str) -> Json:
        if slug not in PROBLEMS:
            raise Refused("not-found", "there is no such problem type")
        kind = PROBLEMS[slug]
        said = {"task_state": kind.state} if kind.state else {"status": kind.http, "code": kind.rpc}
        return {
            "type": f"/problems/{slug}",
            "title": kind.title,
            "retryable": kind.retryable,
        } | said

    return api.routes


class Whoami(BaseModel):
    acting_for: ActingFor = Field(description="As an envelope would name the caller.")
    tenant: str = Field(description="Empty where the server has no tenants.")
    roles: list[str] = Field(description="From the token and the profile together.")
    scopes: list[str]
    of_release_tenant: bool = Field(description="Roles reach the profile and releases only then.")


class SignIn(BaseModel):
    issuer: str | None = Field(description="Null where nobody signs in.")
    client_id: str | None = Field(description="ID tokens of this client are accepted.")
    audience: str | None = Field(description="Access tokens for this audience are accepted.")


def whoami_routes(site: http.Site) -> list[BaseRoute]:
    api, settings = Operations(site), site.settings

    @api.route("GET", "/whoami", "Name the caller", who="principal", reply=Whoami)
    async def whoami(caller: Principal) -> Json:
        sets = {"roles": sorted(caller.roles), "scopes": sorted(caller.scopes)}
        own = {
            "tenant": caller.tenant,
            "of_release_tenant": caller.tenant == settings.release_tenant,
        }
        return {"acting_for": caller.acting_for(), **own, **sets}

    @api.route("GET", "/sign-in", "Say where to sign in", who="public", reply=SignIn)
    async def get_sign_in() -> SignIn:
        return SignIn(
            issuer=settings.oidc_issuer,
            client_id=settings.oidc_client_id,
            audience=settings.oidc_audience,
        )

    return api.routes


_SCRAPER = Principal("urn:dd-harness:scraper", "Scraper", roles=frozenset({"auditor"}))


class _ScrapedSite(http.Site):
    """Only this module's route is declared on it, so the scrape token opens no other."""

    async def caller(self, request: Request) -> Principal:
        token, given = self.settings.metrics_token, http.bearer(request)
        expected = token.get_secret_value().strip().encode() if token else b""
        if given and hmac.compare_digest(given.encode("latin-1"), expected):
            return _SCRAPER
        return await super().caller(request)


def metrics_routes(site: http.Site, traffic: Traffic) -> list[BaseRoute]:
    api, metrics = Operations(_ScrapedSite(**vars(site))), Metrics(site.harness, traffic)
    site.harness.lifetime.attach(hear=metrics.hear)

    @api.route("GET", "/metrics", "Read the metrics", who=OVERSEERS, reply="text/plain")
    async def get_metrics(caller: Principal) -> Response:
        """For Prometheus: the caller's tenant's figures or, with the scrape token, everyone's."""
        sees_all = caller is _SCRAPER or site.settings.oidc_tenant_claim is None
        tenant = None if sees_all else tenant_of(site.harness.store.keys, caller)
        return Response(await metrics.exposition(tenant), media_type="text/plain; version=0.0.4")

    return api.routes
