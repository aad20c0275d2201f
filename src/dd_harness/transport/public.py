"""Routes that need no token, other than cards: health, public keys and problem pages."""

from typing import Literal

from pydantic import BaseModel, Field
from starlette.routing import BaseRoute

from dd_harness.errors import Refused
from dd_harness.problems import PROBLEMS
from dd_harness.transport import http
from dd_harness.transport.operations import Operations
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


def routes(site: http.Site) -> list[BaseRoute]:
    api, conductor = Operations(site), site.conductor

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
        if conductor.closing:
            raise Refused("overloaded", "the harness is shutting down")
        if not await conductor.store.writable():
            raise Refused("ledger-unavailable", "the ledger cannot be written; see the log")
        await conductor.follower.catch_up()
        return Healthy()

    @api.route("GET", "/.well-known/jwks.json", "Get the public keys", who="public", reply=KeySet)
    async def get_public_keys() -> Json:
        """Every key that has ever signed for this ledger."""
        return {"keys": await conductor.store.public_keys()}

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
