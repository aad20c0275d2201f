"""A chat completion: the request that may leave, and the reply as it comes in.

Only known fields pass. Servers have others that replace the chat template, lift the token limit
or fetch a URL, and any of those would get round the deployment.
"""

import hashlib
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dd_harness.base import http
from dd_harness.base.clock import uuid7
from dd_harness.base.errors import Refused
from dd_harness.base.scrub import could_begin, scrub
from dd_harness.domain.usage import Tokens, count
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


Emit = Callable[[Json], None]

_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")
"""The fields of a message that a stream gives in pieces, beside a tool call's arguments."""


class ModelReply:
    """A transport gives it either the `whole` completion or each `piece` of a stream.

    It knows at every moment what has been seen, so a call that ends early is counted too.
    """

    def __init__(self, model: str, cap: int, emit: Emit | None = None) -> None:
        self.completion: Json = {}
        self.head: Json = {"id": f"chatcmpl-{uuid7()}", "created": int(time.time()), "model": model}
        self.begun = False
        self.finish_reason: str | None = None
        self.tokens = Tokens()
        self.attempts = 0
        self.turned_away = 0
        """The attempts on which the model surely did no work."""
        self.secrets: Sequence[str] = ()
        self.text_hash = hashlib.sha256()
        self._cap = cap
        self._size = 0
        self._emit = emit
        self._held: dict[str | int, str] = {}
        self._usage: Json | None = None

    def whole(self, completion: Json) -> None:
        completion = scrub(completion, self.secrets)
        self.count(completion.get("usage"))
        choice = completion["choices"][0]
        message = {"role": "assistant", "content": None, **choice["message"]}
        choice = {**choice, "index": 0, "finish_reason": choice.get("finish_reason") or "stop"}
        if self._emit:  # a server may answer at once, though a stream was asked for
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [{**call, "index": i} for i, call in enumerate(calls)]
            delta = {"delta": message, "finish_reason": choice["finish_reason"]}
            return self.piece({**completion, "choices": [delta]})
        self._take(completion, choice, message)
        self.text_hash.update((message["content"] or "").encode())
        choices = [{**choice, "message": message}]
        self.completion = {**completion, **self.head, "choices": choices}
        self.completion["object"] = "chat.completion"
        orjson.dumps(self.completion)  # what cannot be sent on is nonsense
        return None

    def piece(self, chunk: Json) -> None:
        if not self._emit:
            raise Refused("model-error", "it streams, which was not asked for")
        chunk = scrub(chunk, self.secrets)
        self.count(chunk.get("usage"))
        for choice in (chunk.get("choices") or [])[:1]:
            delta = choice.get("delta") or {}
            if not self.begun:
                delta = {**delta, "role": "assistant"}
            self._take(chunk, choice, delta)
            for field in _TEXTS:
                if delta.get(field):
                    delta[field] = self._sift(field, delta[field])
            for position, call in enumerate(delta.get("tool_calls") or ()):
                index, function = call.setdefault("index", position), call.get("function") or {}
                if function.get("arguments"):
                    function["arguments"] = self._sift(int(index), function["arguments"])
            if delta:
                self._send(delta, logprobs=choice.get("logprobs"))

    def count(self, usage: object) -> None:
        if not isinstance(usage, dict):
            return
        read, written = count(usage.get("prompt_tokens")), count(usage.get("completion_tokens"))
        if not read:  # no prompt is empty, so this server fills in 0 for what it does not count
            read, written = None, written or None
        if read and written is not None:
            # Gemini leaves the tokens of its reasoning out of all but the total.
            written = max(written, (count(usage.get("total_tokens")) or 0) - read)
        details = usage.get("prompt_tokens_details")
        cached = count(details.get("cached_tokens")) if isinstance(details, dict) else None
        self.tokens, self._usage = Tokens(read, written, min(cached or 0, read or 0)), usage

    def end(self, include_usage: bool) -> None:
        """End a stream. Its finish waited for the usage: many clients hang up on seeing it."""
        if not self._emit:
            return
        for channel, text in self._held.items():
            if text and isinstance(channel, str):
                self._send({channel: text})
            elif text:
                self._send({"tool_calls": [{"index": channel, "function": {"arguments": text}}]})
        self._send({}, finish_reason=self.finish_reason or "stop")
        if include_usage and self._usage:
            self._emit(self._chunk([]) | {"usage": self._usage})

    def _take(self, document: Json, choice: Json, said: Json) -> None:
        self._size += len(orjson.dumps(said))
        if self._size > self._cap:
            raise http.TooLarge(self._cap)
        if not self.begun:
            named = {name: document.get(name) for name in ("id", "model")}
            self.head |= {k: v[:256] for k, v in named.items() if v and isinstance(v, str)}
        self.begun = True
        if reason := choice.get("finish_reason"):
            self.finish_reason = str(reason)[:64]

    def _sift(self, channel: str | int, text: str) -> str:
        """A secret may be split over pieces, so what could begin one waits for the next piece."""
        text = str(scrub(self._held.pop(channel, "") + text, self.secrets))
        cut = min((could_begin(secret, text) for secret in self.secrets), default=len(text))
        self._held[channel] = text[cut:]
        return text[:cut]

    def _send(self, delta: Json, **more: object) -> None:
        assert self._emit
        self.text_hash.update((delta.get("content") or "").encode())
        self._emit(self._chunk([{"index": 0, "delta": delta, "finish_reason": None, **more}]))

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self.head, "object": "chat.completion.chunk", "choices": choices}


@contextmanager
def as_nonsense() -> Iterator[None]:
    """Around code that takes a reply's shape for granted. The error quotes none of the reply."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Refused("model-error", "its reply is not a chat completion") from None
