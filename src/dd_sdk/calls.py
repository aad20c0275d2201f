"""The caller's side of the protocol, without I/O.

Each operation is a generator that yields what it needs done (a request to send, or seconds to
wait), so `Client` and `AsyncClient` share the protocol and differ only in how they do I/O.
"""

import math
import re
import time
import uuid
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

import httpx
import orjson
from pydantic import BaseModel, Field

from dd_sdk.contract import ENVELOPE_ARTIFACT, Envelope
from dd_sdk.documents import DocumentError, Json, check_contract

CONNECT_TIMEOUT_S = 10.0
MAX_POLL_INTERVAL_S = 1.0
MAX_OUTAGE_S = 30.0
"""How long `wait` bears with a harness that is restarting or busy."""

_RETRYABLE_STATUSES = frozenset({408, 429, 502, 503, 504})
_LOST_BY_A_PROXY = frozenset({("unexpected-reply", 502), ("unexpected-reply", 504)})

T = TypeVar("T")


class CallError(Exception):
    """The harness refused a request or did not answer. A run that fails is a `Result`, not this."""

    def __init__(
        self,
        slug: str,
        detail: str,
        status: int | None = None,
        retry_after_s: float | None = None,
        *,
        invocation_id: str | None = None,
        effect: str | None = None,
    ) -> None:
        super().__init__(slug, detail)
        self.slug = slug
        self.detail = detail
        self.status = status
        self.retry_after_s = retry_after_s
        self.invocation_id = invocation_id
        """The run that the request began, if the harness named one."""
        self.effect = effect
        """`unknown` where the agent may have acted."""
        self.retryable = slug in ("unreachable", "no-reply") or status in _RETRYABLE_STATUSES
        """Whether making the same call again may work, and cannot make an agent act twice."""

    def __str__(self) -> str:
        return f"{self.slug}: {self.detail}"


class Result(Envelope):
    """An envelope, and the task that holds it."""

    task_id: str
    context_id: str
    state: str
    """The task's A2A state, such as `completed` or `input-required`."""
    receipt: str | None = Field(None, repr=False)
    document: Json = Field(repr=False, exclude=True)
    """The envelope exactly as it was sent, which is what the receipt signs."""


@dataclass(frozen=True)
class Pending:
    """A run that was started in the background. Give it to `wait` or `cancel`."""

    task_id: str
    context_id: str
    invocation_id: str


class Options(TypedDict, total=False):
    idempotency_key: str | None
    context_id: str | None
    task_id: str | None
    project: str | None


@dataclass(frozen=True)
class Rpc:
    method: str
    params: Json
    timeout_s: float = math.inf


Input = Mapping[str, Any] | BaseModel | str
TaskRef = Result | Pending | str
Steps = Generator[Rpc | float, httpx.Response | CallError | None, T]


def call(
    agent_id: str,
    input: Input,
    background: bool,
    *,
    idempotency_key: str | None = None,
    context_id: str | None = None,
    task_id: str | None = None,
    project: str | None = None,
) -> Steps[Result | Pending]:
    data = {"agent_id": agent_id, "input": _document(input)}
    if idempotency_key is not None:
        data["idempotency_key"] = idempotency_key
    if project is not None:
        data["project"] = project
    ids = {name: id for name, id in (("contextId", context_id), ("taskId", task_id)) if id}
    message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"data": data}], **ids}
    configuration = {"returnImmediately": background, "historyLength": 0}
    params = {"message": message, "configuration": configuration}
    try:
        found = yield from _ask(Rpc("SendMessage", params))
    except CallError as error:
        if error.slug == "no-reply" or (error.slug, error.status) in _LOST_BY_A_PROXY:
            error.effect, error.retryable = "unknown", idempotency_key is not None
        raise
    if background:
        return Pending(found.task_id, found.context_id, found.invocation_id)
    # A repeated idempotency key may name a run that is still under way.
    return found if isinstance(found, Result) else (yield from wait(found, None))


def wait(task: TaskRef, timeout_s: float | None) -> Steps[Result]:
    if isinstance(task, Result) and task.outcome.final:
        return task
    heard, pause = time.monotonic(), 0.02
    deadline = heard + (math.inf if timeout_s is None else timeout_s)
    params = {"id": _id(task), "historyLength": 0}
    while True:
        left = deadline - time.monotonic()
        try:
            found = yield from _ask(Rpc("GetTask", params, max(left, MAX_POLL_INTERVAL_S)))
        except CallError as error:
            if not error.retryable or time.monotonic() - heard > MAX_OUTAGE_S:
                raise
            seen, pause = f"could not be read ({error})", error.retry_after_s or pause
        else:
            if isinstance(found, Result) and found.outcome.final:
                return found
            heard = time.monotonic()
            seen = "waits for a steward" if isinstance(found, Result) else "is under way"
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"after {timeout_s:g} s the task {_id(task)} {seen}")
        yield min(pause, left)
        pause = min(pause * 1.5, MAX_POLL_INTERVAL_S)


