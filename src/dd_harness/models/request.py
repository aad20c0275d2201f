"""An agent's chat completion request, read into the one that may leave.

Only known fields pass. Servers have others that replace the chat template, lift the token limit
or fetch a URL, and any of those would get round the deployment.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dd_harness.errors import Refused
from dd_harness.models.usage import Tokens
from dd_sdk.documents import DocumentError, Json, check_contract

MAX_MESSAGES = 2048
MAX_TOOLS = 128
TEMPLATE_TOKENS = 1024
"""Allowed for what a server adds to a prompt, such as its instructions on tools."""
IMAGE_TOKENS = 50_000
DATA_URL = re.compile(r"data:(image/[\w.+-]+);base64,")

_DROPPED = frozenset(
    {"user", "safety_identifier", "metadata", "store", "service_tier", "prompt_cache_key"}
)
"""They name people, keep the prompt at the provider or change its price, and not the answer."""


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class _Image(_Shape):
    url: str
    detail: str | None = None

    @model_validator(mode="after")
    def _is_inline(self) -> Self:
        if not DATA_URL.match(self.url):
            raise ValueError("send an image as a base64 data: URL; no server may fetch one")
        return self


class _Part(_Shape):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _Image | None = None

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if getattr(self, self.type) is None or None not in (self.text, self.image_url):
            raise ValueError(f"a part of this type holds {self.type} and no other content")
        return self


class _Invoked(_Shape):
    name: str
    arguments: str


class _ToolCall(_Shape):
    id: str
    type: Literal["function"] = "function"
    function: _Invoked
    extra_content: Json | None = None
    """Gemini refuses a tool call that comes back without what it put here."""


def _as_parts(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


class _Message(_Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part] | None, BeforeValidator(_as_parts)] = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("a tool message needs a tool_call_id")
        if self.role != "assistant" and self.content is None:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "user" and any(part.image_url for part in self.content or ()):
            raise ValueError("only a user message may hold an image")
        return self

    def sent(self) -> Json:
        """One text goes as a string, which every server takes."""
        message = self.model_dump(exclude_none=True)
        if len(parts := self.content or ()) < 2 and not any(part.image_url for part in parts):
            message["content"] = parts[0].text if parts else ""
        return message


class _Function(_Shape):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(_Shape):
    type: Literal["function"]
    function: _Function


class _Schema(_Shape):
    name: str
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None


class _Format(_Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("json_schema is missing")
        return self


class _StreamOptions(_Shape):
    include_usage: bool | None = None


class _Governed(_Shape):
    model: str | None = None
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class _Request(_Governed):
    tools: list[_Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None


GOVERNED = frozenset({*_Governed.model_fields, "system"})
"""The parameters that the harness sets, whatever a target allows."""


@dataclass(frozen=True)
class ChatRequest:
    """What leaves, in OpenAI's shape whatever the transport."""

    system: str
    messages: list[Json]
    """None of them is a system message."""
    max_tokens: int
    params: Json
    stream: bool = False
    include_usage: bool = False
    """The agent wants its stream to end with the usage. The harness always asks for it."""

    @classmethod
    def read(
        cls, body: Json, constraints: str, max_tokens: int, allowed: Collection[str]
    ) -> "ChatRequest":
        given = _validated(body)
        others = {k: v for k, v in body.items() if k not in _Request.model_fields and v is not None}
        if unknown := sorted(others.keys() - _DROPPED - set(allowed)):
            cause = f"the parameter {unknown[0][:80]!r} is not passed to this model target"
            raise Refused("invalid-params", f"{cause}; leave it out, or add it to allow_params")
        params = given.model_dump(exclude=set(GOVERNED), exclude_none=True, by_alias=True)
        params |= {name: value for name, value in others.items() if name in allowed}
        # One system message, since some servers keep only the first and others only the last.
        system, messages = [constraints], []
        for message in given.messages:
            if message.role in ("system", "developer"):
                system += [part.text or "" for part in message.content or ()]
            else:
                messages.append(message.sent())
        asked = given.max_completion_tokens or given.max_tokens or max_tokens
        return cls(
            "\n\n".join(filter(None, system)),
            messages,
            min(asked, max_tokens),
            params,
            bool(given.stream),
            bool(given.stream_options and given.stream_options.include_usage),
        )

    @property
    def conversation(self) -> list[Json]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.messages]

    def at_most(self) -> Tokens:
        """A ceiling without the model's tokenizer: no token of text is shorter than a byte."""
        size = len(orjson.dumps([self.conversation, self.params]))
        for message in self.messages:
            for part in message["content"] if isinstance(message["content"], list) else ():
                if image := part.get("image_url"):
                    size += IMAGE_TOKENS - len(image["url"])
        return Tokens(size + TEMPLATE_TOKENS, self.max_tokens)


def _validated(body: Json) -> _Request:
    try:
        check_contract(body.get("messages"))  # they are hashed
        return _Request.model_validate(body)
    except DocumentError as error:
        raise Refused("invalid-params", f"messages: {error.cause}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(step) for step in first["loc"] if "[" not in str(step))[:200]
        cause = first.get("ctx", {}).get("error") or first["msg"]
        if first["type"] == "model_type":
            cause = "Input should be an object"
        raise Refused("invalid-params", f"{place}: {cause}") from None
