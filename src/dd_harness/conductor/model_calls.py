"""A model call through a grant: allowed, recorded before it leaves, and witnessed as it ends."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary, WeakValueDictionary

from dd_harness.base.cached import ON_ERASURE, Latest
from dd_harness.base.clock import now, stamp
from dd_harness.base.errors import Refused
from dd_harness.base.room import SMALL_BYTES, Share, aside, in_thread, weigh
from dd_harness.base.scrub import scrub
from dd_harness.checks import budgets
from dd_harness.checks.privacy import screen_chat
from dd_harness.conductor.grants import Grant
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.events import AgentFailed
from dd_harness.domain.usage import AT_MOST, COUNTED, Tokens, Usage
from dd_harness.ledger.kinds import GRANT, GrantBody
from dd_harness.upstream.chat import DATA_URL, MAX_KEPT_BYTES, Kept, ModelRequest, Route, image_of
from dd_harness.upstream.model_replies import Emit, ModelReply
from dd_harness.upstream.models import Target, model_call_of, reachable
from dd_harness.upstream.models_file import DEFAULT
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

CARD_WAIT_S = 1.0


@dataclass(eq=False)
class _Conversation:
    """What targets have said to one agent, in one caller's conversation."""

    name: str
    kept: defaultdict[str, Kept] = field(default_factory=lambda: defaultdict(Kept))
    runs: set[str] = field(default_factory=set)


class _Conversations:
    """What is kept for a next turn, which may only name a response. The least recent goes first."""

    def __init__(self) -> None:
        self.of_run = WeakKeyDictionary[Grant, _Conversation]()
        """A run holds its own, however busy other conversations are."""
        self._named = WeakValueDictionary[str, _Conversation]()
        self._between_runs = Latest[str, _Conversation](MAX_KEPT_BYTES)

    def join(self, grant: Grant) -> None:
        case, context = grant.run.case, grant.run.place.context_id
        name = grant.recorder.keys.pseudonym("kept", case.agent_id, context, *case.principal.key)
        talk = self.of_run[grant] = self._named.setdefault(name, _Conversation(name))
        talk.runs.add(grant.run.id)

    def keep(self, talk: _Conversation) -> None:
        size = sum(kept.values.size + 1024 for kept in talk.kept.values() if kept.values.size)
        if size and self._named.get(talk.name) is talk:
            self._between_runs.put(talk.name, talk, size)

    def forget(self, runs: Collection[str]) -> None:
        """The others stay, since their next turn would fail."""
        erased = set(runs)
        for talk in list(self._named.values()):
            if not erased.isdisjoint(talk.runs):
                del self._named[talk.name]
                self._between_runs.drop(talk.name)


_CONVERSATIONS = _Conversations()
ON_ERASURE.append(_CONVERSATIONS.forget)


@dataclass(frozen=True)
class _Call:
    """A call that has been let through."""

    target: Target
    request: ModelRequest
    start: str
    attributes: Json
    charge: budgets.Charge


def targets_of(grant: Grant) -> list[Target]:
    case = grant.run.case
    return reachable(case.terms, case.card, grant.run.snapshot.models)


async def offered_to(agent: str, snapshot: Snapshot) -> list[Target]:
    """The targets that a run of the agent would reach."""
    terms, card = snapshot.profile.agents.get(agent), None
    if terms is None or agent not in snapshot.agents:
        return []
    # An agent may ask as it starts, before it serves its card.
    with suppress(AgentFailed, TimeoutError):
        card = await asyncio.wait_for(snapshot.agents[agent].card(), CARD_WAIT_S)
    return reachable(terms, card, snapshot.models)


async def complete(
    grant: Grant,
    body: Json,
    spans: list[Json] | None = None,
    route: Route = "chat",
    share: Share | None = None,
) -> Json:
    """The whole reply, whatever `body` says of streaming. `spans` gets this call's span."""
    reply = await grant.serve(_call(grant, route, {**body, "stream": None}, None, spans, share))
    return reply.document


async def stream(
    grant: Grant, body: Json, route: Route, write: Callable[[Json], bytes]
) -> AsyncGenerator[bytes, None]:
    """The reply's chunks or events, as written. Closing the generator interrupts the call.

    The model's reply is read up to `SMALL_BYTES` ahead of the agent. So a slow agent holds no
    connection to the model for an ordinary reply, and little memory for a long one.
    """
    chunks, ahead = asyncio.Queue[bytes | BaseException | None](), 0

    def emit(chunk: Json) -> None:
        nonlocal ahead
        chunks.put_nowait(written := write(chunk))
        ahead += len(written)

    async def keep_pace() -> None:
        if ahead > SMALL_BYTES:
            await chunks.join()

    call = _call(grant, route, {**body, "stream": True}, emit, keep_pace=keep_pace)
    work = asyncio.create_task(grant.serve(call))
    work.add_done_callback(
        lambda _: chunks.put_nowait(None if work.cancelled() else work.exception())
    )
    try:
        while (chunk := await chunks.get()) is not None:
            if isinstance(chunk, BaseException):
                raise chunk
            ahead -= len(chunk)
            chunks.task_done()
            yield chunk
    finally:
        work.cancel()


