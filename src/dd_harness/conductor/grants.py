"""Grants: an agent reads sources, calls models and delegates through the harness, on record."""

import asyncio
import hashlib
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import orjson

from dd_harness.base.clock import now, stamp
from dd_harness.base.errors import Refused
from dd_harness.base.jobs import Background
from dd_harness.base.scrub import scrub
from dd_harness.checks import budgets
from dd_harness.checks.privacy import screen_chat
from dd_harness.conductor.recorder import Recorder
from dd_harness.conductor.run import Run, Watcher
from dd_harness.domain.principal import Principal
from dd_harness.domain.request import Request
from dd_harness.domain.usage import AT_MOST, COUNTED, Tokens, Usage
from dd_harness.ledger.kinds import GRANT, GrantBody
from dd_harness.ledger.view import View
from dd_harness.sources.table import Pinned, SearchTooSlow, Source
from dd_harness.upstream.chat import DATA_URL, ChatRequest, Emit, ModelReply
from dd_harness.upstream.models import Target, model_call_of, reachable
from dd_harness.upstream.models_file import DEFAULT
from dd_sdk.documents import Json
from dd_sdk.grant import GrantError
from dd_sdk.hashing import content_hash

if TYPE_CHECKING:
    from dd_harness.conductor.replicas import Replicas


MAX_HITS = 50
MAX_QUERY_LENGTH = 1000
BUSY_WAIT_S = 0.2

T = TypeVar("T")


class Invoke(Protocol):
    async def __call__(
        self,
        request: Request,
        caller: Principal | None = None,
        *,
        watch: Watcher | None = None,
        parent: Run | None = None,
    ) -> View: ...


