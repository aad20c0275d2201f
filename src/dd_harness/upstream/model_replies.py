"""A chat completion as it comes in: counted, cleared of secrets, and otherwise passed on."""

import hashlib
import re
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import orjson

from dd_harness.base import http
from dd_harness.base.clock import uuid7
from dd_harness.base.errors import Refused
from dd_harness.base.room import Share
from dd_harness.base.scrub import could_begin, scrub
from dd_harness.domain.usage import Tokens, count
from dd_harness.upstream.chat import ModelRequest, text_of
from dd_sdk.documents import Json

Emit = Callable[[Json], None]

_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")
"""The fields of a message that a stream gives in pieces, beside a tool call's arguments."""
_BLOCKED = re.compile(r"content_filter|refusal|safety|recitation|prohibited|blocklist|spii", re.I)


class ModelReply:
    """A transport gives it either the `whole` reply or each `piece` of a stream.

    It knows at every moment what has been seen, so a call that ends early is counted too.
    """

    def __init__(self, request: ModelRequest, model: str, cap: int, emit: Emit | None) -> None:
        self.request = request
        self.cap = cap
        self.share: Share | None = None
        """For a reply that comes whole."""
        self.keep_pace: Callable[[], Awaitable[None]] | None = None
        """For a stream: waits while its reader is far behind."""
        self.document: Json = {}
        self.head: Json = {"id": f"chatcmpl-{uuid7()}", "created": int(time.time()), "model": model}
        self.begun = False
        self.finish_reason: str | None = None
        self.refused = False
        """The model declined, or a safety filter stopped it."""
        self.fingerprint: object = None
        self.tokens = Tokens()
        self.attempts = 0
        self.turned_away = 0
        """The attempts on which the model surely did no work."""
        self.secrets: Sequence[str] = ()
        self.text_hash = hashlib.sha256()
        self._size = 0
        self._emit = emit
        self._held: dict[Hashable, tuple[str, Callable[[str], None]]] = {}
        self._usage: Json | None = None
        self._calls = _Calls()
        self._last: Json = {}
        """What came with the finish, or after it."""
        self._last_choice: Json = {}

    def whole(self, completion: Json) -> None:
        completion = scrub(completion, self.secrets)
        self.count(completion.get("usage"))
        if not completion.get("choices") and _is_blocked_prompt(completion):
            completion["choices"] = [{"finish_reason": "content_filter"}]
        choice = completion["choices"][0]
        # A safety filter may give its reason, and no message.
        said = choice.get("message") or {} if choice.get("finish_reason") else choice["message"]
        message = {"role": "assistant", "content": None, **said}
        choice = {**choice, "index": 0, "finish_reason": choice.get("finish_reason") or "stop"}
        if self._emit:  # a server may answer at once, though a stream was asked for
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [{**call, "index": i} for i, call in enumerate(calls)]
            choice.pop("message", None)
            return self.piece({**completion, "choices": [{**choice, "delta": message}]})
        self._take(completion, choice, message)
        self.text_hash.update(text_of(message["content"]).encode())
        choices = [{**choice, "message": message}]
        self.document = {**completion, **self.head, "choices": choices, "object": "chat.completion"}
        orjson.dumps(self.document)  # what cannot be sent on is nonsense
        return None

    def piece(self, chunk: Json) -> None:
        if not self._emit:
            raise Refused("model-error", "it streams, which was not asked for")
        chunk = scrub(chunk, self.secrets)
        self.count(chunk.pop("usage", None) or (chunk.get("x_groq") or {}).get("usage"))
        choices = chunk.pop("choices", None)
        if not choices and _is_blocked_prompt(chunk):
            choices = [{"finish_reason": "content_filter"}]
        if not choices:
            self._last |= chunk
            return
        choice = choices[0]
        delta = choice.pop("delta", None) or {}
        if not self.begun:
            delta["role"] = "assistant"
        self._take(chunk, choice, delta)
        self._sift_delta(delta)
        if delta or not self.finish_reason:
            self._send(delta, choice | {"finish_reason": None}, chunk)
        else:
            self._last, self._last_choice = self._last | chunk, self._last_choice | choice

    def count(self, usage: object) -> None:
        if not isinstance(usage, dict):
            return
        read = count(usage.get("prompt_tokens", usage.get("input_tokens")))
        said = count(usage.get("completion_tokens", usage.get("output_tokens")))
        if not read:  # no prompt is empty, so this server fills in 0 for what it does not count
            read, said = None, said or None
        if read and said is not None:
            # Gemini leaves the tokens of its reasoning out of all but the total.
            said = max(said, (count(usage.get("total_tokens")) or 0) - read)
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        known = usage | details if isinstance(details, dict) else usage

        def part(limit: int, *names: str) -> int:
            return min(max(count(known.get(name)) or 0 for name in names), limit)

        cached = part(read or 0, "cached_tokens", "prompt_cache_hit_tokens")
        written = part((read or 0) - cached, "cache_write_tokens", "cache_creation_input_tokens")
        for_long = part(written, "cache_write_1h_tokens")
        self.tokens, self._usage = Tokens(read, said, cached, written, for_long), usage

    def end(self) -> None:
        """End a stream. Its finish waited for the usage: many clients hang up on seeing it."""
        if not self._emit:
            return
        self._release(lambda _: True)
        self._send(
            {}, self._last_choice | {"finish_reason": self.finish_reason or "stop"}, self._last
        )
        if self.request.stream_options.get("include_usage") and self._usage:
            self._emit(self._chunk([]) | {"usage": self._usage})

    def _take(self, document: Json, choice: Json, said: Json) -> None:
        self._begin(document, len(orjson.dumps(said)))
        if reason := choice.get("finish_reason"):
            if reason == "error":
                raise Refused("model-error", "it reports an error in place of a finish")
            self.finish_reason = str(reason)[:64]
        self.refused |= bool(said.get("refusal") or (reason and _BLOCKED.search(str(reason))))

    def _begin(self, document: Json, size: int) -> None:
        self._size += size
        if self._size > self.cap:
            raise http.TooLarge(self.cap)
        if not self.begun:
            named = {name: document.get(name) for name in ("id", "model")}
            self.head |= {k: v[:256] for k, v in named.items() if v and isinstance(v, str)}
            self.head["created"] = document.get("created") or self.head["created"]
            self.fingerprint = document.get("system_fingerprint")
        self.begun = True

    def _sift_delta(self, delta: Json) -> None:
        for name in _TEXTS:
            if isinstance(delta.get(name), str):
                delta[name] = self._sift(name, delta[name], partial(self._send_text, name))
        for detail in delta.get("reasoning_details") or ():
            for name in detail.keys() & {"text", "summary"}:
                place = {key: detail[key] for key in ("type", "index") if key in detail}
                rest = partial(self._send_detail, place, name)
                detail[name] = detail[name] and self._sift((name, str(place)), detail[name], rest)
        for call in delta.get("tool_calls") or ():
            index, function = self._calls.number(call), call.get("function") or {}
            if function.get("arguments"):
                rest = partial(self._send_arguments, index)
                function["arguments"] = self._sift(index, function["arguments"], rest)

    def _sift(self, channel: Hashable, text: str, send_rest: Callable[[str], None]) -> str:
        """A secret may be split over pieces, so what could begin one waits for the next piece."""
        if not self.secrets:
            return text
        text = str(scrub(self._held.pop(channel, ("",))[0] + text, self.secrets))
        if (cut := min(could_begin(secret, text) for secret in self.secrets)) < len(text):
            self._held[channel] = text[cut:], send_rest
        return text[:cut]

    def _release(self, has_ended: Callable[[Hashable], bool]) -> None:
        for channel in list(filter(has_ended, self._held)):
            text, send = self._held.pop(channel)
            send(text)

    def _send_text(self, name: str, text: str) -> None:
        self._send({name: text})

    def _send_detail(self, place: Json, name: str, text: str) -> None:
        self._send({"reasoning_details": [place | {name: text}]})

    def _send_arguments(self, index: int, text: str) -> None:
        self._send({"tool_calls": [{"index": index, "function": {"arguments": text}}]})

    def _send(self, delta: Json, choice: Json | None = None, chunk: Json | None = None) -> None:
        assert self._emit
        self.text_hash.update(text_of(delta.get("content")).encode())
        choice = {"finish_reason": None, **(choice or {}), "index": 0, "delta": delta}
        self._emit((chunk or {}) | self._chunk([choice]))

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self.head, "object": "chat.completion.chunk", "choices": choices}


