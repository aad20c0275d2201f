"""The ways to call a model: OpenAI's API, Anthropic's, or a Python function."""

import asyncio
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import orjson

from dd_harness.base import http
from dd_harness.base.config import Mistake
from dd_harness.base.errors import Refused
from dd_harness.base.retry import LOST, REFUSED, Retry, retry_after
from dd_harness.base.scrub import scrub
from dd_harness.domain.usage import count
from dd_harness.upstream.chat import DATA_URL, ChatRequest, ModelReply, as_nonsense
from dd_harness.upstream.credentials import Credentials
from dd_harness.upstream.models_file import TargetEntry
from dd_sdk.documents import Json

FIRST_WAIT_S = 0.25
FRAMING = 16
"""How many times its reply's cap a stream may take on the wire, where each token has a frame."""
MAX_ERROR_BYTES = 2**16
MAX_EXCERPT = 300

_OVERLOADED = 529
"""Anthropic's."""
_OF_A_SECRET = 8
"""Characters in a row that make a provider's message too like a secret to repeat."""


@dataclass(frozen=True)
class Api:
    """How one family of servers is spoken to."""

    path: str
    headers: Mapping[str, str]
    body: Callable[[TargetEntry, ChatRequest], Json]
    completion: Callable[[Json], Json]
    """Turns its whole reply into OpenAI's."""
    chunks: Callable[[], Callable[[Json], Json]]
    """Makes, for one stream, what turns each of its events into OpenAI's."""


class _Passing(Refused):
    """A failure that another attempt may not meet."""

    def __init__(self, slug: str, detail: str, wait_s: float | None = None) -> None:
        super().__init__(slug, detail)
        self.wait_s = wait_s


class Endpoint:
    def __init__(self, entry: TargetEntry, api: Api) -> None:
        self._entry = entry
        self._api = api
        base = urlsplit(entry.url or "")
        path = base.path.rstrip("/").removesuffix(api.path)  # people give either
        if api.path.startswith("/v1/"):
            path = path.removesuffix("/v1")
        self._url = base._replace(path=path + api.path).geturl()
        tls = entry.tls.context() if entry.tls else None
        self._client = http.Client(tls, proxied=entry.boundary == "external")
        self._credentials = Credentials(entry.credentials, entry.tls)
        self._retry = Retry(attempts=entry.retries + 1, first_wait_s=FIRST_WAIT_S)

    async def ask(self, request: ChatRequest, reply: ModelReply, deadline: float) -> None:
        body = orjson.dumps(self._api.body(self._entry, request))
        while True:
            try:
                return await self._attempt(body, reply)
            except _Passing as failure:
                # What the agent has been sent cannot be taken back.
                again = not reply.begun
                if not (again and await self._retry.wait(reply.attempts, deadline, failure.wait_s)):
                    raise

    async def close(self) -> None:
        await self._credentials.close()
        await self._client.aclose()

    async def _attempt(self, body: bytes, reply: ModelReply) -> None:
        reply.attempts += 1
        try:
            async with asyncio.timeout(self._entry.attempt_timeout_s) as to_begin:
                own = await self._credentials.headers()
                reply.secrets = self._credentials.secrets
                headers = {"Content-Type": "application/json", **self._api.headers, **own}
                async with self._client.exchange("POST", self._url, headers, body) as got:
                    to_begin.reschedule(None)
                    if got.status_code == 401:  # for the next call
                        with suppress(http.NoCredentials):
                            await self._credentials.renewed(own)
                    if not got.is_success:
                        raise await self._refusal(got, reply)
                    with as_nonsense():
                        await self._read(got, reply)
        except http.NoCredentials as error:
            reply.turned_away += 1
            if error.wait_s is None:
                raise Refused("model-error", "could not get an access token; check auth") from None
            raise _Passing("model-unavailable", "its issuer is down", error.wait_s) from None
        except http.Compressed as error:
            raise Refused("model-error", str(error)) from None
        except http.NETWORK_ERRORS as error:
            reply.turned_away += http.never_sent(error)
            late = isinstance(error, TimeoutError)
            cause = scrub(http.describe(error), reply.secrets)
            raise _Passing("model-timeout" if late else "model-unavailable", cause) from None

    async def _read(self, got: http.Response, reply: ModelReply) -> None:
        cap = self._entry.max_reply_bytes
        if not got.headers.get("content-type", "").lower().startswith("text/event-stream"):
            document = _unless_error(await http.read(got, cap), reply)
            return reply.whole(self._api.completion(document))
        translate, done = self._api.chunks(), False
        async with aclosing(http.sse_data(got, cap * FRAMING)) as events:
            async for data in events:
                if done := data.strip() == b"[DONE]":
                    break
                reply.piece(translate(_unless_error(data, reply)))
        if not (reply.finish_reason or (done and reply.begun)):
            raise Refused("model-error", "its stream ended before its answer did")
        return None

    async def _refusal(self, got: http.Response, reply: ModelReply) -> Refused:
        status = got.status_code
        reply.turned_away += status < 500 or status in (*REFUSED, _OVERLOADED)
        cause = f"it answers HTTP {status}"
        if status in REFUSED | LOST:
            slug = "model-timeout" if status == 504 else "model-unavailable"
            return _Passing(slug, cause, retry_after(got.headers))
        if status < 400:
            return Refused("model-error", f"{cause}; redirects are not followed, so correct url")
        if status in (401, 403):  # the message would be about the key
            return Refused("model-error", f"{cause}; check its key in models.yaml")
        said = None
        with suppress(http.TooLarge, orjson.JSONDecodeError, *http.NETWORK_ERRORS):
            said = orjson.loads(await http.read(got, MAX_ERROR_BYTES))
        slug = "model-unavailable" if status == _OVERLOADED else "model-error"
        slug = "invalid-params" if status in (400, 413, 422) else slug
        return Refused(slug, cause, _excerpt(said, reply))


