"""The ways to call a model: OpenAI's API, Anthropic's, or a Python function."""

import asyncio
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import orjson

from dd_harness.base import http
from dd_harness.base.config import Mistake
from dd_harness.base.errors import Refused
from dd_harness.base.retry import LOST, REFUSED, Retry, retry_after
from dd_harness.base.room import aside
from dd_harness.base.scrub import scrub
from dd_harness.upstream import anthropic, responses
from dd_harness.upstream.chat import ModelRequest
from dd_harness.upstream.credentials import Credentials
from dd_harness.upstream.model_replies import ModelReply, as_nonsense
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
_PLACEHOLDER = re.compile(r"[A-Za-z_-]{1,11}|.{1,3}")
"""A key such as `ollama` or `EMPTY`, which is a word in many an answer and no secret."""
_ABOUT_THE_KEY = re.compile(
    rb"api[ _-]?key[ _](not valid|invalid|expired)|(invalid|incorrect|valid)[ _](x-)?api[ _-]?key",
    re.IGNORECASE,
)
"""Gemini and xAI answer a bad key with 400."""
_PATHS = {"chat": "/chat/completions", "responses": "/responses", "embeddings": "/embeddings"}
_REPLIES = {"chat": "a chat completion", "responses": "a response", "embeddings": "embeddings"}


class _Lacks(Exception):
    """The server has no Responses route or no `stream_options`, and can be asked without."""


class _Passing(Refused):
    """A failure that another attempt may not meet."""

    def __init__(
        self, slug: str, detail: str, wait_s: float | None = None, said: Json | None = None
    ) -> None:
        super().__init__(slug, detail, said or {})
        self.wait_s = wait_s


class Endpoint:
    def __init__(self, entry: TargetEntry) -> None:
        self._entry = entry
        self._is_anthropic = entry.transport == "anthropic"
        self._paths = {"chat": anthropic.PATH} if self._is_anthropic else _PATHS
        base = urlsplit(entry.url or "")
        path = base.path.rstrip("/")
        for route in self._paths.values():
            path = path.removesuffix(route)  # people give either
        if self._is_anthropic:
            path = path.removesuffix("/v1")
        self._urls = {r: base._replace(path=path + p).geturl() for r, p in self._paths.items()}
        tls = entry.tls.context() if entry.tls else None
        self._client = http.Client(tls, proxied=entry.boundary == "external")
        self._credentials = Credentials(entry.credentials, entry.tls)
        self._retry = Retry(attempts=entry.retries + 1, first_wait_s=FIRST_WAIT_S)
        self._lacks = {"responses"} if self._is_anthropic else set()

    async def ask(self, request: ModelRequest, reply: ModelReply, deadline: float) -> None:
        lacks, failures = set(self._lacks), 0
        while True:
            try:
                await self._attempt(*self._put(request, reply, lacks), reply)
                self._lacks |= lacks  # only now is it sure that nothing else was wrong
                return
            except _Lacks as lacking:
                lacks.update(lacking.args)
            except _Passing as failure:
                failures += 1
                # What the agent has been sent cannot be taken back.
                if reply.begun or not await self._retry.wait(failures, deadline, failure.wait_s):
                    raise

    async def close(self) -> None:
        await self._credentials.close()
        await self._client.aclose()

    def _put(self, request: ModelRequest, reply: ModelReply, lacks: set[str]) -> tuple[str, Json]:
        """The route to take, and the body for it."""
        entry = self._entry
        with _as_malformed():
            if isinstance(reply, responses.ResponsesReply):
                reply.native = "responses" not in lacks
                if reply.native:
                    return "responses", responses.body(str(entry.model), request)
                request = responses.as_chat(request)
            if request.route == "embeddings":
                sent = request.params | {"model": entry.model, "input": request.messages}
            else:
                sent = (anthropic.body if self._is_anthropic else body)(entry, request)
        if "stream_options" in lacks:
            sent.pop("stream_options", None)
        return request.route, sent

    async def _attempt(self, route: str, sent: Json, reply: ModelReply) -> None:
        reply.attempts += 1
        try:
            async with asyncio.timeout(self._entry.attempt_timeout_s) as to_begin:
                own, known = await self._credentials.headers(), self._credentials.secrets
                reply.secrets = [secret for secret in known if not _PLACEHOLDER.fullmatch(secret)]
                headers = {"Content-Type": "application/json", **own}
                headers |= anthropic.HEADERS if self._is_anthropic else {}
                url, raw = self._urls[route], await aside(reply.request.size, orjson.dumps, sent)
                async with self._client.exchange("POST", url, headers, raw) as got:
                    to_begin.reschedule(None)
                    if not got.is_success:
                        raise await self._refusal(got, route, sent, own, reply)
                    with as_nonsense(_REPLIES[route]):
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
        kept, done = reply.request.kept, False
        translate: Callable[[Json], Json]
        if not got.headers.get("content-type", "").lower().startswith("text/event-stream"):
            translate = partial(anthropic.completion, kept) if self._is_anthropic else dict
            whole = await http.read(got, reply.cap, reply.share)
            return reply.whole(translate(await aside(len(whole), _unless_error, whole, reply)))
        translate = anthropic.Stream(kept) if self._is_anthropic else dict
        async with aclosing(http.sse_data(got, reply.cap * FRAMING)) as events:
            async for data in events:
                if done := data.strip() == b"[DONE]":
                    break
                reply.piece(translate(_unless_error(data, reply)))
                if reply.keep_pace:
                    await reply.keep_pace()
        is_chat = not (isinstance(reply, responses.ResponsesReply) and reply.native)
        if not (reply.finish_reason or (done and reply.begun and is_chat)):
            raise Refused("model-error", "its stream ended before its answer did")
        return None

    async def _refusal(
        self, got: http.Response, route: str, sent: Json, own: dict[str, str], reply: ModelReply
    ) -> Exception:
        status, raw, said = got.status_code, b"", None
        reply.turned_away += status < 500 or status in (*REFUSED, _OVERLOADED, 501)
        cause = f"it answers HTTP {status}"
        if status in {*REFUSED, *LOST, _OVERLOADED, 408}:
            slug = "model-timeout" if status in (408, 504) else "model-unavailable"
            return _Passing(slug, cause, retry_after(got.headers))
        if status < 400:
            return Refused("model-error", f"{cause}; redirects are not followed, so correct url")
        with suppress(http.TooLarge, orjson.JSONDecodeError, *http.NETWORK_ERRORS):
            said = orjson.loads(raw := await http.read(got, MAX_ERROR_BYTES))
        if status in (401, 403) or (status == 400 and _ABOUT_THE_KEY.search(raw)):
            with suppress(http.NoCredentials):
                if status != 403:
                    await self._credentials.renewed(own)  # for the next call
            return Refused("model-error", f"{cause}; check its key in models.yaml")
        if route == "responses" and status in (404, 405, 501):
            return _Lacks("responses")
        if status in (400, 422) and "stream_options" in sent and b"stream_options" in raw:
            return _Lacks("stream_options")
        if status == 500:
            return _Passing("model-error", cause, retry_after(got.headers), _excerpt(said, reply))
        slug = "invalid-params" if status in (400, 413, 422) else "model-error"
        return Refused(slug, cause, _excerpt(said, reply))


