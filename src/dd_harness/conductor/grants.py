"""Grants: an agent reads sources, calls models and tools, and delegates, all on record."""

import asyncio
import hashlib
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import orjson

from dd_harness.base.clock import stamp
from dd_harness.base.errors import Refused
from dd_harness.base.jobs import Background
from dd_harness.base.room import Unsent, aside, weigh
from dd_harness.base.scrub import scrub
from dd_harness.base.trace import handle_in
from dd_harness.conductor.recorder import Recorder
from dd_harness.conductor.run import Run, Watcher
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.conductor.turns import Turns
from dd_harness.domain.answer import MAX_TOOL_EVIDENCE, Output, strings_in, tool_result
from dd_harness.domain.events import Agent, AgentFailed
from dd_harness.domain.evidence import Evidence
from dd_harness.domain.principal import Principal
from dd_harness.domain.request import Request
from dd_harness.ledger.record import WAITING, WORKING
from dd_harness.ledger.view import View
from dd_harness.sources.table import Pinned, SearchTooSlow, Source
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from dd_harness.conductor.replicas import Replicas


MAX_HITS = 50
MAX_QUERY_LENGTH = 1000
BUSY_WAIT_S = 0.2
MAX_TOOL_RESULTS = 200
"""Beyond so many results, those that an agent only reports are no longer kept as evidence."""

log = logging.getLogger(__name__)