def _unless_error(raw: bytes, reply: ModelReply) -> Json:
    document: Json = orjson.loads(raw)
    if document.get("error"):
        raise Refused("model-error", "it reports an error", _excerpt(document, reply))
    return document


def _excerpt(said: Any, reply: ModelReply) -> Json:
    """The provider's own message. It may quote the prompt, so it is for the agent alone."""
    said = said[0] if said and isinstance(said, list) else said
    for key in ("error", "message", "detail"):
        said = said.get(key, said) if isinstance(said, dict) else said
    text = scrub(said, reply.secrets)[:MAX_EXCERPT] if isinstance(said, str) else ""
    runs = {text[at : at + _OF_A_SECRET] for at in range(len(text) - _OF_A_SECRET + 1)}
    shortened = any(run in secret for run in runs for secret in reply.secrets)
    return {"said": text} if text and not shortened else {}


def body(entry: TargetEntry, request: ChatRequest) -> Json:
    sent = {**request.params, "model": entry.model or entry.name, "messages": request.conversation}
    sent[entry.max_tokens_field] = request.max_tokens
    if request.stream:
        sent |= {"stream": True, "stream_options": {"include_usage": True}}
    return sent


OPENAI = Api("/chat/completions", {}, body, completion=dict, chunks=lambda: dict)