@contextmanager
def _as_malformed() -> Iterator[None]:
    """Around a translation, which reads fields that a request is otherwise free to pass."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        parts = "its tool calls, tool_choice, output format and reasoning"
        raise Refused(
            "invalid-params", f"the request is not in OpenAI's shape; check {parts}"
        ) from None


def _unless_error(raw: bytes, reply: ModelReply) -> Json:
    document: Json = orjson.loads(raw)
    failed = document["response"] if document.get("type") == "response.failed" else document
    if not (failed is not document or failed.get("error") or failed.get("type") == "error"):
        return document
    reply.count(failed.get("usage"))
    if b'"overloaded_error"' in raw:
        raise _Passing("model-unavailable", "it is overloaded", None, _excerpt(failed, reply))
    raise Refused("model-error", "it reports an error", _excerpt(failed, reply))


def _excerpt(said: Any, reply: ModelReply) -> Json:
    """The provider's own message. It may quote the prompt, so it is for the agent alone."""
    said = said[0] if said and isinstance(said, list) else said
    for key in ("error", "message", "detail"):
        said = said.get(key, said) if isinstance(said, dict) else said
    text = scrub(said, reply.secrets)[:MAX_EXCERPT] if isinstance(said, str) else ""
    runs = {text[at : at + _OF_A_SECRET] for at in range(len(text) - _OF_A_SECRET + 1)}
    shortened = any(run in secret for run in runs for secret in reply.secrets)
    return {"said": text} if text and not shortened else {}


def body(entry: TargetEntry, request: ModelRequest) -> Json:
    sent = {**request.params, "model": entry.model or entry.name, "messages": request.conversation}
    sent[entry.max_tokens_field] = request.max_tokens
    if request.stream:
        sent |= {"stream": True, "stream_options": request.stream_options | {"include_usage": True}}
    return sent


THREADS = 4
"""Its own, so that a function which hangs takes none that the ledger needs."""

_END = object()


class Function:
    def __init__(self, entry: TargetEntry, folder: Path) -> None:
        self._entry = entry
        self._function = _load(entry.callable or "", folder)
        self._threads = ThreadPoolExecutor(THREADS, f"model-{entry.name}")

    async def ask(self, request: ModelRequest, reply: ModelReply, deadline: float) -> None:
        if request.route == "responses":
            with _as_malformed():
                request = responses.as_chat(request)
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
                if reply.keep_pace:
                    await reply.keep_pace()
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
