"""A2A over JSON-RPC. Data stays JSON from the socket to the ledger and back."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from dd_harness.errors import Refused
from dd_harness.problems import PROBLEMS
from dd_harness.protocol.shapes import Malformed
from dd_harness.transport import http
from dd_harness.transport.service import Service, Visit
from dd_sdk.documents import Json

_REASONS = {
    -32001: "TASK_NOT_FOUND",
    -32002: "TASK_NOT_CANCELABLE",
    -32003: "PUSH_NOTIFICATION_NOT_SUPPORTED",
    -32004: "UNSUPPORTED_OPERATION",
    -32005: "CONTENT_TYPE_NOT_SUPPORTED",
    -32006: "INVALID_AGENT_RESPONSE",
    -32007: "EXTENDED_AGENT_CARD_NOT_CONFIGURED",
    -32008: "EXTENSION_SUPPORT_REQUIRED",
    -32009: "VERSION_NOT_SUPPORTED",
    -32600: "INVALID_REQUEST",
    -32601: "METHOD_NOT_FOUND",
    -32602: "INVALID_PARAMS",
    -32603: "INTERNAL_ERROR",
    -32700: "INVALID_REQUEST",
}
_SAID_IN_HTTP = frozenset({408, 413, 429, 503})


class JsonRpc:
    def __init__(self, site: http.Site, service: Service) -> None:
        self._site = site
        self._service = service

    async def answer(self, request: Request) -> Response:
        call_id = None
        try:
            caller = await self._site.caller(request)
            call = await self._site.body(request)
            call_id = _id(call)
            visit = Visit(caller, request.path_params.get("name"), request.headers)
            return await self._dispatch(call_id, call, visit)
        except Malformed as error:
            refused = Refused("invalid-params", str(error))
        except Exception as error:
            refused = http.as_refusal(error)
        status = PROBLEMS[refused.slug].http
        if status == 401:
            return http.problem_response(refused)
        status = status if status in _SAID_IN_HTTP else 200
        return http.json_response(_error(call_id, refused), status, http.refusal_headers(refused))

    async def _dispatch(self, call_id: Any, call: Json, visit: Visit) -> Response:
        method, params = call.get("method"), call.get("params", {})
        if call.get("jsonrpc") != "2.0" or not isinstance(method, str):
            raise Refused("invalid-request", 'a request has "jsonrpc": "2.0" and a method')
        version = visit.headers.get("a2a-version", "").strip()
        if version.partition(".")[0] not in ("", "1"):
            raise Refused("version-not-supported", "send A2A-Version: 1.0")
        if stream := self._service.streams.get(method):
            events = _results(call_id, stream(params, visit))
            return await http.event_stream(events, lambda refused: _error(call_id, refused))
        if method not in self._service.calls:
            raise Refused("unknown-method", f"there is no method {method[:80]!r}")
        result = await self._service.calls[method](params, visit)
        return http.json_response({"jsonrpc": "2.0", "id": call_id, "result": result})


def _id(call: Any) -> Any:
    if not isinstance(call, dict):
        raise Refused("invalid-request", "send one JSON-RPC request, as an object")
    if type(call.get("id")) not in (str, int, type(None)):
        raise Refused("invalid-request", "the id must be a string, a whole number or null")
    return call.get("id")


async def _results(call_id: Any, events: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
    async with aclosing(events):
        async for event in events:
            yield {"jsonrpc": "2.0", "id": call_id, "result": event}


def _error(call_id: Any, refused: Refused) -> Json:
    code = PROBLEMS[refused.slug].rpc
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": _REASONS[code],
        "domain": "a2a-protocol.org",
        "metadata": {"slug": refused.slug, **refused.metadata},
    }
    error = {"code": code, "message": refused.detail, "data": [info]}
    return {"jsonrpc": "2.0", "id": call_id, "error": error}