class Grant:
    def __init__(self, run: Run, recorder: Recorder, invoke: Invoke, token: str) -> None:
        self.run = run
        self.recorder = recorder
        self.token = token
        self.digest = _digest(self.token)
        self.spans: list[Json] = []
        """What the harness did for the agent. The run's result keeps them."""
        self._invoke = invoke
        self._used: Counter[str] = Counter()
        self._serving = Background()
        self._revoked = False
        self._used_at = 0.0

    async def record(self, snapshot_ref: str, source_id: str) -> Json:
        start, source = stamp(), self._source(snapshot_ref)
        pinned = source.get(source_id)
        if pinned is None:
            self.witness("lookup", start, {"snapshot_ref": snapshot_ref, "found": False})
            raise Refused("not-found", f"{snapshot_ref!r} holds no record with this id")
        return self._retrieved(start, snapshot_ref, pinned)

    async def search(self, snapshot_ref: str, query: str, limit: int = 10) -> list[Json]:
        if not 1 <= limit <= MAX_HITS or len(query) > MAX_QUERY_LENGTH:
            limits = f"limit is from 1 to {MAX_HITS}, and q at most {MAX_QUERY_LENGTH} characters"
            raise Refused("invalid-params", limits)
        start, source = stamp(), self._source(snapshot_ref)
        try:
            hits = await self.serve(asyncio.to_thread(source.search, query, limit))
        except SearchTooSlow as error:
            raise Refused("overloaded", str(error)) from None
        self.witness("search", start, {"snapshot_ref": snapshot_ref, "hits": len(hits)})
        return [self._retrieved(start, snapshot_ref, pinned) for pinned in hits]

    async def delegate(self, request: Request, watch: Watcher | None = None) -> View:
        """A child run for the same principal."""
        run = self.run
        spec = run.case.spec
        if spec is None or spec.grounding_mode != "delegation":
            raise Refused("forbidden", "only an agent in the mode delegation may delegate")
        self.use("children")
        # The principal's other tasks, conversations and keys are not the agent's to reach.
        key = request.idempotency_key
        child = Request(
            request.agent_id,
            request.input,
            self.recorder.scoped_key(run, key) if key else None,
            message={"messageId": request.message["messageId"]} if request.message else {},
        )
        with run.slot.lent():
            answered = await self._invoke(child, run.case.principal, watch=watch, parent=run)
        self._used_at = asyncio.get_running_loop().time()
        return answered.for_agent()

    async def step(self, key: str, agent_id: str, document: Json) -> View:
        """A workflow's child run. One key is one run, in whichever attempt it is asked for."""
        run = self.run
        child = Request(agent_id, document, self.recorder.scoped_key(run, key), step=key)
        while True:
            try:
                with run.slot.lent():
                    return await self._invoke(child, run.case.principal, parent=run)
            except Refused as refused:
                if refused.slug != "overloaded":
                    raise
            await asyncio.sleep(BUSY_WAIT_S)  # a full queue delays a workflow, until its deadline
            self.check_alive()

    def use(self, what: Literal["reads", "model_calls", "children"]) -> None:
        """Count one use against the profile's limit."""
        self.check_alive()
        terms = self.run.case.terms
        if self.run.durable and f"max_{what}" not in terms.model_fields_set:
            return  # a workflow's own file bounds it
        if self._used[what] >= (limit := getattr(terms, f"max_{what}")):
            raise Refused("grant-spent", f"the profile's max_{what} for this agent is {limit}")
        self._used[what] += 1

    @property
    def active_at(self) -> float:
        """When the harness last worked for the agent, on the event loop's clock."""
        busy = self._serving or self.run.live_children
        return asyncio.get_running_loop().time() if busy else self._used_at

    def storable(self, digest: str) -> str:
        return self.recorder.storable(self.run, digest)

    def witness(self, name: str, start: str, attributes: Json) -> None:
        self._used_at = asyncio.get_running_loop().time()
        times = {"start": start, "end": stamp()}
        self.spans.append({"name": name, "origin": "witnessed", **times, "attributes": attributes})

    async def serve(self, work: Coroutine[Any, Any, T]) -> T:
        """Do work for the agent, which is interrupted if the grant dies first."""
        task = self._serving.spawn(work)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        self.check_alive()
        return task.result()

    async def revoke(self) -> None:
        self._revoked = True
        await self._serving.close()

    def check_alive(self) -> None:
        if self._revoked or self.run.stopped.done():
            raise dead_grant()

    def _source(self, snapshot_ref: str) -> Source:
        self.use("reads")
        source = self.run.case.sources.get(snapshot_ref)
        if source is None or not self.run.case.may_read(source.pin.scope):
            raise Refused("forbidden", f"this grant reads no source named {snapshot_ref[:80]!r}")
        return source

    def _retrieved(self, start: str, snapshot_ref: str, pinned: Pinned) -> Json:
        named = {"source_id": pinned.source_id, "content_hash": pinned.content_hash}
        named["snapshot_ref"] = snapshot_ref
        self.witness("retrieval", start, named)
        return {**named, "content": pinned.content}


class Grants:
    """The grants that are alive, by the hash of their token."""

    def __init__(self, recorder: Recorder, replicas: "Replicas | None") -> None:
        self.url: str | None = None
        """Where agents call back. Without it, only agents in this process can use a grant."""
        self._recorder = recorder
        self._replicas = replicas
        self._alive: dict[str, Grant] = {}

    def issue(self, run: Run, invoke: Invoke) -> Grant:
        token = f"ddg_{secrets.token_urlsafe(32)}"
        if self._replicas:
            token = self._replicas.peers.marked(token, self._replicas.name)
        grant = Grant(run, self._recorder, invoke, token)
        self._alive[grant.digest] = grant
        return grant

    async def revoke(self, grant: Grant) -> None:
        del self._alive[grant.digest]
        await grant.revoke()

    def find(self, token: str | None) -> Grant:
        grant = self._alive.get(_digest(token or ""))
        if grant is None:
            raise dead_grant()
        return grant


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def dead_grant() -> Refused:
    return Refused("unauthenticated", "this is not the grant of a run that is under way")


