"""A model behind HTTP: credentials, retries and failures, whichever API it speaks."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import httpx
import orjson

from dd_harness import outbound
from dd_harness.credentials.headers import Credentials
from dd_harness.errors import Refused
from dd_harness.models.options import TargetEntry
from dd_harness.models.reply import Reply, as_nonsense
from dd_harness.models.request import ChatRequest
from dd_harness.retry import LOST, REFUSED, Retry, retry_after
from dd_harness.scrub import scrub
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
        base = httpx.URL(entry.url or "")
        path = base.path.rstrip("/").removesuffix(api.path)  # people give either
        if api.path.startswith("/v1/"):
            path = path.removesuffix("/v1")
        self._url = base.copy_with(path=path + api.path)
        self._pool = outbound.pool(entry.tls.context() if entry.tls else None)
        self._credentials = Credentials(entry.credentials, entry.tls)
        self._retry = Retry(attempts=entry.retries + 1, first_wait_s=FIRST_WAIT_S)

    async def ask(self, request: ChatRequest, reply: Reply, deadline: float) -> None:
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
        await self._pool.aclose()

    async def _attempt(self, body: bytes, reply: Reply) -> None:
        reply.attempts += 1
        try:
            async with asyncio.timeout(self._entry.attempt_timeout_s) as to_begin:
                own = await self._credentials.headers()
                reply.secrets = self._credentials.secrets
                headers = {"Content-Type": "application/json", **self._api.headers, **own}
                async with outbound.exchange(self._pool, "POST", self._url, headers, body) as got:
                    to_begin.reschedule(None)
                    if got.status_code == 401:  # for the next call
                        with suppress(outbound.NoCredentials):
                            await self._credentials.renewed(own)
                    if not got.is_success:
                        raise await self._refusal(got, reply)
                    with as_nonsense():
                        await self._read(got, reply)
        except outbound.NoCredentials as error:
            reply.turned_away += 1
            if error.wait_s is None:
                raise Refused("model-error", "no access token was to be had; check auth") from None
            raise _Passing("model-unavailable", "its issuer is down", error.wait_s) from None
        except httpx.DecodingError as error:
            raise Refused("model-error", str(error)) from None
        except outbound.NETWORK_ERRORS as error:
            reply.turned_away += outbound.never_sent(error)
            late = isinstance(error, TimeoutError | httpx.TimeoutException)
            cause = scrub(outbound.describe(error), reply.secrets)
            raise _Passing("model-timeout" if late else "model-unavailable", cause) from None

    async def _read(self, got: outbound.Response, reply: Reply) -> None:
        cap = self._entry.max_reply_bytes
        if not got.headers.get("content-type", "").lower().startswith("text/event-stream"):
            document = _unless_error(await outbound.read(got, cap), reply)
            return reply.whole(self._api.completion(document))
        translate, done = self._api.chunks(), False
        async with aclosing(outbound.sse_data(got, cap * FRAMING)) as events:
            async for data in events:
                if done := data.strip() == b"[DONE]":
                    break
                reply.piece(translate(_unless_error(data, reply)))
        if not (reply.finish_reason or (done and reply.begun)):
            raise Refused("model-error", "its stream ended before its answer did")
        return None

    async def _refusal(self, got: outbound.Response, reply: Reply) -> Refused:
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
        with suppress(outbound.TooLarge, orjson.JSONDecodeError, *outbound.NETWORK_ERRORS):
            said = orjson.loads(await outbound.read(got, MAX_ERROR_BYTES))
        slug = "model-unavailable" if status == _OVERLOADED else "model-error"
        slug = "invalid-params" if status in (400, 413, 422) else slug
        return Refused(slug, cause, _excerpt(said, reply))


def _unless_error(raw: bytes, reply: Reply) -> Json:
    document: Json = orjson.loads(raw)
    if document.get("error"):
        raise Refused("model-error", "it reports an error", _excerpt(document, reply))
    return document


def _excerpt(said: Any, reply: Reply) -> Json:
    """The provider's own message. It may quote the prompt, so it is for the agent alone."""
    said = said[0] if said and isinstance(said, list) else said
    for key in ("error", "message", "detail"):
        said = said.get(key, said) if isinstance(said, dict) else said
    text = scrub(said, reply.secrets)[:MAX_EXCERPT] if isinstance(said, str) else ""
    runs = {text[at : at + _OF_A_SECRET] for at in range(len(text) - _OF_A_SECRET + 1)}
    shortened = any(run in secret for run in runs for secret in reply.secrets)
    return {"said": text} if text and not shortened else {}