_TIE: ContextVar["tuple[Grant, str] | None"] = ContextVar("tie", default=None)
"""The grant that the request in hand was tied to by an agent's key, and in which way."""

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
    def __init__(
        self, run: Run, recorder: Recorder, invoke: Invoke, token: str, handle: str | None
    ) -> None:
        self.run = run
        self.recorder = recorder
        self.token = token
        self.digest = _digest(self.token)
        self.handle = handle
        """Names the run in `tracestate`, for an agent that has a key."""
        key = run.agent.options.key_value or ""
        self.secrets = [secret for secret in (token, handle, key) if secret and len(secret) > 11]
        """What the agent must not repeat. A key so short that it may be a word is left alone."""
        self.tool_results: list[Evidence] = []
        self.spans: list[Json] = []
        """What the harness did for the agent. The run's result keeps them."""
        self._invoke = invoke
        self._used: Counter[str] = Counter()
        self._serving = Background()
        self._revoked = False
        self._used_at = 0.0
        self._results_seen: set[str] = set()

    async def record(self, snapshot_ref: str, source_id: str) -> Json:
        start, source = stamp(), self._source(snapshot_ref, "sources.read")
        pinned = source.get(source_id)
        if pinned is None:
            self.witness("lookup", start, {"snapshot_ref": snapshot_ref, "found": False})
            raise Refused("not-found", f"{snapshot_ref!r} holds no record with this id")
        return self._retrieved(start, snapshot_ref, pinned)

    async def search(self, snapshot_ref: str, query: str, limit: int = 10) -> list[Json]:
        if not 1 <= limit <= MAX_HITS or len(query) > MAX_QUERY_LENGTH:
            limits = f"limit is from 1 to {MAX_HITS}, and q at most {MAX_QUERY_LENGTH} characters"
            raise Refused("invalid-params", limits)
        start, source = stamp(), self._source(snapshot_ref, "sources.search")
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
            scrub(request.input, self.secrets),
            self.recorder.scoped_key(run, key) if key else None,
            message={"messageId": request.message["messageId"]} if request.message else {},
            unsent=request.unsent,
        )
        with run.slot.lent():
            answered = await self._invoke(child, run.case.principal, watch=watch, parent=run)
        self._used_at = asyncio.get_running_loop().time()
        return await aside(weigh(answered.document), answered.for_agent)

    async def tool(self, name: str, arguments: Json, unsent: Unsent | None = None) -> Output | str:
        """Call a tool, in a child run. Gives its result, or says why there is none."""
        run, start = self.run, stamp()
        request = Request(
            name, scrub(arguments, self.secrets), tool_of=run.case.agent_id, unsent=unsent
        )
        try:
            self.use("tool_calls")
            if not await self._is_a_tool(name):
                asked = f"{run.case.agent_id!r} the tool {name[:200]!r}"
                raise Refused("forbidden", f"{run.case.profile.ref} does not give {asked}")
            with run.slot.lent():
                child = await self._invoke(request, run.case.principal, parent=run)
        except Refused as refused:
            self.witness("tool_refused", start, {"error.type": refused.slug})
            if refused.slug == "unauthenticated":
                raise
            return f"The harness refused this call: {refused.detail}."
        envelope, output = child.document or {}, run.tool_outputs.pop(child.id, None)
        if envelope:
            run.keep_child(child.id, envelope)
        about = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "dd.invocation_id": child.id,
            "dd.tool.digest": envelope.get("agent_version"),
            "dd.outcome": envelope.get("outcome", {}).get("status", "referred"),
            "error.type": envelope.get("problem", {}).get("type", "").rpartition("/")[2],
        }
        self.witness("execute_tool", start, {key: told for key, told in about.items() if told})
        if output is None:
            return self.told(_why_no_result(child))
        self.tool_results.append(tool_result(child.id, name, output))
        for part in output.parts:
            self.told(part.get("text", ""))
        return output

    async def _is_a_tool(self, name: str) -> bool:
        """A name that a model made up gets no run, since a run's name outlasts its erasure."""
        if name in self.run.case.terms.tools:
            return True
        server, _, tool = name.partition(".")
        with suppress(AgentFailed):
            return tool in await self.run.snapshot.tools.definitions(server)
        return False

    def report_tool_result(self, tool: str, text: str) -> None:
        """A tool's result in a model request. Unless it passed through here, it is `claimed`."""
        text = text[:MAX_TOOL_EVIDENCE]
        if len(self.tool_results) < MAX_TOOL_RESULTS and not self._passed_through(text):
            name = f"invocation:{self.run.id}#{len(self.tool_results) + 1}"
            content = {"text": self.told(text)}
            self.tool_results.append(Evidence("tool", name, content, "claimed", tool=tool[:128]))

    def told(self, text: str) -> str:
        """Note text that the harness gives the agent, so that it is never taken for `claimed`."""
        self._results_seen.add(_gist(text))
        return text

    def _passed_through(self, text: str) -> bool:
        """Frameworks wrap a result in JSON of their own, so its strings are compared too."""
        inner: Iterable[str] = ()
        with suppress(orjson.JSONDecodeError):
            inner = (said for said in strings_in(orjson.loads(text)) if len(said) > 15)
        return not text.strip() or any(_gist(t) in self._results_seen for t in (text, *inner))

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

    def use(self, what: Literal["reads", "model_calls", "tool_calls", "children"]) -> None:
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
        if (tie := _TIE.get()) and tie[0] is self:
            attributes = attributes | {"dd.tied_by": tie[1]}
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

    def _source(self, snapshot_ref: str, tool: str) -> Source:
        self.use("reads")
        source = self.run.case.sources.get(snapshot_ref)
        if source is None or not self.run.case.may_read(source.pin.scope):
            raise Refused("forbidden", f"this grant reads no source named {snapshot_ref[:80]!r}")
        self.run.tool_calls[tool] = "read"
        return source

    def _retrieved(self, start: str, snapshot_ref: str, pinned: Pinned) -> Json:
        named = {"source_id": pinned.source_id, "content_hash": pinned.content_hash}
        named["snapshot_ref"] = snapshot_ref
        self.witness("retrieval", start, named)
        return {**named, "content": pinned.content}


def _gist(text: str) -> str:
    return hashlib.sha256("".join(text[:MAX_TOOL_EVIDENCE].split()).encode()).hexdigest()


def _why_no_result(child: View) -> str:
    """For a model to read, and to pass on to its user."""
    if child.state == WORKING:
        return f"A steward has decided on this call (review {child.id}). Do not call it again."
    if child.state == WAITING:
        why = child.envelope.outcome.statement
        return (
            f"This call has NOT been made: it waits for a steward's approval (review {child.id}). "
            f"{why} If it is approved, the harness will make it. Do not call it again."
        )
    problem = child.envelope.problem
    assert problem, "a tool's run gives a result, waits or fails"
    effect = "The tool may have acted." if problem.effect else "The tool was not called."
    instead = child.envelope.model_dump()["problem"].get("instead")
    return f"The call failed: {problem.detail}. {effect}" + (
        f" Instead: {instead}" if instead else ""
    )


