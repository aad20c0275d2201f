"""OpenAPI 3.1, made from an application's declared operations and their models."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from itertools import groupby
from typing import Any

from pydantic import BaseModel, Field
from pydantic.json_schema import JsonSchemaMode, models_json_schema
from starlette.routing import BaseRoute

from dd_harness.problems import PROBLEMS
from dd_harness.transport.operations import Operation, operations
from dd_sdk.contract import Problem
from dd_sdk.documents import Json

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