async def _call(
    grant: Grant,
    route: Route,
    body: Json,
    emit: Emit | None,
    spans: list[Json] | None = None,
    share: Share | None = None,
    keep_pace: Callable[[], Awaitable[None]] | None = None,
) -> ModelReply:
    grant.use("model_calls")
    start = stamp()
    try:
        target = _target(grant, body.get("model"))
        if is_first := grant not in _CONVERSATIONS.of_run:
            _CONVERSATIONS.join(grant)
        talk = _CONVERSATIONS.of_run[grant]
        kept, size = talk.kept[target.name], weigh(body)
        request = await aside(size, lambda: target.request(scrub(body, grant.secrets), route, kept))
        for tool, text in request.tool_results(is_first):
            grant.report_tool_result(tool, text)
        call = await _before(grant, target, replace(request, size=size), start)
    except Refused as refused:
        # Not a `chat` span: the rules take that to mean that a model was called.
        grant.witness("chat_refused", start, {"error.type": refused.slug})
        raise
    reply = target.reply(call.request, emit)
    reply.share, reply.keep_pace = share, keep_pace
    error: str | None = "internal-error"
    try:
        await target.ask(call.request, reply, grant.run.deadline)
        error = None
    except (Refused, asyncio.CancelledError) as ended:
        error = ended.slug if isinstance(ended, Refused) else "cancelled"
        raise
    finally:
        _CONVERSATIONS.keep(talk)
        await _after(grant, call, reply, error, spans)
    return reply


def _target(grant: Grant, name: object) -> Target:
    allowed = targets_of(grant)
    named = [target for target in allowed if name in (target.name, DEFAULT, None)]
    if found := named or [target for target in allowed if name == target.model]:
        return found[0]
    case, models = grant.run.case, grant.run.snapshot.models
    mode = model_call_of(case.terms, case.card, models)
    if mode == "none":
        raise Refused("forbidden", "this agent may call no model: its model_call is none")
    if any(name in (target.name, target.model) for target in models.listed(case.terms)):
        raise Refused("forbidden", f"{name!r} is external, and this agent's model_call is {mode}")
    names = ", ".join(target.name for target in allowed) or "none"
    raise Refused("forbidden", f"model names no target of this agent's, which are: {names}")


async def _before(grant: Grant, target: Target, request: ModelRequest, start: str) -> _Call:
    """The last step before a call leaves. It may change the request, or refuse it."""
    if target.external and grant.run.case.profile.privacy.external:
        request = await _screened(grant, request)
    digest, estimate = await aside(
        request.size, lambda: (content_hash(request.conversation), target.estimate(request))
    )
    attributes = {
        "gen_ai.operation.name": "embeddings" if request.route == "embeddings" else "chat",
        "gen_ai.provider.name": target.entry.transport,
        "gen_ai.request.model": target.model,
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.stream": request.stream,
        "dd.model.target": target.name,
        "dd.model.boundary": target.entry.boundary,
        "dd.model.messages_hash": grant.storable(digest),
    }
    if request.route == "responses":
        attributes["openai.api.type"] = "responses"
    body: GrantBody = {"attributes": attributes | estimate.attributes(*AT_MOST)}
    charge = budgets.for_model(grant.recorder.keys, grant.run.case, now(), estimate)
    draft = GRANT.draft({"use": "chat", "target": target.name}, body)
    await grant.recorder.write(grant.run, draft, charge)
    return _Call(target, request, start, attributes, charge)


async def _screened(grant: Grant, request: ModelRequest) -> ModelRequest:
    """The privacy gate, on what the agent wrote. The deployment's own text and a seed stay."""
    if request.route == "embeddings" and not all(isinstance(one, str) for one in request.messages):
        remedy = "send text (in LangChain, set check_embedding_ctx_length=False)"
        raise Refused(
            "privacy-refused", f"tokens cannot be screened for an external model; {remedy}"
        )
    written = request.system, request.messages, request.params
    policy = grant.run.case.profile.privacy.external
    screened = await in_thread(weigh(written), screen_chat, policy, *written)
    if screened.refused:
        kinds = ", ".join(screened.refused)
        raise Refused("privacy-refused", f"no external model may be sent these: {kinds}")
    grant.run.redactions.setdefault("external", Counter()).update(screened.counts)
    system, messages, params = screened.value
    request = replace(request, system=system, messages=messages, params=params)
    for part in request.parts():
        if (url := image_of(part)) and not DATA_URL.match(url):  # it is now a marker
            part.clear()
            part.update(type="text" if request.route == "chat" else "input_text", text=url)
    return request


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
    if reply.tokens.written:
        attributes["gen_ai.usage.cache_creation.input_tokens"] = reply.tokens.written
    if reply.refused:
        attributes["dd.model.refused"] = True
    if reply.begun and call.request.route == "embeddings":
        attributes["gen_ai.response.model"] = reply.head["model"]
    elif reply.begun:
        attributes |= {f"gen_ai.response.{name}": reply.head[name] for name in ("id", "model")}
        attributes["dd.model.text_hash"] = grant.storable(reply.text_hash.hexdigest())
    if reply.finish_reason:
        attributes["gen_ai.response.finish_reasons"] = [reply.finish_reason]
    if error:
        attributes["error.type"] = error
    grant.witness(call.attributes["gen_ai.operation.name"], call.start, attributes)
    if spans is not None:
        spans.append(grant.spans[-1])
    if call.charge.counts:
        settled = call.charge.settled(used)
        await grant.recorder.write(grant.run, GRANT.draft({"use": "settled"}, {}), settled)


def _is_whole(counted: Usage, reply: ModelReply) -> bool:
    """Some servers count as they go, so a count without a finish is only a beginning."""
    return None not in (counted.input_tokens, counted.output_tokens, reply.finish_reason)
