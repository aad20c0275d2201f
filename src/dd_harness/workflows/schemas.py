"""JSON Schemas written in a configuration file, where every scalar is read as text."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator

from dd_harness.agents.schemas import Schema
from dd_harness.config import Mistake
from dd_sdk.documents import DocumentError, parse

_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "contains", "propertyNames", "not", "if", "then", "else"}
_SCHEMAS |= {"allOf", "anyOf", "oneOf", "additionalProperties", "additionalItems"}
_SCHEMAS |= {"unevaluatedItems", "unevaluatedProperties"}
_INSTANCES = {"const", "enum", "default", "examples"}
_NOT_TEXT = ("min", "max", "exclusive", "multipleOf", "uniqueItems", "deprecated", "readOnly")


def typed(schema: Any) -> Any:
    """Give each scalar the type that its keyword calls for."""
    if isinstance(schema, list):
        return [typed(inner) for inner in schema]
    if not isinstance(schema, dict):
        return _literal(schema)
    result = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            result[key] = {name: typed(inner) for name, inner in value.items()}
        elif key in _SCHEMAS:
            result[key] = typed(value)
        elif key.startswith(_NOT_TEXT) or (key in _INSTANCES and schema.get("type") != "string"):
            result[key] = _literal(value)
        elif key == "type":
            result[key] = (
                [t or "null" for t in value] if isinstance(value, list) else value or "null"
            )
    return result


def _literal(value: Any) -> Any:
    if isinstance(value, list):
        return [_literal(inner) for inner in value]
    if isinstance(value, dict):
        return {key: _literal(inner) for key, inner in value.items()}
    with suppress(DocumentError):
        if isinstance(value, str) and isinstance(parsed := parse(value), int | float):
            return parsed
    return value


def _compiles(given: Any) -> Any:
    schema = typed(given)
    try:
        if not isinstance(schema, dict | bool):
            raise ValueError("it is not a mapping")
        Schema(schema)
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise Mistake(f"this is not a JSON Schema ({cause})") from None
    return schema


JsonSchema = Annotated[Any, AfterValidator(_compiles)]
