"""The A2A routes of the harness and of each agent, over JSON-RPC and HTTP+JSON, in 1.0 and 0.3."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from dd_harness.base.errors import Refused, Unanswered
from dd_harness.base.problems import PROBLEMS
from dd_harness.domain.a2a import OPERATIONS, REST, RPC, Malformed, camel, error_type
from dd_harness.transport import http
from dd_harness.transport.a2a.cards import Cards
from dd_harness.transport.a2a.context import Visit, Visitor, check_version, error_info, refusal_of
from dd_harness.transport.a2a.push import Notifier
from dd_harness.transport.a2a.service import Service
from dd_sdk.documents import Json

_METHODS = {
    method: (major, operation)
    for major, dialect in RPC.items()
    for operation in OPERATIONS
    if (method := dialect.method(operation))
}
_METHODS["ListTaskPushNotificationConfig"] = "1", "ListTaskPushNotificationConfigs"  # .NET's SDK
_READS = ("GetTask", "ListTasks", "SubscribeToTask")
_SAID_IN_HTTP = frozenset({403, 408, 413, 429, 503})


@dataclass(frozen=True)
class Binding(ABC):
    site: http.Site
    service: Service
    visitor: Visitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """As an ASGI application: `answer` raises nothing, so Starlette need not wrap it."""
        response = await self.answer(Request(scope, receive))
        await response(scope, receive, send)

    @abstractmethod
    async def answer(self, request: Request) -> Response: ...

    async def body(self, request: Request, visit: Visit) -> Any:
        if visit.grant:  # the runs above it may hold room
            depth = len(visit.grant.run.case.lineage)
            return await self.site.body(request, f"delegations at depth {depth}")
        return await self.site.body(request)

    async def carry_out(
        self,
        request: Request,
        operation: str,
        params: Json,
        visit: Visit,
        *,
        wrap: Callable[[Any], Any],
        on_error: Callable[[Refused], Any],
    ) -> Response:
        """A refusal that comes once a stream has opened is counted like any other."""
        match params:
            case {"message": {"parts": [{"data": {"agent_id": str(name)}}]}}:
                request.scope["dd.agent"] = name

        def told(refused: Refused) -> Any:
            return on_error(self.site.counted(request, refused))

        with self.site.reading(request) if operation in _READS else nullcontext():
            return await self.service.answer(operation, params, visit, wrap=wrap, on_error=told)


class JsonRpc(Binding):
    async def answer(self, request: Request) -> Response:
        call_id = None
        try:
            visit = await self.visitor(request)
            call = await self.body(request, visit)
            call_id = _id(call)
            check_version(request)
            return await self._dispatch(request, call_id, call, visit)
        except Exception as error:
            refused = self.site.counted(request, refusal_of(error))
        if refused.status == 401:
            return http.problem_response(refused)
        said_in_http = refused.status in _SAID_IN_HTTP or isinstance(refused, Unanswered)
        status = refused.status if said_in_http else 200
        return http.json_response(
            _rpc_error(call_id, refused), status, http.refusal_headers(refused)
        )

    async def _dispatch(self, request: Request, call_id: Any, call: Json, visit: Visit) -> Response:
        method, params = call.get("method"), call.get("params")
        if call.get("jsonrpc") != "2.0" or not isinstance(method, str):
            raise Refused("invalid-request", 'a request has "jsonrpc": "2.0" and a method')
        if method not in _METHODS:
            raise Refused("unknown-method", f"there is no method {method[:80]!r}")
        major, operation = _METHODS[method]
        if major != visit.dialect[1]:
            visit = replace(visit, dialect=("JSONRPC", major))
        return await self.carry_out(
            request,
            operation,
            RPC[major].translation.read(OPERATIONS[operation].params, params or {}),
            visit,
            wrap=lambda result: {"jsonrpc": "2.0", "id": call_id, "result": result},
            on_error=lambda refused: _rpc_error(call_id, refused),
        )


def _id(call: Any) -> Any:
    if not isinstance(call, dict):
        raise Refused("invalid-request", "send one JSON-RPC request, as an object")
    if type(call.get("id")) not in (str, int, float, type(None)):
        raise Refused("invalid-request", "the id must be a string, a number or null")
    return call.get("id")


def _rpc_error(call_id: Any, refused: Refused) -> Json:
    code = PROBLEMS[refused.slug].rpc
    error = {"code": code, "message": refused.detail, "data": [error_info(refused)]}
    return {"jsonrpc": "2.0", "id": call_id, "error": error}


VERBS = ["GET", "POST", "PUT", "PATCH", "DELETE"]

_STATUS_NAMES = {
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    409: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}
_STATUSES = {-32002: 400, -32005: 400, -32006: 500}
"""Where A2A 1.0.1 (5.4) gives an error another status than the harness's own routes do."""
_PRECONDITIONS = frozenset({-32002, -32003, -32004, -32007, -32008, -32009})


