"""An agent's card, and the contract that it may declare."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from dd_harness.agents.schemas import Schemas
from dd_sdk.contract import AGENT_SPEC, GroundingMode
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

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
        try:
            document = MessageToDict(parse_agent_card(copy.deepcopy(published)))
        except (ParseError, TypeError, ValueError) as error:
            raise BadCard(f"it is not an A2A card ({str(error)[:200]})") from None
        if "extensions" in document.get("capabilities", {}):  # protobuf made their integers floats
            document["capabilities"]["extensions"] = published["capabilities"]["extensions"]
        return cls.of(document)

    @property
    def version(self) -> str | None:
        return self.document.get("version")

    def can(self, capability: str) -> bool:
        return bool(self.document.get("capabilities", {}).get(capability))

    @cached_property
    def digest(self) -> str:
        return content_hash(self.document)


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