class Grants:
    """The grants that are alive. A call finds its own by a grant's token, or by an agent's key."""

    def __init__(
        self, recorder: Recorder, snapshot: Callable[[], Snapshot], replicas: "Replicas | None"
    ) -> None:
        self.url: str | None = None
        """Where agents call back. Without it, only agents in this process can use a grant."""
        self.turns = Turns()
        self._recorder = recorder
        self._snapshot = snapshot
        self._replicas = replicas
        self._by_token: dict[str, Grant] = {}
        self._by_handle: dict[str, Grant] = {}
        self._by_run: dict[Run, Grant] = {}
        self._could_be_traced: set[str] = set()
        self._traced_runs: Counter[str] = Counter()
        """By agent. They take no turn, and may outlast a reload that removes `traced`."""

    def issue(self, run: Run, invoke: Invoke) -> Grant:
        handle = self._secret("ddh") if run.agent.options.key_value else None
        grant = Grant(run, self._recorder, invoke, self._secret("ddg"), handle)
        self._by_token[grant.digest] = grant
        if handle:
            self._by_handle[_digest(handle)] = self._by_run[run] = grant
            self._traced_runs[run.agent.name] += run.agent.options.traced
        return grant

    async def revoke(self, grant: Grant) -> None:
        del self._by_token[grant.digest]
        if grant.handle:
            del self._by_handle[_digest(grant.handle)], self._by_run[grant.run]
            self._traced_runs[grant.run.agent.name] -= grant.run.agent.options.traced
        await grant.revoke()

    def holder(self, token: str | None) -> str:
        """The agent whose key or grant this is. That is enough to list its tools and models."""
        grant = self._by_token.get(_digest(token or ""))
        return grant.run.agent.name if grant else self._key_holder(token).name

    def find(self, token: str | None, tracestates: Iterable[str] = ()) -> Grant:
        """The grant of the run that a call belongs to. It never guesses."""
        if grant := self._by_token.get(_digest(token or "")):
            return grant
        agent, handle = self._key_holder(token), handle_in(tracestates)
        grant = self._by_its_handle(agent, handle) if handle else self._by_its_turn(agent)
        _TIE.set((grant, "tracestate" if handle else "only-run"))
        return grant

    def _key_holder(self, key: str | None) -> Agent:
        if agent := self._snapshot().key_holder(key or ""):
            return agent
        detail = "this is neither an agent's key nor the grant of a run that is under way"
        raise Refused("unauthenticated", detail)

    def _by_its_handle(self, agent: Agent, handle: str) -> Grant:
        grant = self._by_handle.get(_digest(handle))
        if grant is None or grant.run.agent.name != agent.name:
            detail = f"the call's tracestate names no run of {agent.name!r} that is under way"
            raise Refused("forbidden", f"{detail}; a key can be used only during a run")
        if not agent.options.traced and agent.name not in self._could_be_traced:
            self._could_be_traced.add(agent.name)
            log.info(
                "the calls of %r carry their run's handle, so `traced: true` in agents.yaml would "
                "lift its limit of one run at a time",
                agent.name,
            )
        return grant

    def _by_its_turn(self, agent: Agent) -> Grant:
        if agent.options.traced:
            cause = f"{agent.name!r} is `traced`, but this call has no handle in its tracestate"
            remedy = "start it under opentelemetry-instrument, or remove `traced` from agents.yaml"
            raise Refused("forbidden", f"{cause}; {remedy}")
        if self._traced_runs[agent.name]:
            cause = f"{agent.name!r} still has runs that began while it was `traced`"
            raise Refused("forbidden", f"{cause}; until they end, a call needs its run's handle")
        if (run := self.turns.holder(agent.name)) and run in self._by_run:
            return self._by_run[run]
        cause = f"no run of {agent.name!r} is under way, and a key can be used only during one"
        raise Refused("forbidden", f"{cause}; call the agent through the harness")

    def _secret(self, kind: str) -> str:
        secret = f"{kind}_{secrets.token_urlsafe(32)}"
        return (
            self._replicas.peers.marked(secret, self._replicas.name) if self._replicas else secret
        )


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def dead_grant() -> Refused:
    return Refused("unauthenticated", "this is not the grant of a run that is under way")
