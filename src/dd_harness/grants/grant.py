"""One attempt's grant: what it allows, and what it has been used for."""

import asyncio
import hashlib
import secrets
from collections import Counter
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from dd_harness.background import Background
from dd_harness.clock import stamp
from dd_harness.errors import Refused
from dd_harness.identity.principal import Principal
from dd_harness.runs.recorder import Recorder
from dd_harness.runs.request import Request
from dd_harness.runs.run import Run, Watcher
from dd_harness.runs.view import View, keyed_hash
from dd_harness.sources.table import Pinned, SearchTooSlow, Source
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from dd_harness.replicas.others import Replicas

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
        """The hash of some of the run's text, in the form that the ledger may keep."""
        if self.run.case.profile.privacy.stored:
            return keyed_hash(self.recorder.keys, self.run.id, digest)
        return digest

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
        source = self.run.sources.get(snapshot_ref)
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

    def __init__(self, recorder: Recorder, invoke: Invoke, replicas: "Replicas | None") -> None:
        self.url: str | None = None
        """Where agents call back. Without it, only agents in this process can use a grant."""
        self._recorder = recorder
        self._invoke = invoke
        self._replicas = replicas
        self._alive: dict[str, Grant] = {}

    def issue(self, run: Run) -> Grant:
        token = f"ddg_{secrets.token_urlsafe(32)}"
        if self._replicas:
            token = self._replicas.peers.marked(token, self._replicas.name)
        grant = Grant(run, self._recorder, self._invoke, token)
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
