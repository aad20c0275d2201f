"""A contract agent from a typed function."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel

from dd_sdk.contract import AGENT_SPEC, GroundingMode
from dd_sdk.documents import Json
from dd_sdk.run import Answer, Run


@dataclass(frozen=True)
class Agent:
    """A contract agent. Make one with `@agent`."""

    name: str
    version: str
    description: str
    grounding_mode: GroundingMode
    action_class: str
    accepts: Mapping[str, type[BaseModel]]
    emits: Mapping[str, type[BaseModel]]
    function: Callable[..., Any]

    def card(self, url: str) -> Json:
        """The A2A card of this agent, served at `url`."""
        spec = {
            "grounding_mode": self.grounding_mode,
            "action_class": self.action_class,
            "accepts": {name: _schema(model, False) for name, model in self.accepts.items()},
            "emits": {name: _schema(model, True) for name, model in self.emits.items()},
        }
        about = {"name": self.name, "description": self.description}
        return {
            **about,
            "version": self.version,
            "supportedInterfaces": [
                {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            ],
            "capabilities": {
                "streaming": True,
                "extensions": [{"uri": AGENT_SPEC, "params": spec}],
            },
            "defaultInputModes": ["application/json"],
            "defaultOutputModes": ["application/json"],
            "skills": [{"id": self.name, **about, "tags": [self.action_class]}],
        }

    async def respond(self, document: Json, run: Run) -> Json:
        """Call the function on an input document, and give the `agent-result` data."""
        model = self.accepts[document["schema_class"]]
        declared = "schema_class" in model.model_fields
        fields = {key: item for key, item in document.items() if declared or key != "schema_class"}
        question = model.model_validate(fields)
        if inspect.iscoroutinefunction(self.function):
            answer = await self.function(question, run)
        else:
            answer = await asyncio.to_thread(self.function, question, run)
        return run._account(answer if isinstance(answer, Answer) else Answer(answer))


def agent(
    name: str,
    *,
    grounding_mode: GroundingMode,
    action_class: str = "advise",
    version: str = "1.0.0",
    emits: tuple[type[BaseModel], ...] = (),
) -> Callable[[Callable[..., Any]], Agent]:
    """Turn `function(input, run)`, async or not, into a contract agent.

    The annotations give the schemas: each pydantic model's name is its `schema_class`. Pass `emits`
    for payloads that are only ever returned inside an `Answer`.
    """

    def build(function: Callable[..., Any]) -> Agent:
        hints = get_type_hints(function)
        parameters = list(inspect.signature(function).parameters)
        accepted = _models(hints.get(parameters[0])) if len(parameters) == 2 else {}
        emitted = _models(hints.get("return")) | {model.__name__: model for model in emits}
        if not accepted or not emitted:
            raise TypeError(
                f"{function.__name__} must take (input, run), with pydantic models as the "
                "annotations of its input and its return value"
            )
        description = inspect.getdoc(function) or name
        return Agent(
            name, version, description, grounding_mode, action_class, accepted, emitted, function
        )

    return build


def _models(annotation: Any) -> dict[str, type[BaseModel]]:
    options = get_args(annotation) or (annotation,)
    return {
        option.__name__: option
        for option in options
        if isinstance(option, type) and issubclass(option, BaseModel)
    }


def _schema(model: type[BaseModel], emitted: bool) -> Json:
    schema = model.model_json_schema(mode="serialization" if emitted else "validation")
    schema.setdefault("properties", {})["schema_class"] = {"const": model.__name__}
    return schema