_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_FINISHES = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
"""Every other reason is `stop`."""
_HINTS = {"temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "verbosity"}
"""The API does not take them, and an answer without them is still what was asked for."""


def _body(entry: TargetEntry, request: ChatRequest) -> Json:
    dropped = _HINTS.difference(entry.allow_params)
    params = {name: value for name, value in request.params.items() if name not in dropped}
    body: Json = {"model": entry.model, "max_tokens": request.max_tokens}
    body |= {"messages": _turns(request.messages), **_tools(params), **_output(params)}
    if request.system:
        body["system"] = request.system
    if request.stream:
        body["stream"] = True
    if stop := params.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    for name in ("logprobs", "top_logprobs", "logit_bias"):
        if params.pop(name, None):
            raise Refused("invalid-params", f"Anthropic's API has no {name}; leave it out")
    return params | body


def _turns(messages: list[Json]) -> list[Json]:
    """Tool results are the user's, and the results of one turn's calls must share a turn."""
    turns: list[Json] = []
    for message in messages:
        blocks = _blocks(message["content"])
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            blocks = [result | ({"content": blocks} if blocks else {})]
        blocks += map(_tool_use, message.get("tool_calls", ()))
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _blocks(content: str | list[Json]) -> list[Json]:
    blocks: list[Json] = []
    parts: list[Json] = [{"text": content}] if isinstance(content, str) else content
    for part in parts:
        if part.get("text"):  # an empty text block is an error there
            blocks.append({"type": "text", "text": part["text"]})
        elif inline := DATA_URL.match(url := part.get("image_url", {}).get("url", "")):
            source = {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
            blocks.append({"type": "image", "source": source})
    return blocks


def _tool_use(call: Json) -> Json:
    try:
        given = orjson.loads(call["function"]["arguments"] or "{}")
    except orjson.JSONDecodeError:
        given = None
    if not isinstance(given, dict):
        raise Refused("invalid-params", "a tool call's arguments are not a JSON object")
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": given}


def _tools(params: Json) -> Json:
    """Takes the parameters about tools out of `params`."""
    tools = [dict(tool["function"]) for tool in params.pop("tools", ())]
    asked, parallel = params.pop("tool_choice", "auto"), params.pop("parallel_tool_calls", True)
    for tool in tools:
        tool["input_schema"] = {"type": "object", **tool.pop("parameters", {})}
    choice: Json
    if isinstance(asked, str):
        choice = {"type": _CHOICES[asked]}
    else:
        choice = {"type": "tool", "name": asked["function"]["name"]}
    if not parallel and asked != "none":
        choice["disable_parallel_tool_use"] = True
    return {"tools": tools, "tool_choice": choice} if tools else {}


def _output(params: Json) -> Json:
    """Takes the parameters about the answer's form out of `params`."""
    config: Json = {}
    wanted = params.pop("response_format", {"type": "text"})
    if wanted["type"] == "json_object":
        raise Refused("invalid-params", "Anthropic's API has no json_object; give a json_schema")
    if wanted["type"] == "json_schema":
        config["format"] = {"type": "json_schema", "schema": wanted["json_schema"]["schema"]}
    if effort := params.pop("reasoning_effort", None):
        config["effort"] = "low" if effort in ("none", "minimal") else effort
    return {"output_config": config} if config else {}


def _completion(message: Json) -> Json:
    blocks = message["content"]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    said: Json = {"role": "assistant", "content": text or None}
    uses = [block for block in blocks if block["type"] == "tool_use"]
    if uses:
        said["tool_calls"] = [_tool_call(use, orjson.dumps(use["input"]).decode()) for use in uses]
    choice = {"message": said, "finish_reason": _FINISHES.get(message["stop_reason"], "stop")}
    return {**_named(message), "choices": [choice], "usage": _usage(message.get("usage") or {})}


def _named(message: Json) -> Json:
    return {"id": message.get("id"), "model": message.get("model")}


def _tool_call(use: Json, arguments: str) -> Json:
    function = {"name": use["name"], "arguments": arguments}
    return {"id": use["id"], "type": "function", "function": function}


def _usage(usage: Json) -> Json | None:
    """Anthropic's `input_tokens` leaves out those that went into its cache or came from it."""
    fresh, written = count(usage.get("input_tokens")), count(usage.get("output_tokens"))
    if fresh is None:
        return None
    cached = count(usage.get("cache_read_input_tokens")) or 0
    read = fresh + cached + (count(usage.get("cache_creation_input_tokens")) or 0)
    counted = {"prompt_tokens": read, "prompt_tokens_details": {"cached_tokens": cached}}
    if written is None:
        return counted
    return counted | {"completion_tokens": written, "total_tokens": read + written}


class _Stream:
    def __init__(self) -> None:
        self._usage: Json = {}
        self._calls: dict[int, int] = {}
        """The number of each tool call, by the index of its block."""
        self._without_arguments: set[int] = set()

    def __call__(self, event: Json) -> Json:
        kind = event["type"]
        if kind == "message_start":
            # Its output_tokens is only what had been written so far.
            self._usage = {**(event["message"].get("usage") or {}), "output_tokens": None}
            return _chunk({"content": ""}) | _named(event["message"]) | self._counted({})
        if kind == "message_delta":
            reason = event["delta"].get("stop_reason")
            finish = reason and _FINISHES.get(reason, "stop")
            return _chunk({}, finish_reason=finish) | self._counted(event.get("usage") or {})
        if kind.startswith("content_block_"):
            return self._of_block(event["index"], event.get("content_block") or event.get("delta"))
        return {}

    def _counted(self, usage: Json) -> Json:
        self._usage |= {name: value for name, value in usage.items() if value is not None}
        return {"usage": _usage(self._usage)}

    def _of_block(self, index: int, part: Json | None) -> Json:
        if part is None:  # the block's end
            return self._arguments(index, "{}") if index in self._without_arguments else {}
        if part["type"] == "tool_use":
            self._calls[index] = len(self._calls)
            self._without_arguments.add(index)
            return _chunk({"tool_calls": [{"index": self._calls[index], **_tool_call(part, "")}]})
        if part.get("partial_json") and index in self._calls:
            return self._arguments(index, part["partial_json"])
        return _chunk({"content": part["text"]}) if part.get("text") else {}

    def _arguments(self, index: int, text: str) -> Json:
        self._without_arguments.discard(index)
        call = {"index": self._calls[index], "function": {"arguments": text}}
        return _chunk({"tool_calls": [call]})


def _chunk(delta: Json, **more: Any) -> Json:
    return {"choices": [{"delta": delta, **more}]}


ANTHROPIC = Api("/v1/messages", {"anthropic-version": "2023-06-01"}, _body, _completion, _Stream)


THREADS = 4
"""Its own, so that a function which hangs takes none that the ledger needs."""

_END = object()


class Function:
    def __init__(self, entry: TargetEntry, folder: Path) -> None:
        self._entry = entry
        self._function = _load(entry.callable or "", folder)
        self._threads = ThreadPoolExecutor(THREADS, f"model-{entry.name}")

    async def ask(self, request: ChatRequest, reply: ModelReply, deadline: float) -> None:
        reply.attempts += 1
        texts, size, cap = [], 0, self._entry.max_reply_bytes
        async with aclosing(self._output(deepcopy(body(self._entry, request)))) as given:
            async for item in given:
                with as_nonsense():
                    if isinstance(item, dict):
                        return reply.whole(item)
                    if (size := size + len(item.encode()) + 1) > cap:
                        raise http.TooLarge(cap)
                    if request.stream:
                        reply.piece({"choices": [{"delta": {"content": item}}]})
                    else:
                        texts.append(item)
        if not reply.begun:
            reply.whole({"choices": [{"message": {"content": "".join(texts)}}]})
        return None

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _output(self, body: Json) -> AsyncGenerator[Any, None]:
        in_thread = asyncio.get_running_loop().run_in_executor
        try:
            result = await in_thread(self._threads, self._function, body)
            if inspect.isawaitable(result):
                result = await result
            if isinstance(result, AsyncGenerator):
                async with aclosing(result):
                    async for item in result:
                        yield item
                        await asyncio.sleep(0)  # so that the deadline can end one that never waits
            elif isinstance(result, Iterator):
                while (item := await in_thread(self._threads, next, result, _END)) is not _END:
                    yield item
            else:
                yield result
        except (Exception, SystemExit) as error:
            # Its message may hold a key of the function's own, which nothing here could remove.
            raise Refused("model-error", f"it raised {type(error).__name__}") from None


def _load(reference: str, folder: Path) -> Callable[[Json], Any]:
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise Mistake(f"callable is {reference!r}; write file.py:function or module:function")
    try:
        if place.endswith(".py"):
            found = getattr(_module(folder / place), name)
        else:
            found = pkgutil.resolve_name(reference)
    except Exception as error:
        raise Mistake(f"{reference} cannot be loaded ({type(error).__name__}: {error})") from None
    if not callable(found):
        raise Mistake(f"{reference} is not callable; name a function")
    function: Callable[[Json], Any] = found
    return function


def _module(path: Path) -> object:
    spec = importlib.util.spec_from_file_location(f"_dd_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
