"""The grant routes that read sources. They take a grant's token, and no other."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from dd_harness.errors import Refused
from dd_harness.transport import http


def routes(site: http.Site) -> list[BaseRoute]:
    async def record(request: Request) -> Response:
        grant = site.grant(request)
        named = _given(request, "snapshot_ref"), _given(request, "source_id")
        return http.json_response(await grant.record(*named))

    async def search(request: Request) -> Response:
        grant, limit = site.grant(request), request.query_params.get("limit") or "10"
        if not limit.isdecimal() or len(limit) > 9:
            raise Refused("invalid-params", "limit must be a whole number")
        asked = _given(request, "snapshot_ref"), _given(request, "q"), int(limit)
        return http.json_response({"results": await grant.search(*asked)})

    return [
        Route(f"{http.GRANT_PATH}/record", http.answering(record)),
        Route(f"{http.GRANT_PATH}/search", http.answering(search)),
    ]


def _given(request: Request, name: str) -> str:
    if not (value := request.query_params.get(name)):
        raise Refused("invalid-params", f"the query parameter {name} is missing")
    return value
