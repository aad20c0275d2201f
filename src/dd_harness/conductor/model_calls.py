"""A model call through a grant: allowed, recorded before it leaves, and witnessed as it ends."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

from dd_harness.base.clock import now, stamp
from dd_harness.base.errors import Refused
from dd_harness.base.scrub import scrub
from dd_harness.checks import budgets
from dd_harness.checks.privacy import screen_chat
from dd_harness.conductor.grants import Grant
from dd_harness.domain.usage import AT_MOST, COUNTED, Tokens, Usage
from dd_harness.ledger.kinds import GRANT, GrantBody
from dd_harness.upstream.chat import DATA_URL, ChatRequest, Emit, ModelReply
from dd_harness.upstream.models import Target, model_call_of, reachable
from dd_harness.upstream.models_file import DEFAULT
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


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
        call = await _before(grant, target, target.request(scrub(body, grant.secrets)), start)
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
