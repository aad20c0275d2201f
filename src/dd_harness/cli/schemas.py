"""A JSON Schema for each configuration file, so that an editor can complete and check it."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import orjson
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from dd_harness.base.config import Section
from dd_harness.domain.profile import ACTIONS, Policy, Profile, Terms
from dd_harness.settings import Settings
from dd_harness.sources.pins import SourcesFile
from dd_harness.upstream.agents_file import AgentsFile
from dd_harness.upstream.models_file import ModelsFile
from dd_harness.upstream.tools_file import ToolsFile
from dd_sdk.documents import Json

FILES: dict[str, type[Section]] = {
    "harness": Settings,
    "profile": Profile,
    "agents": AgentsFile,
    "sources": SourcesFile,
    "models": ModelsFile,
    "tools": ToolsFile,
}
_TEXT = ["string", "number", "boolean"]
"""The harness reads every scalar as text, whatever an editor takes it for."""
_SHORT_FORMS: dict[type, Json] = {
    Terms: {"type": _TEXT, "description": "The action class."},
    Policy: {"enum": list(ACTIONS)},
}


def schema_files() -> dict[str, bytes]:
    """By file name, such as `profile.schema.json`."""
    layout = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    return {
        f"{name}.schema.json": orjson.dumps(_schema(name, model), option=layout)
        for name, model in FILES.items()
    }


def _schema(name: str, model: type[Section]) -> Json:
    # Draft 7 is the newest that editors all read.
    schema = model.model_json_schema(
        ref_template="#/definitions/{model}", schema_generator=_AsWritten
    )
    schema["definitions"] = schema.pop("$defs", {})
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return draft | schema | {"title": f"dd-harness {name}", "description": f"The {name} file."}


class _AsWritten(GenerateJsonSchema):
    """Describes what people may write, which is more than the models hold."""

    def str_schema(self, schema: Any) -> Json:
        return super().str_schema(schema) | {"type": _TEXT}

    def int_schema(self, schema: Any) -> Json:
        quoted = {"type": ["integer", "string"], "pattern": r"^[-+]?[0-9][0-9_]*$"}
        return super().int_schema(schema) | quoted

    def float_schema(self, schema: Any) -> Json:
        quoted = {"type": ["number", "string"], "pattern": r"^[-+]?[0-9.][0-9_.eE+-]*$"}
        return super().float_schema(schema) | quoted

    def bool_schema(self, schema: Any) -> Json:
        words = "(true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF)"
        return {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": f"^{words}$"}]}

    def datetime_schema(self, schema: Any) -> Json:
        return {"type": "string", "pattern": r"^[0-9]{4}-[0-9]{2}-[0-9]{2}"}

    def dict_schema(self, schema: Any) -> Json:
        described = super().dict_schema(schema)
        if "patternProperties" in described:
            described["additionalProperties"] = False
        if keys := described.get("propertyNames", {}).get("enum"):  # editors complete properties
            described["properties"] = dict.fromkeys(keys, described["additionalProperties"])
        return described

    def function_before_schema(self, schema: Any) -> Json:
        described = super().function_before_schema(schema)
        if described.get("type") == "array":  # `Words`: a list may be one line of text
            described["type"] = ["array", *_TEXT]
        return described

    def model_schema(self, schema: Any) -> Json:
        described, model = super().model_schema(schema), schema["cls"]
        notes = dict(field_notes(model))
        for name, field in described["properties"].items():
            about = {key: field.pop(key) for key in ("description", "default") if key in field}
            field.pop("title", None)
            if name in notes:
                about["description"] = notes[name]
            choices = field["anyOf"] if field.keys() == {"anyOf"} else [field]
            if name not in described.get("required", ()) and {"type": "null"} not in choices:
                choices.append({"type": "null"})  # a key with no value is left out
            described["properties"][name] = about | {"anyOf": choices}
        short = _SHORT_FORMS.get(model)
        return {"anyOf": [short, described]} if short else described


def field_notes(model: type[BaseModel]) -> Iterator[tuple[str, str]]:
    """The text under each field. Pydantic can read it too, but then at every start-up."""
    for part in reversed(model.__mro__):
        if issubclass(part, Section):
            for pair in pairwise(_classes_in(part.__module__)[part.__name__].body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(note))):
                        yield name, " ".join(note.split())


@functools.cache
def _classes_in(module: str) -> dict[str, ast.ClassDef]:
    """Asked for one class, `inspect` would parse its whole module each time."""
    parsed = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in parsed.body if isinstance(node, ast.ClassDef)}