def cancel(task: TaskRef) -> Steps[Result]:
    found = yield from _ask(Rpc("CancelTask", {"id": _id(task)}))
    return (yield from wait(found, None))


def _ask(rpc: Rpc) -> Steps[Result | Pending]:
    response = yield rpc
    if isinstance(response, CallError):
        raise response
    assert response is not None
    status, after = response.status_code, response.headers.get("retry-after", "")
    about: Json = {}
    try:
        body = orjson.loads(response.content)
        if "result" in body:
            return _read(body["result"].get("task", body["result"]))
        if "error" in body:
            about = body["error"]["data"][0]["metadata"]
            slug, detail = about["slug"], body["error"]["message"]
        else:
            slug, detail = body["type"].rpartition("/")[2], body["detail"]
    except (ValueError, LookupError, TypeError, AttributeError):
        slug = "too-large" if status == 413 else "unexpected-reply"
        detail = f"{response.url} answered HTTP {status}, and not as a harness does"
    named = {"invocation_id": about.get("dd.invocation_id"), "effect": about.get("effect")}
    raise CallError(slug, detail, status, float(after) if after.isdecimal() else None, **named)


def _read(task: Json) -> Result | Pending:
    ids, metadata = {"task_id": task["id"], "context_id": task["contextId"]}, task["metadata"]
    state = task["status"]["state"].removeprefix("TASK_STATE_").lower().replace("_", "-")
    for artifact in task.get("artifacts", ()):
        if artifact.get("name") == ENVELOPE_ARTIFACT and state != "working":
            document = artifact["parts"][0]["data"]
            about = {"state": state, "receipt": metadata.get("dd.receipt"), "document": document}
            return Result.model_validate({**document, **ids, **about})
    return Pending(**ids, invocation_id=metadata["dd.invocation_id"])


def _id(task: TaskRef) -> str:
    return task if isinstance(task, str) else task.task_id


def _document(input: Input) -> Json | str:
    if isinstance(input, BaseModel):
        fields = input.model_dump(mode="json", by_alias=True)
        input = {"schema_class": type(input).__name__, **fields}
    if not isinstance(input, Mapping | str):
        raise CallError("invalid-params", "input must be text, a dict or a pydantic model")
    document = input if isinstance(input, str) else dict(input)
    try:
        check_contract(document)  # or a NaN would leave as null
    except DocumentError as error:
        raise CallError("invalid-params", f"input: {error}") from None
    return document


class Endpoint:
    """Puts an operation into HTTP, and says what went wrong there."""

    def __init__(self, url: str, headers: Mapping[str, str] | None, timeout_s: float) -> None:
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query:
            raise CallError("invalid-url", "give the harness's URL, such as http://127.0.0.1:8100")
        self._url = base.copy_with(path=base.path.rstrip("/").removesuffix("/a2a") + "/a2a")
        self._headers = {
            "Content-Type": "application/json",
            "A2A-Version": "1.0",
            **(headers or {}),
        }
        self._timeout_s = timeout_s

    def request(self, rpc: Rpc, token: str | None) -> httpx.Request:
        headers = dict(self._headers)
        if token is not None and not isinstance(token, str):
            raise TypeError("a token source gives a string; only AsyncClient takes an async one")
        if token := (token or "").strip():
            if not re.fullmatch(r"[!-~]+", token):  # httpx's own error would quote it
                raise CallError("unauthenticated", "the token holds white space or is not ASCII")
            headers["Authorization"] = f"Bearer {token}"
        body = {"jsonrpc": "2.0", "id": 1, "method": rpc.method, "params": rpc.params}
        try:
            content = orjson.dumps(body)
        except orjson.JSONEncodeError as error:
            raise CallError("invalid-params", f"the request is not JSON ({error})") from None
        limit = min(rpc.timeout_s, self._timeout_s)
        timeout = httpx.Timeout(limit, connect=min(limit, CONNECT_TIMEOUT_S)).as_dict()
        return httpx.Request(
            "POST", self._url, headers=headers, content=content, extensions={"timeout": timeout}
        )

    def failure(self, error: httpx.RequestError) -> CallError:
        cause = str(error) or type(error).__name__
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout):
            return CallError("unreachable", f"cannot reach {self._url} ({cause})")
        return CallError("no-reply", f"{self._url} did not answer ({cause}); it may have acted")
