"""The JSON Schemas that an agent declares, compiled once."""

import itertools
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jsonschema_rs

from dd_sdk.documents import Json

MAX_FAULTS = 5

Path = tuple[str | int, ...]


def pointer(path: Path, public: Container[str] | None = None) -> str:
    """A JSON Pointer. With `public`, any other key becomes `*`, since keys are text too."""
    shown = (
        step if isinstance(step, int) or public is None or step in public else "*" for step in path
    )
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in shown)


@dataclass(frozen=True)
class Fault:
    path: Path
    keyword: str
    message: str
    """Quotes the document."""

    def pointer(self, root: str, public: Container[str] | None = None) -> str:
        return root + pointer(self.path, public)


class Schema:
    def __init__(self, schema: Json | bool) -> None:
        # A remote `$ref` is an error, and no pattern may backtrack long enough to stall the server.
        self._validator = jsonschema_rs.validator_for(
            schema, offline=True, pattern_options=jsonschema_rs.FancyRegexOptions(100_000)
        )

    def faults(self, document: Json) -> list[Fault]:
        if self._validator.is_valid(document):
            return []
        return [
            Fault(tuple(e.instance_path), str(["schema", *e.schema_path][-1]), e.message[:200])
            for e in itertools.islice(self._validator.iter_errors(document), MAX_FAULTS)
        ]


class Schemas:
    """Schemas by `schema_class`."""

    def __init__(self, declared: Mapping[str, Json | bool]) -> None:
        self.declared = declared
        self.names = ", ".join(declared) or "nothing"
        self.keys = frozenset(_property_names(declared))
        self._compiled = {name: Schema(schema) for name, schema in declared.items()}

    def of(self, document: Json) -> Schema | None:
        name = document.get("schema_class")
        return self._compiled.get(name) if isinstance(name, str) else None


def _property_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        if isinstance(schema.get("properties"), dict):
            yield from schema["properties"]
        schema = list(schema.values())
    for inner in schema if isinstance(schema, list) else ():
        yield from _property_names(inner)