@dataclass(frozen=True)
class _Call:
    """A call that has been let through."""

    target: Target
    request: ChatRequest
    start: str
    attributes: Json
    charge: budgets.Charge


def targets_of(grant: Grant) -> list[Target]:
    case = grant.run.case
    return reachable(case.terms, case.card, grant.run.snapshot.models)


async def complete(grant: Grant, body: Json, spans: list[Json] | None = None) -> Json:
    """The whole completion, whatever `body` says of streaming. `spans` gets this call's span."""
    reply = await grant.serve(_chat(grant, {**body, "stream": False}, None, spans))
    return reply.completion


async def stream(grant: Grant, body: Json) -> AsyncGenerator[Json, None]:
    """The completion's chunks. Closing the generator interrupts the call.

    The model's reply is read as fast as it comes, so a slow agent holds no connection to it.
    The reply's cap bounds the queue.
    """
    chunks: asyncio.Queue[Json | BaseException | None] = asyncio.Queue()
    work = asyncio.create_task(
        grant.serve(_chat(grant, {**body, "stream": True}, chunks.put_nowait))
    )
    work.add_done_callback(
        lambda _: chunks.put_nowait(None if work.cancelled() else work.exception())
    )
    try:
        while (chunk := await chunks.get()) is not None:
            if isinstance(chunk, BaseException):
                raise chunk
            yield chunk
    finally:
        work.cancel()


async def _chat(
    grant: Grant, body: Json, emit: Emit | None, spans: list[Json] | None = None
) -> ModelReply:
    grant.use("model_calls")
    start = stamp()
    try:
        target = _target(grant, body.get("model"))
        call = await _before(grant, target, target.request(scrub(body, [grant.token])), start)
    except Refused as refused:
        # Not a `chat` span: the rules take that to mean that a model was called.
        grant.witness("chat_refused", start, {"error.type": refused.slug})
        raise
    reply = ModelReply(target.model, target.entry.max_reply_bytes, emit)
    error: str | None = "internal-error"
    try:
        await target.ask(call.request, reply, grant.run.deadline)
        error = None
    except (Refused, asyncio.CancelledError) as ended:
        error = ended.slug if isinstance(ended, Refused) else "cancelled"
        raise
    finally:
        await _after(grant, call, reply, error, spans)
    return reply


def _target(grant: Grant, name: object) -> Target:
    allowed = targets_of(grant)
    for target in allowed:
        if name in (target.name, DEFAULT, None):
            return target
    case, models = grant.run.case, grant.run.snapshot.models
    mode = model_call_of(case.terms, case.card, models)
    if mode == "none":
        raise Refused("forbidden", "this agent may call no model: its model_call is none")
    if any(name == target.name for target in models.listed(case.terms)):
        raise Refused("forbidden", f"{name!r} is external, and this agent's model_call is {mode}")
    names = ", ".join(target.name for target in allowed) or "none"
    raise Refused("forbidden", f"model names no target of this agent's, which are: {names}")


async def _before(grant: Grant, target: Target, request: ChatRequest, start: str) -> _Call:
    """The last step before a call leaves. It may change the request, or refuse it."""
    if target.external and grant.run.case.profile.privacy.external:
        request = await _screened(grant, target, request)
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": target.entry.transport,
        "gen_ai.request.model": target.model,
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.stream": request.stream,
        "dd.model.target": target.name,
        "dd.model.boundary": target.entry.boundary,
        "dd.model.messages_hash": grant.storable(content_hash(request.conversation)),
    }
    estimate = target.estimate(request)
    body: GrantBody = {"attributes": attributes | estimate.attributes(*AT_MOST)}
    charge = budgets.for_model(grant.recorder.keys, grant.run.case, now(), estimate)
    draft = GRANT.draft({"use": "chat", "target": target.name}, body)
    await grant.recorder.write(grant.run, draft, charge)
    return _Call(target, request, start, attributes, charge)


