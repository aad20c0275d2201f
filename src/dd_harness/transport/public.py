"""Routes that need no token, other than cards: health, public keys and problem pages."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from dd_harness.errors import Refused
from dd_harness.problems import PROBLEMS
from dd_harness.transport import http


def routes(site: http.Site) -> list[BaseRoute]:
    async def health(request: Request) -> Response:
        return http.json_response({"status": "ok"})

    async def public_keys(request: Request) -> Response:
        return http.json_response({"keys": await site.conductor.store.public_keys()})

    async def problem_page(request: Request) -> Response:
        slug = request.path_params["slug"]
        if slug not in PROBLEMS:
            raise Refused("not-found", "there is no such problem type")
        kind = PROBLEMS[slug]
        said = {"task_state": kind.state} if kind.state else {"status": kind.http, "code": kind.rpc}
        page = {"type": f"/problems/{slug}", "title": kind.title, "retryable": kind.retryable}
        return http.json_response(page | said)

    return [
        Route("/healthz", health),
        Route("/.well-known/jwks.json", http.answering(public_keys)),
        Route("/problems/{slug}", http.answering(problem_page)),
    ]
