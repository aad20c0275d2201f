"""One call's reply as it comes in: counted, cleared of secrets, and passed on in OpenAI's shape."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import orjson

from dd_harness import outbound
from dd_harness.clock import uuid7
from dd_harness.errors import Refused
from dd_harness.models.usage import Tokens, count
from dd_harness.scrub import could_begin, scrub
from dd_sdk.documents import Json

Emit = Callable[[Json], None]

_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")
"""The fields of a message that a stream gives in pieces, beside a tool call's arguments."""


class Reply:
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
            raise outbound.TooLarge(self._cap)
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
