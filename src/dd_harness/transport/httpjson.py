"""A2A over HTTP+JSON: 1.0 under a door's own path, and 0.3 under `v1/` there."""

from dataclasses import dataclass, replace

from starlette.requests import Request
from starlette.responses import Response

from dd_harness.errors import Refused
from dd_harness.problems import PROBLEMS
from dd_harness.protocol.dialects import REST
from dd_harness.protocol.operations import OPERATIONS, error_type
from dd_harness.protocol.shapes import Malformed, camel
from dd_harness.transport import http
from dd_harness.transport.service import Service
from dd_harness.transport.visit import Visitor, check_version, error_info, refusal_of
from dd_sdk.documents import Json

VERBS = ["GET", "POST", "PUT", "PATCH", "DELETE"]

_STATUS_NAMES = {
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    409: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    502: "INTERNAL",
    503: "UNAVAILABLE",
}
_PRECONDITIONS = frozenset({-32003, -32004, -32007, -32008, -32009})


@dataclass(frozen=True)
class HttpJson:
    site: http.Site
    service: Service
    visitor: Visitor

    async def answer(self, request: Request) -> Response:
        path = "/" + request.path_params["path"]
        major = "0" if path.startswith("/v1/") else "1"
        try:
            visit = replace(await self.visitor(request), dialect=("HTTP+JSON", major))
            check_version(request)
            operation, params = await self._asked(request, major, path)
            return await self.service.answer(
                operation,
                params,
                visit,
                wrap=lambda result: result,
                on_error=lambda refused: _error(refused, major),
            )
        except Exception as error:
            refused = refusal_of(error)
        if refused.status == 401:
            return http.problem_response(refused)
        return http.json_response(
            _error(refused, major), refused.status, http.refusal_headers(refused)
        )

    async def _asked(self, request: Request, major: str, path: str) -> tuple[str, Json]:
        found = REST[major].find(request.method, path)
        if found is None:
            raise Refused("unknown-method", f"A2A has no {request.method} {path[:80]!r}")
        operation, in_path = found
        said = OPERATIONS[operation]
        given = await self.site.body(request) if said.has_body else _query(request)
        if not isinstance(given, dict):
            raise Malformed("the body must be an object")
        given = {camel(name): value for name, value in given.items()}
        return operation, REST[major].translation.read(said.params, given) | in_path


def _query(request: Request) -> Json:
    given: Json = {camel(name): value for name, value in request.query_params.items() if value}
    if flag := given.get("includeArtifacts"):
        given["includeArtifacts"] = {"true": True, "false": False}.get(flag.lower(), flag)
    return given


def _error(refused: Refused, major: str) -> Json:
    kind = PROBLEMS[refused.slug]
    otherwise = "FAILED_PRECONDITION" if kind.rpc in _PRECONDITIONS else "INVALID_ARGUMENT"
    status = {"code": refused.status, "status": _STATUS_NAMES.get(refused.status, otherwise)}
    error: Json = {"error": {**status, "message": refused.detail, "details": [error_info(refused)]}}
    if major == "0":  # where the clients of 0.3 look
        error |= {"type": error_type(kind.rpc), "code": kind.rpc, "message": refused.detail}
    return error
