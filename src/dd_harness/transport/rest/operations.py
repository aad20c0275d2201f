"""The one way to declare a REST route, and the OpenAPI 3.1 document made from the routes."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from importlib.metadata import version
from itertools import groupby
from typing import Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.json_schema import JsonSchemaMode, models_json_schema
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from dd_harness.base.config import explain
from dd_harness.base.errors import Refused
from dd_harness.base.problems import PROBLEMS
from dd_harness.transport import http
from dd_sdk.contract import Problem
from dd_sdk.documents import Json

Who = Literal["public", "principal"] | frozenset[str]
"""Anyone with or without a token, any principal, or the holders of any one of these roles."""
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

_NO_ROLE = "; nobody signs in here, so callers from other machines or through a proxy hold none"


class Given(BaseModel):
    """The base of a query or a body. A misspelt name is refused, not ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Operation(Route):
    """A route that names the caller, checks the role, validates, and only then calls its handler.

    A handler asks for what it needs by its parameters' names: `caller`, `request`, any parameter of
    the path, and `query` or `body`, each annotated with its model. It returns JSON, a model or a
    `Response`, or raises `Refused`. Its name is the operation's id, its docstring the description.
    """

    def __init__(
        self,
        site: http.Site,
        method: str,
        path: str,
        summary: str,
        handler: Callable[..., Awaitable[Any]],
        who: Who,
        reply: type[BaseModel] | str,
        refuses: Iterable[str],
    ) -> None:
        super().__init__(path, http.answering(self._run), methods=[method], name=handler.__name__)
        hints = get_type_hints(handler)
        self.method = method
        self.summary = summary
        self.description = inspect.getdoc(handler)
        self.who = who
        self.query: type[BaseModel] | None = hints.get("query")
        self.body: type[BaseModel] | None = hints.get("body")
        self.reply = reply
        self.refuses = frozenset({*refuses, *self._own_refusals()})
        self._site = site
        self._handler = handler
        self._wanted = tuple(inspect.signature(handler).parameters)
        if who == "public" and "caller" in self._wanted:
            raise TypeError(f"{path} is public, so it has no caller")

    async def _run(self, request: Request) -> Response:
        given: dict[str, Any] = {**request.path_params, "request": request}
        if self.who != "public":
            caller = given["caller"] = await self._site.caller(request)
            if isinstance(self.who, frozenset) and not self.who & caller.roles:
                detail = f"this needs the role {' or '.join(sorted(self.who))}"
                raise Refused("forbidden", detail + _NO_ROLE * caller.remote)
        if self.query:
            given["query"] = validated(self.query, _parameters(request))
        if self.body:
            given["body"] = validated(self.body, await self._site.body(request))
        with self._site.reading(request) if self.method == "GET" else nullcontext() as share:
            answer = await self._handler(**{name: given[name] for name in self._wanted})
        if share and isinstance(answer, StreamingResponse):  # which may last for hours
            share.close()
        if isinstance(answer, BaseModel):
            answer = answer.model_dump(mode="json")
        response = answer if isinstance(answer, Response) else http.json_response(answer)
        if self.who != "public":
            response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _own_refusals(self) -> Iterator[str]:
        if self.who != "public":
            yield from ("unauthenticated", "issuer-unavailable")
            yield from ("ledger-unavailable", "release-unavailable", "overloaded")
        if isinstance(self.who, frozenset):
            yield "forbidden"
        if self.param_convertors:
            yield "not-found"
        if self.query or self.body:
            yield "invalid-params"
        if self.body:
            yield from ("not-json", "content-type-not-supported", "too-large", "request-timeout")


class Operations:
    """Collects a module's routes.

    api = Operations(site)

    @api.route("GET", "/runs/{id}", "Read a run", who="principal", reply=Detail)
    async def get_run(caller: Principal, id: str) -> Json: ...

    return api.routes
    """

    def __init__(self, site: http.Site) -> None:
        self._site = site
        self.routes: list[BaseRoute] = []

    def route(
        self,
        method: Literal["GET", "POST", "PUT", "DELETE"],
        path: str,
        summary: str,
        *,
        who: Who,
        reply: type[BaseModel] | str,
        refuses: Iterable[str] = (),
    ) -> Callable[[Handler], Handler]:
        """`reply` is a model, or a media type. `refuses` lists the slugs the handler raises."""

        def declare(handler: Handler) -> Handler:
            self.routes.append(
                Operation(self._site, method, path, summary, handler, who, reply, refuses)
            )
            return handler

        return declare


