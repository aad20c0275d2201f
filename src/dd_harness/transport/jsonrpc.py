"""A2A over JSON-RPC, 1.0 and 0.3. Data stays JSON from the socket to the ledger and back."""

from dataclasses import dataclass, replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dd_harness.errors import Refused, Unanswered
from dd_harness.problems import PROBLEMS
from dd_harness.protocol.dialects import RPC
from dd_harness.protocol.operations import OPERATIONS
from dd_harness.transport import http
from dd_harness.transport.service import Service
from dd_harness.transport.visit import Visit, Visitor, check_version, error_info, refusal_of
from dd_sdk.documents import Json

_METHODS = {
    method: (major, operation)
    for major, dialect in RPC.items()
    for operation in OPERATIONS
    if (method := dialect.method(operation))
}
_SAID_IN_HTTP = frozenset({403, 408, 413, 429, 503})


@dataclass(frozen=True)
class JsonRpc:
    site: http.Site
    service: Service
    visitor: Visitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """As an ASGI application: `answer` raises nothing, so Starlette need not wrap it."""
        response = await self.answer(http.QuickRequest(scope, receive))
        await response(scope, receive, send)

    async def answer(self, request: Request) -> Response:
        call_id = None
        try:
            visit = await self.visitor(request)
            call = await self.site.body(request)
            call_id = _id(call)
            check_version(request)
            return await self._dispatch(call_id, call, visit)
        except Exception as error:
            refused = refusal_of(error)
        if refused.status == 401:
            return http.problem_response(refused)
        said_in_http = refused.status in _SAID_IN_HTTP or isinstance(refused, Unanswered)
        status = refused.status if said_in_http else 200
        return http.json_response(_error(call_id, refused), status, http.refusal_headers(refused))

    async def _dispatch(self, call_id: Any, call: Json, visit: Visit) -> Response:
        method, params = call.get("method"), call.get("params")
        if call.get("jsonrpc") != "2.0" or not isinstance(method, str):
            raise Refused("invalid-request", 'a request has "jsonrpc": "2.0" and a method')
        if method not in _METHODS:
            raise Refused("unknown-method", f"there is no method {method[:80]!r}")
        major, operation = _METHODS[method]
        if major != visit.dialect[1]:
            visit = replace(visit, dialect=("JSONRPC", major))
        return await self.service.answer(
            operation,
            RPC[major].translation.read(OPERATIONS[operation].params, params or {}),
            visit,
            wrap=lambda result: {"jsonrpc": "2.0", "id": call_id, "result": result},
            on_error=lambda refused: _error(call_id, refused),
        )


def _id(call: Any) -> Any:
    if not isinstance(call, dict):
        raise Refused("invalid-request", "send one JSON-RPC request, as an object")
    if type(call.get("id")) not in (str, int, float, type(None)):
        raise Refused("invalid-request", "the id must be a string, a number or null")
    return call.get("id")


def _error(call_id: Any, refused: Refused) -> Json:
    code = PROBLEMS[refused.slug].rpc
    error = {"code": code, "message": refused.detail, "data": [error_info(refused)]}
    return {"jsonrpc": "2.0", "id": call_id, "error": error}