class HttpJson(Binding):
    async def answer(self, request: Request) -> Response:
        path = "/" + request.path_params["path"]
        major, operation = "0" if path.startswith("/v1/") else "1", None
        try:
            visit = replace(await self.visitor(request), dialect=("HTTP+JSON", major))
            check_version(request)
            operation, params = await self._asked(request, path, visit)
            return await self.carry_out(
                request,
                operation,
                params,
                visit,
                wrap=lambda result: result,
                on_error=lambda refused: _http_error(refused, _status(refused), major),
            )
        except Exception as error:
            refused = self.site.counted(request, refusal_of(error))
        if refused.status == 401:
            return http.problem_response(refused)
        # 415 remains for a body that is not JSON, which is HTTP's matter and no operation's.
        status = _status(refused) if operation else refused.status
        body = _http_error(refused, status, major)
        return http.json_response(body, status, http.refusal_headers(refused))

    async def _asked(self, request: Request, path: str, visit: Visit) -> tuple[str, Json]:
        major = visit.dialect[1]
        found = REST[major].find(request.method, path)
        if found is None:
            raise Refused("unknown-method", f"A2A has no {request.method} {path[:80]!r}")
        operation, in_path = found
        said = OPERATIONS[operation]
        given = await self.body(request, visit) if said.has_body else _query(request)
        if not isinstance(given, dict):
            raise Malformed("the body must be an object")
        given = {camel(name): value for name, value in given.items()}
        return operation, REST[major].translation.read(said.params, given) | in_path


def _query(request: Request) -> Json:
    given: Json = {camel(name): value for name, value in request.query_params.items() if value}
    if flag := given.get("includeArtifacts"):
        given["includeArtifacts"] = {"true": True, "false": False}.get(flag.lower(), flag)
    return given


def _status(refused: Refused) -> int:
    return _STATUSES.get(PROBLEMS[refused.slug].rpc, refused.status)


def _http_error(refused: Refused, code: int, major: str) -> Json:
    kind = PROBLEMS[refused.slug]
    otherwise = "FAILED_PRECONDITION" if kind.rpc in _PRECONDITIONS else "INVALID_ARGUMENT"
    status = {"code": code, "status": _STATUS_NAMES.get(code, otherwise)}
    error: Json = {"error": {**status, "message": refused.detail, "details": [error_info(refused)]}}
    if major == "0":  # where the clients of 0.3 look
        error |= {"type": error_type(kind.rpc), "code": kind.rpc, "message": refused.detail}
    return error


def a2a_routes(site: http.Site) -> list[BaseRoute]:
    async def visitor(request: Request) -> Visit:
        caller, agent = await site.caller(request), request.path_params.get("name")
        return Visit(caller, agent, request.headers, http.unsent(request))

    async def delegator(request: Request) -> Visit:
        grant = site.grant(request)
        return Visit(grant.run.case.principal, None, {}, http.unsent(request), grant=grant)

    cards = Cards(site)
    service = Service(site.harness, cards, Notifier(site.harness, site.settings.push_hosts))
    rpc, rest = JsonRpc(site, service, visitor), HttpJson(site, service, visitor)
    endpoints = ("", "/agents/{name}")
    return [
        *(Route(endpoint + "/a2a", rpc, methods=["POST"]) for endpoint in endpoints),
        Route(f"{http.GRANT_PATH}/a2a", JsonRpc(site, service, delegator), methods=["POST"]),
        *(Route(endpoint + "/a2a/", rpc, methods=["POST"]) for endpoint in endpoints),
        *(Route(endpoint + "/a2a/{path:path}", rest, methods=VERBS) for endpoint in endpoints),
        *(
            Route(endpoint + "/.well-known/agent-card.json", http.answering(cards.answer))
            for endpoint in endpoints
        ),
    ]