def operations(routes: Iterable[BaseRoute]) -> list[Operation]:
    """The declared operations among an application's routes."""
    return [route for route in routes if isinstance(route, Operation)]


Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], given: object) -> Model:
    """The model of a caller's values, or a refusal that names the first wrong one."""
    if not isinstance(given, dict):
        raise Refused("invalid-params", "the body must be a JSON object")
    if unknown := sorted(given.keys() - model.model_fields.keys()):
        known = ", ".join(model.model_fields) or "none"
        raise Refused("invalid-params", f"{unknown[0][:60]!r} is unknown; the names are: {known}")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise Refused("invalid-params", explain(error.errors()[0])[1]) from None


def _parameters(request: Request) -> dict[str, str]:
    given: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name in given:
            raise Refused("invalid-params", f"{name[:60]!r} is given twice")
        given[name] = value
    return given


Schemas = Mapping[tuple[Any, JsonSchemaMode], Json]


class Refusal(Problem):
    """Why a request was refused (RFC 9457)."""

    status: int = Field(description="The HTTP status.")


def describe(routes: Iterable[BaseRoute], url: str, *, signs_in: bool) -> Json:
    declared = operations(routes)
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [(Refusal, "serialization")]
    for operation in declared:
        models += [(model, "validation") for model in (operation.query, operation.body) if model]
        if not isinstance(operation.reply, str):
            models.append((operation.reply, "serialization"))
    refs, schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")
    paths: Json = {}
    for operation in declared:
        described = _operation(operation, refs, schemas["$defs"])
        described["security"] = [{"bearer": []}] if signs_in and operation.who != "public" else []
        paths.setdefault(operation.path_format, {})[operation.method.lower()] = described
    components = {"schemas": schemas["$defs"]}
    if signs_in:
        components["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "dd-harness",
            "version": version("dd-harness"),
            "description": "The REST routes. Agents are called over A2A, as their cards describe.",
        },
        "servers": [{"url": url}],
        "paths": paths,
        "components": components,
    }


def _operation(operation: Operation, refs: Schemas, schemas: Json) -> Json:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in operation.param_convertors
    ]
    if operation.query:
        name = refs[operation.query, "validation"]["$ref"].rpartition("/")[2]
        parameters += _query(schemas[name])
    content: Json
    if isinstance(operation.reply, str):
        content = {operation.reply: {}}
    else:
        content = {"application/json": {"schema": refs[operation.reply, "serialization"]}}
    responses = {"200": {"description": "Success.", "content": content}}
    described: Json = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": parameters,
        "responses": responses | _refusals(operation, refs[Refusal, "serialization"]),
    }
    if operation.description:
        described["description"] = operation.description
    if isinstance(operation.who, frozenset):
        described["x-roles"] = sorted(operation.who)
    if operation.body:
        body = {"application/json": {"schema": refs[operation.body, "validation"]}}
        described["requestBody"] = {"required": True, "content": body}
    return described


def _query(model: Json) -> Iterable[Json]:
    for name, field in model["properties"].items():
        schema = {k: v for k, v in field.items() if k != "title" and v is not None}
        # A query has no null: an optional parameter is left out.
        kinds = [kind for kind in schema.pop("anyOf", ()) if kind != {"type": "null"}]
        schema |= {"anyOf": kinds} if len(kinds) > 1 else kinds[0] if kinds else {}
        about = {"description": schema.pop("description")} if "description" in schema else {}
        required = name in model.get("required", ())
        yield {"name": name, "in": "query", **about, "required": required, "schema": schema}


def _refusals(operation: Operation, schema: Json) -> Json:
    slugs = sorted((PROBLEMS[slug].http, slug) for slug in operation.refuses)
    return {
        str(status): {
            "description": " ".join(f"`{slug}`: {PROBLEMS[slug].title}." for _, slug in same),
            "content": {"application/problem+json": {"schema": schema}},
        }
        for status, same in groupby(slugs, key=lambda pair: pair[0])
    }