def _is_blocked_prompt(document: Json) -> bool:
    feedback = document.get("promptFeedback") or document.get("prompt_feedback") or {}
    return bool(feedback.get("blockReason") or feedback.get("block_reason"))


class _Calls:
    """Numbers a stream's tool calls, which clients join by `index`.

    Some servers give no index, or 0 for every call, and some give no id.
    """

    def __init__(self) -> None:
        self._ids: list[object] = []
        self._names: list[object] = []
        self._by_index: dict[object, int] = {}
        self._by_id: dict[object, int] = {}
        self._closed: dict[int, bool] = {}
        """Whether a call's arguments so far could be whole."""

    def number(self, call: Json) -> int:
        index, given, function = call.get("index"), call.get("id"), call.get("function") or {}
        if isinstance(arguments := function.get("arguments") or "", dict):
            arguments = function["arguments"] = orjson.dumps(arguments).decode()
        at = self._by_index.get(index)
        if index is None:
            at = self._by_id.get(given, len(self._ids) - 1 if self._ids else None)
        if at is not None and function.get("name"):
            another = given != self._ids[at] if given else index is None
            if another or (self._closed.get(at) and arguments.startswith("{")):
                at = None
        if at is None:
            at = len(self._ids)
            self._ids.append(given)
            self._names.append(function.get("name"))
            call["id"] = given if given and given not in self._by_id else f"call_{uuid7()}"
            call["type"] = call.get("type") or "function"
            self._by_id[call["id"]] = at
        else:
            call.pop("id", None)  # a client would join a repeated id, or name, to the first
            if function.get("name") == self._names[at]:
                function.pop("name", None)
        if arguments.strip():
            self._closed[at] = arguments.rstrip().endswith("}")
        call["index"] = self._by_index[index] = at
        return at


@contextmanager
def as_nonsense(what: str = "a chat completion") -> Iterator[None]:
    """Around code that takes a reply's shape for granted. The error quotes none of the reply."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Refused("model-error", f"its reply is not {what}") from None
