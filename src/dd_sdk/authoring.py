"""A contract agent from a typed function."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel

from dd_sdk.contract import AGENT_SPEC, GroundingMode, Reference, Status
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


@dataclass(frozen=True)
class Answer:
    """What an agent returns when a bare payload does not say enough."""

    payload: BaseModel | None = None
    statement: str | None = None
    status: Status = "succeeded"
    degraded: bool = False


def abstain(statement: str) -> Answer:
    """Decline to answer, and say why."""
    return Answer(statement=statement, status="abstained")


class Run:
    """One call, as the agent sees it. It keeps the account that the harness checks."""

    def __init__(self, invocation_id: str, metadata: Mapping[str, Any]) -> None:
        self.invocation_id = invocation_id
        self._metadata = metadata
        self._evidence: dict[tuple[str, str], Json] = {}
        self._spans: list[Json] = []

    def cite(
        self, record: Json, *, source_id: str, snapshot_ref: str, quote: str | None = None
    ) -> Reference:
        """Cite a record that the agent read from its own copy of a source."""
        cited = {"source_id": source_id, "content_hash": content_hash(record)}
        pinned = {**cited, "snapshot_ref": snapshot_ref}
        if (snapshot_ref, source_id) not in self._evidence:
            self._evidence[snapshot_ref, source_id] = {**pinned, "content": record}
            self._span("retrieval", _now(), pinned)
        return Reference(**pinned, quote=quote)

    def cite_input(self, quote: str | None = None) -> Reference:
        """Cite the caller's input."""
        return Reference(
            source_id=self._metadata["dd.input_ref"],
            content_hash=self._metadata["dd.input_hash"],
            quote=quote,
        )

    @contextmanager
    def model_call(self, model: str) -> Iterator[None]:
        """Declare a model call that the agent makes on its own."""
        start = _now()
        try:
            yield
        finally:
            self._span("chat", start, {"gen_ai.request.model": model})

    def _span(self, name: str, start: str, attributes: Json) -> None:
        self._spans.append({"name": name, "start": start, "end": _now(), "attributes": attributes})

    def _account(self, answer: Answer) -> Json:
        outcome: Json = {"status": answer.status}
        if answer.statement:
            outcome["statement"] = answer.statement
        if answer.degraded:
            outcome["degraded"] = True
        result: Json = {"outcome": outcome}
        if answer.payload is not None:
            fields = answer.payload.model_dump(mode="json", by_alias=True)
            result["payload"] = {"schema_class": type(answer.payload).__name__, **fields}
            result["evidence"] = list(self._evidence.values())
        return {"result": result, "spans": self._spans}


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


def _now() -> str:
    return datetime.now(UTC).isoformat()
