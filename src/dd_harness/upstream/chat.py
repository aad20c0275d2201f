"""A model request as it may leave, and how a chat completion request becomes one.

The agent's JSON is checked and passed on, not rebuilt. Only the top level is held to known names:
there servers have parameters that replace the chat template, lift the token limit, choose another
model or search the web, and any of those would get round the deployment.
"""

import re
import string
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dd_harness.base.cached import Latest
from dd_harness.base.errors import Refused
from dd_harness.domain.usage import Tokens
from dd_sdk.documents import DocumentError, Json, check_contract

Route = Literal["chat", "responses", "embeddings"]

MAX_MESSAGES = 2048
MAX_TOOLS = 128
MAX_KEPT_BYTES = 2**26
TEMPLATE_TOKENS = 1024
"""Allowed for what a server adds to a prompt, such as its instructions on tools."""
IMAGE_TOKENS = 50_000
LIKELY_IMAGE_TOKENS = 768
DATA_URL = re.compile(r"data:(image/[\w.+-]+);base64,")
SYSTEM_ROLES = ("system", "developer")

GOVERNED = frozenset(
    {"model", "messages", "system", "n", "stream", "stream_options", "input", "instructions"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens"}
    | {"previous_response_id", "conversation", "background", "prompt"}
)
"""The parameters that the harness sets or refuses, whatever a target allows."""
DROPPED = frozenset(
    {"user", "safety_identifier", "metadata", "store", "service_tier", "truncation"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
"""They name people, keep or cut the prompt at the provider, or change its price."""
SHARED = frozenset(
    {"tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "top_logprobs"}
    | {"seed", "frequency_penalty", "presence_penalty", "reasoning", "thinking", "cache_control"}
    | {"top_k", "min_p", "repetition_penalty", "repeat_penalty"}
)
"""Passed on in chat and in Responses."""
_PASSED = SHARED | {"response_format", "stop", "logit_bias", "logprobs", "reasoning_effort"}
_PASSED |= {"verbosity", "include_reasoning", "reasoning_format", "enable_thinking"}
_LETTERS = (string.ascii_letters + " ").encode()


class Kept:
    """What one target said in one conversation, and must be told again. The oldest goes first."""

    def __init__(self) -> None:
        self.values = Latest[tuple[str, str], bytes](MAX_KEPT_BYTES)

    def put(self, kind: str, name: str, value: object) -> None:
        self.values.put((kind, name), stored := orjson.dumps(value), len(stored))

    def get(self, kind: str, name: str) -> Any:
        return orjson.loads(self.values.get((kind, name)) or b"null")


@dataclass(frozen=True)
class ModelRequest:
    """What leaves, in the shape of OpenAI's route whatever the transport."""

    route: Route
    messages: list[Any]
    """Chat's messages, Responses' items or the texts to embed. None is a system message."""
    params: Json
    max_tokens: int = 0
    constraints: str = ""
    system: list[Json] = field(default_factory=list)
    """The text parts of the agent's own system messages."""
    stream: bool = False
    stream_options: Json = field(default_factory=dict)
    kept: Kept = field(default_factory=Kept)
    history: list[Json] | None = None
    """The agent's own items, if a later request may name this one as its previous response."""
    follows: tuple[str, int] | None = None
    """The response that it names, and how many items of `history` are that one's."""
    size: int = 0
    """Of the agent's body, for `aside`."""

    @property
    def instructions(self) -> str:
        texts = self.constraints, *(part["text"] for part in self.system)
        return "\n\n".join(filter(None, texts))

    @property
    def system_content(self) -> str | list[Json]:
        """A string, which every server takes, unless a part has more, such as `cache_control`."""
        if all(part.keys() <= {"type", "text"} for part in self.system):
            return self.instructions
        parts = {"text": self.constraints}, *self.system
        return [part | {"type": "text"} for part in parts if part["text"]]

    @property
    def conversation(self) -> list[Any]:
        """One system message, since some servers keep only the first and others only the last."""
        content = self.system_content
        return (
            [{"role": "system", "content": content}, *self.messages] if content else self.messages
        )

    def parts(self) -> Iterator[Json]:
        for message in self.messages if self.route != "embeddings" else ():
            for content in (message.get("content"), message.get("output")):
                if isinstance(content, list):
                    yield from (part for part in content if isinstance(part, dict))

    def at_most(self, dearest: bool = False) -> Tokens:
        """A ceiling without the model's tokenizer: no token of text is shorter than a byte."""
        written = orjson.dumps([self.conversation, self.params])
        images = sum(IMAGE_TOKENS - len(url) for url in map(image_of, self.parts()) if url)
        size = len(written) + images + TEMPLATE_TOKENS
        cached = size if dearest or b'"cache_control"' in written else 0
        return Tokens(size, self.max_tokens, written=cached, written_for_long=cached)

    def likely_tokens(self) -> int:
        """An estimate of the prompt, or of the longest text to embed."""
        if self.route == "embeddings":
            return max(_likely(one) if isinstance(one, str) else len(one) for one in self.messages)
        prompt = orjson.dumps([self.conversation, self.params.get("tools")]).decode()
        urls = [url for url in map(image_of, self.parts()) if url]
        return _likely(prompt) + sum(LIKELY_IMAGE_TOKENS - _likely(url) for url in urls)

    def tool_results(self, is_first: bool) -> Iterator[tuple[str, str]]:
        """The name and text of each result in this turn, which the user's last message began.

        After a run's first call, so is whatever follows the model's last message: frameworks put
        a tool's images, or a reminder, in a user message after its result.
        """
        messages = self.messages if self.route != "embeddings" else []
        names: Json = {}
        results: list[tuple[int, str, str]] = []
        user = model = -1
        for at, message in enumerate(messages):
            role, kind = message.get("role"), str(message.get("type"))
            if role == "tool" or (self.route == "responses" and kind.endswith("_output")):
                name = names.get(str(message.get("tool_call_id") or message.get("call_id")))
                said = text_of(message.get("content" if role else "output"))
                results.append((at, str(name or message.get("name") or "unknown"), said))
            elif role == "user":
                user = at
            else:
                model, names[str(message.get("call_id"))] = at, message.get("name")
                for call in message.get("tool_calls") or ():
                    names[call["id"]] = (call.get("function") or call["custom"])["name"]
        begins = user if is_first else min(user, model)
        return ((name, said) for at, name, said in results if at > begins)


def _likely(text: str) -> int:
    """Four letters make a token, a digit makes one, and two other bytes do."""
    raw = text.encode()
    others = raw.translate(None, _LETTERS)
    signs = len(others.translate(None, string.digits.encode()))
    return (len(raw) - len(others)) // 4 + len(others) - signs + signs // 2


def image_of(part: Json) -> str | None:
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    return url if isinstance(url, str) else None


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(content: Any) -> str:
    return "".join(part.get("text") or "" for part in as_parts(content) or ())


class Shape(BaseModel):
    """Checks the fields that the harness reads. Any other is left as it is."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def checked(cls, body: Json) -> Self:
        try:
            check_contract(body.get("messages") or body.get("input"))  # they are hashed
            return cls.model_validate(body)
        except DocumentError as error:
            raise Refused("invalid-params", f"the prompt: {error.cause}") from None
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(str(step) for step in first["loc"] if "[" not in str(step))[:200]
            cause = first.get("ctx", {}).get("error") or first["msg"]
            if first["type"] == "model_type":
                cause = "Input should be an object"
            raise Refused("invalid-params", f"{place}: {cause}") from None


_IMAGES = ("image_url", "input_image")


class Part(Shape):
    type: Literal[
        "text",
        "input_text",
        "output_text",
        "reasoning_text",
        "refusal",
        "thinking",
        "redacted_thinking",
        "image_url",
        "input_image",
    ]
    text: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_all_here(cls, part: Any) -> Any:
        """A server would fetch a URL, and an id could name what another caller stored."""
        if not isinstance(part, dict):
            return part
        is_image = part.get("type") in _IMAGES
        if is_image and not DATA_URL.match(image_of(part) or ""):
            raise ValueError("send an image as a base64 data: URL; no server may fetch one")
        for key, value in part.items():
            elsewhere = key.endswith("_url") or key in ("file_id", "uuid")
            if elsewhere and value and not (is_image and key == "image_url"):
                raise ValueError(f"{key[:80]} is not passed on; send text, or an image's data")
        if str(part.get("type")).endswith("text") and part.get("text") is None:
            raise ValueError("a part of this type holds text")
        return part


Content = Annotated[list[Part] | None, BeforeValidator(as_parts)]


class Named(Shape):
    name: str


class _Function(Named):
    parameters: Json | None = None
    arguments: str | None = None


class _Tool(Shape):
    type: Literal["function", "custom"] = "function"
    function: _Function | None = None
    custom: Named | None = None

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"{self.type} is missing")
        return self


class _ToolCall(_Tool):
    id: str


class _Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    """It would name a recording that the provider has kept."""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("a tool message needs a tool_call_id")
        if self.role != "assistant" and self.content is None:
            raise ValueError(f"a {self.role} message needs content")
        return self


class _Request(Shape):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    tools: list[_Tool] | None = Field(None, max_length=MAX_TOOLS)


def passed(body: Json, read: Shape, known: Collection[str], allowed: Collection[str]) -> Json:
    """The parameters that go on. Those of `read` that the harness sets are left out."""
    own = {"model", *GOVERNED.intersection(type(read).model_fields)}
    params = {name: value for name, value in body.items() if name not in own and value is not None}
    if unknown := sorted(params.keys() - DROPPED - {*known, *allowed}):
        cause = f"the parameter {unknown[0][:80]!r} is not passed to this model target"
        remedy = "" if unknown[0] in GOVERNED else ", or add it to allow_params in models.yaml"
        raise Refused("invalid-params", f"{cause}; leave it out{remedy}")
    return {name: value for name, value in params.items() if name in known or name in allowed}


def apart(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """The parts of the system messages, and the other messages."""
    system = [
        part
        for message in messages
        if message.get("role") in SYSTEM_ROLES
        for part in as_parts(message["content"])
    ]
    if any(part.get("text") is None or part["type"] in _IMAGES for part in system):
        raise Refused("invalid-params", "a system message holds only text")
    return system, [message for message in messages if message.get("role") not in SYSTEM_ROLES]


def read(body: Json, allowed: Collection[str], kept: Kept) -> ModelRequest:
    given = _Request.checked(body)
    system, messages = apart(body["messages"])
    return ModelRequest(
        "chat",
        messages,
        passed(body, given, _PASSED, allowed),
        given.max_completion_tokens or given.max_tokens or 0,
        system=system,
        stream=bool(given.stream),
        stream_options=given.stream_options or {},
        kept=kept,
    )