async def _screened(grant: Grant, target: Target, request: ChatRequest) -> ChatRequest:
    """The privacy gate, on what the agent wrote. The deployment's own text and a seed stay."""
    written = request.system.removeprefix(target.constraints), request.messages, request.params
    policy = grant.run.case.profile.privacy.external
    screened = await asyncio.to_thread(screen_chat, policy, *written)
    if screened.refused:
        kinds = ", ".join(screened.refused)
        raise Refused("privacy-refused", f"no external model may be sent these: {kinds}")
    grant.run.redactions.setdefault("external", Counter()).update(screened.counts)
    system, messages, params = screened.value
    for message in messages:
        for part in message["content"] if isinstance(message["content"], list) else ():
            if "image_url" in part and not DATA_URL.match(part["image_url"]["url"]):
                part.update(type="text", text=part.pop("image_url")["url"])  # its marker
    return replace(request, system=target.constraints + system, messages=messages, params=params)


async def _after(
    grant: Grant, call: _Call, reply: ModelReply, error: str | None, spans: list[Json] | None
) -> None:
    """Runs once for each call that `_before` let through, however it ended."""
    attributes = call.attributes | {"dd.model.attempts": reply.attempts}
    counted, worked = call.target.usage(reply.tokens), reply.attempts - reply.turned_away
    attributes |= counted.attributes(*COUNTED)
    used = counted
    if not worked:
        attributes["dd.model.turned_away"] = True
        used = call.target.usage(Tokens(0, 0))
    elif worked > 1 or not _is_whole(counted, reply):
        used = call.target.estimate(call.request, worked)
        attributes |= used.attributes(*AT_MOST)
    if reply.tokens.cached:
        attributes["gen_ai.usage.cache_read.input_tokens"] = reply.tokens.cached
    if reply.begun:
        attributes |= {f"gen_ai.response.{name}": reply.head[name] for name in ("id", "model")}
        attributes["dd.model.text_hash"] = grant.storable(reply.text_hash.hexdigest())
    if reply.finish_reason:
        attributes["gen_ai.response.finish_reasons"] = [reply.finish_reason]
    if error:
        attributes["error.type"] = error
    grant.witness("chat", call.start, attributes)
    if spans is not None:
        spans.append(grant.spans[-1])
    if call.charge.counts:
        settled = call.charge.settled(used)
        await grant.recorder.write(grant.run, GRANT.draft({"use": "settled"}, {}), settled)


def _is_whole(counted: Usage, reply: ModelReply) -> bool:
    """Some servers count as they go, so a count without a finish is only a beginning."""
    return None not in (counted.input_tokens, counted.output_tokens, reply.finish_reason)


class LocalGrant:
    def __init__(self, grant: Grant) -> None:
        self.whole = grant
        """For the harness's own workflows."""

    async def record(self, snapshot_ref: str, source_id: str) -> Json:
        with _as_the_sdk_says_it():
            return await self.whole.record(snapshot_ref, source_id)

    async def search(self, snapshot_ref: str, query: str, limit: int) -> list[Json]:
        with _as_the_sdk_says_it():
            return await self.whole.search(snapshot_ref, query, limit)

    async def chat(self, body: Json) -> Json:

        with _as_the_sdk_says_it():
            return await complete(self.whole, body)

    async def delegate(self, agent_id: str, document: Json) -> Json:
        with _as_the_sdk_says_it():
            child = await self.whole.delegate(Request(agent_id, _copy(document)))
        return _copy(child.document)


def _copy(document: Json | None) -> Json:
    copied: Json = orjson.loads(orjson.dumps(document))
    return copied


@contextmanager
def _as_the_sdk_says_it() -> Iterator[None]:
    try:
        yield
    except Refused as refused:
        raise GrantError(refused.slug, refused.detail) from None
