"""The routes that say where to sign in, and who is signed in."""

from pydantic import BaseModel, Field
from starlette.routing import BaseRoute

from dd_harness.identity.principal import Principal
from dd_harness.transport import http
from dd_harness.transport.operations import Operations
from dd_sdk.contract import ActingFor
from dd_sdk.documents import Json


class Whoami(BaseModel):
    acting_for: ActingFor = Field(description="As an envelope would name the caller.")
    tenant: str = Field(description="Empty where the server has no tenants.")
    roles: list[str] = Field(description="From the token and the profile together.")
    scopes: list[str]


class SignIn(BaseModel):
    issuer: str | None = Field(description="Null where nobody signs in.")
    client_id: str | None = Field(description="ID tokens of this client are accepted.")
    audience: str | None = Field(description="Access tokens for this audience are accepted.")


def routes(site: http.Site) -> list[BaseRoute]:
    api, settings = Operations(site), site.settings

    @api.route("GET", "/whoami", "Name the caller", who="principal", reply=Whoami)
    async def whoami(caller: Principal) -> Json:
        sets = {"roles": sorted(caller.roles), "scopes": sorted(caller.scopes)}
        return {"acting_for": caller.acting_for(), "tenant": caller.tenant, **sets}

    @api.route("GET", "/sign-in", "Say where to sign in", who="public", reply=SignIn)
    async def get_sign_in() -> SignIn:
        return SignIn(
            issuer=settings.oidc_issuer,
            client_id=settings.oidc_client_id,
            audience=settings.oidc_audience,
        )

    return api.routes
