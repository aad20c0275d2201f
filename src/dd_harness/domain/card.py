"""An agent's card, and the contract and JSON Schemas that it may declare."""

import itertools
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import jsonschema_rs
import orjson

from dd_sdk.contract import AGENT_SPEC, GroundingMode
from dd_sdk.documents import Json, parsed_size
from dd_sdk.hashing import content_hash

MAX_FAULTS = 5
_FEW_VALUES_BYTES = 2**16
"""As parsed: 2,000 strings, or 4,000 numbers."""
_TOO_MANY = "it does not fit the schema, and has too many values to say where; try a part of it"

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


def _brief(message: str) -> str:
    """Without its middle, since the value comes first and what is wrong with it last."""
    return message if len(message) <= 200 else f"{message[:80]}…{message[-119:]}"


class Schema:
    def __init__(self, schema: Json | bool) -> None:
        # A remote `$ref` is an error, and no pattern may backtrack long enough to stall the server.
        self._validator = jsonschema_rs.validator_for(
            schema, offline=True, pattern_options=jsonschema_rs.FancyRegexOptions(100_000)
        )
        self._document = schema

    @cached_property
    def _keywords(self) -> frozenset[str]:
        return frozenset(re.findall(r'"(x-[\w-]+)":', orjson.dumps(self._document).decode()))

    def annotated(self, document: Json, keyword: str) -> Iterator[tuple[str, Any]]:
        """Each place in a valid document that the schema gives an `x-` keyword, with its value."""
        if keyword in self._keywords:
            for found in self._validator.evaluate(document).annotations():
                if isinstance(said := found["annotations"], dict) and keyword in said:
                    yield found["instanceLocation"], said[keyword]

    def faults(self, document: Json) -> list[Fault]:
        """The first few or, among very many values, what can be said without holding up calls."""
        if self._validator.is_valid(document):
            return []
        if parsed_size(orjson.dumps(document)) <= _FEW_VALUES_BYTES:
            return self.first_of_all_faults(document)
        if choice := re.search(r'"(anyOf|oneOf)":', orjson.dumps(self._document).decode()):
            return [Fault((), choice[1], _TOO_MANY)]  # each branch would list all of its own
        try:
            self._validator.validate(document)
        except jsonschema_rs.ValidationError as first:
            return [_fault(first)]
        return []

    def first_of_all_faults(self, document: Json) -> list[Fault]:
        """The validator finds them all before it gives one, and no other thread runs meanwhile."""
        found = self._validator.iter_errors(document)
        return list(map(_fault, itertools.islice(found, MAX_FAULTS)))


def _fault(error: jsonschema_rs.ValidationError) -> Fault:
    keyword = str(["schema", *error.schema_path][-1])
    return Fault(tuple(error.instance_path), keyword, _brief(error.message))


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


MESSAGE_SCHEMAS = Schemas(
    {
        "Message": {
            "type": "object",
            "properties": {"message_text": {"type": "string"}},
            "required": ["message_text"],
        }
    }
)
"""What a plain agent accepts."""


class BadCard(ValueError):
    """A card that the harness cannot use."""


@dataclass(frozen=True)
class Spec:
    """The agent-spec extension."""

    grounding_mode: GroundingMode
    action_class: str
    accepts: Schemas
    emits: Schemas
    params: Json


@dataclass(frozen=True)
class Card:
    document: Json
    """In A2A 1.0's form, whatever the agent speaks."""
    spec: Spec | None
    """`None` for a plain agent."""

    @classmethod
    def of(cls, document: Json) -> "Card":
        """From a card that is already in A2A 1.0's form."""
        for extension in document.get("capabilities", {}).get("extensions", ()):
            if extension.get("uri") == AGENT_SPEC:
                return cls(document, _spec(extension.get("params") or {}))
        return cls(document, None)

    @classmethod
    def read(cls, published: object) -> "Card":
        """From what an agent published, in any version of A2A."""
        # The SDK takes half a second to import, which commands that only read need not pay.
        from a2a.client.card_resolver import parse_agent_card
        from google.protobuf.json_format import MessageToDict, ParseError

        if not isinstance(published, dict):
            raise BadCard("it is not a JSON object")
        # Each SDK writes security in its own way, and the harness takes none from a card.
        for unread in ((), _OF_SECURITY):
            given = {
                k: v for k, v in _without_unset(published, unread).items() if v not in ("", [])
            }
            try:
                document = MessageToDict(parse_agent_card(given))
                break
            except (ParseError, TypeError, ValueError) as error:
                if unread:
                    raise BadCard(f"it is not an A2A card ({str(error)[:200]})") from None
        if "extensions" in document.get("capabilities", {}):  # protobuf made their integers floats
            document["capabilities"]["extensions"] = published["capabilities"]["extensions"]
        return cls.of(document)

    @property
    def version(self) -> str | None:
        return self.document.get("version")

    @cached_property
    def arguments(self) -> Schema:
        """Of a tool: the schema of its arguments. Raises `ValueError` if that does not compile."""
        return Schema(self.document["tool"].get("inputSchema", True))

    def can(self, capability: str) -> bool:
        return bool(self.document.get("capabilities", {}).get(capability))

    @cached_property
    def digest(self) -> str:
        return content_hash(self.document)

    def input_for(self, text: str) -> Json | None:
        """The one input that plain text can stand for: its only required field is a string."""
        if self.spec is None or "Message" in self.spec.accepts.declared:
            return {"schema_class": "Message", "message_text": text}
        fitting = []
        schema: Any
        for name, schema in self.spec.accepts.declared.items():
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                required = set(schema.get("required", ())) - {"schema_class"}
                (field,) = required or set(schema["properties"]) - {"schema_class"}
                if schema["properties"][field]["type"] == "string":
                    fitting.append({"schema_class": name, field: text})
        return fitting[0] if len(fitting) == 1 else None


_OF_SECURITY = ("security", "securityRequirements", "securitySchemes", "signatures")


def _without_unset(value: Any, unread: Container[str]) -> Any:
    """A copy. Go writes `null` for a list that is not set, and Python's parser refuses it."""
    if isinstance(value, list):
        return [_without_unset(item, unread) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (key for key, item in value.items() if item is not None and key not in unread)
    return {key: _without_unset(value[key], unread) for key in kept}


def _spec(params: Json) -> Spec:
    mode, action = params.get("grounding_mode"), params.get("action_class")
    if mode not in get_args(GroundingMode):
        modes = ", ".join(get_args(GroundingMode))
        raise BadCard(f"its grounding_mode is {repr(mode)[:60]}, not one of {modes}")
    if not isinstance(action, str) or not action:
        raise BadCard("its agent spec has no action_class")
    accepts, emits = _schemas(params, "accepts"), _schemas(params, "emits")
    return Spec(params["grounding_mode"], action, accepts, emits, params)


def _schemas(params: Json, side: str) -> Schemas:
    declared = params.get(side)
    if not isinstance(declared, dict) or not all(
        isinstance(schema, dict | bool) for schema in declared.values()
    ):
        raise BadCard(f"its {side} does not map each schema_class to a JSON Schema")
    try:
        return Schemas(declared)
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise BadCard(f"a schema in its {side} does not compile ({cause})") from None
