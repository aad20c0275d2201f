"""One call, as a contract agent sees it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from dd_sdk.contract import Envelope, Reference, Status
from dd_sdk.documents import Json
from dd_sdk.grant import Grant, GrantError
from dd_sdk.hashing import content_hash


@dataclass(frozen=True)
class Answer:
    """What an agent returns when a bare payload does not say enough."""

    payload: BaseModel | None = None
    statement: str | None = None
    status: Status = "succeeded"
    degraded: bool = False


def abstain(statement: str) -> Answer:
    """Decline to answer, and say why."""
    return Answer(statement=statement, status="abstained")


@dataclass(frozen=True)
class Item:
    """A record that the harness served. It joins the evidence when a reference is taken."""

    source_id: str
    snapshot_ref: str
    content_hash: str
    content: Json
    _evidence: dict[tuple[str, str], Json] = field(repr=False, compare=False)

    @property
    def reference(self) -> Reference:
        return self.quoting(None)

    def quoting(self, quote: str | None) -> Reference:
        """A reference with words that the harness will look for in the record."""
        named = {
            name: getattr(self, name) for name in ("source_id", "snapshot_ref", "content_hash")
        }
        self._evidence[self.snapshot_ref, self.source_id] = {**named, "content": self.content}
        return Reference(**named, quote=quote)


@dataclass(frozen=True)
class Child:
    """A delegated run."""

    envelope: Envelope
    reference: Reference


class Run:
    """It keeps the account that the harness checks. What goes through the grant may raise
    `GrantError`."""

    def __init__(
        self, invocation_id: str, metadata: Mapping[str, Any], grant: Grant | None = None
    ) -> None:
        self._grant = grant
        self.invocation_id = invocation_id
        self._metadata = metadata
        self._evidence: dict[tuple[str, str], Json] = {}
        self._spans: list[Json] = []

    @property
    def has_grant(self) -> bool:
        """False only where the harness is not being served, or something else calls the agent."""
        return self._grant is not None

    @property
    def project(self) -> Json | None:
        """The summary of the project that the caller named, if it named one."""
        return self._metadata.get("dd.project")

    async def read(self, snapshot_ref: str, source_id: str) -> Item:
        """Read a pinned record through the harness, which so witnesses it."""
        record = await self._granted().record(snapshot_ref, source_id)
        return self._item(record)

    async def search(self, snapshot_ref: str, query: str, limit: int = 10) -> list[Item]:
        """The best matches in a pinned source, witnessed likewise."""
        return [self._item(hit) for hit in await self._granted().search(snapshot_ref, query, limit)]

    async def chat(self, model: str, messages: str | list[Json], **options: Any) -> str:
        """Ask a model target. `options` are those of OpenAI's chat completions."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        answer = await self._granted().chat({"model": model, "messages": messages, **options})
        return str(answer["choices"][0]["message"].get("content") or "")

    async def delegate(self, agent_id: str, document: Json) -> Child:
        """Make a governed child run. A child that fails is an envelope like any other."""
        envelope = await self._granted().delegate(agent_id, document)
        cited = f"invocation:{envelope['invocation_id']}"
        reference = Reference(source_id=cited, content_hash=content_hash(envelope))
        return Child(Envelope.model_validate(envelope), reference)

    def cite(
        self, record: Json, *, source_id: str, snapshot_ref: str, quote: str | None = None
    ) -> Reference:
        """Cite a record that the agent read from its own copy of a source."""
        cited = {"source_id": source_id, "content_hash": content_hash(record)}
        pinned = {**cited, "snapshot_ref": snapshot_ref}
        if (snapshot_ref, source_id) not in self._evidence:
            self._evidence[snapshot_ref, source_id] = {**pinned, "content": record}
            self._span("retrieval", _now(), pinned)
        return Reference(**pinned, quote=quote)

    def cite_input(self, quote: str | None = None) -> Reference:
        """Cite the caller's input."""
        return Reference(
            source_id=self._metadata["dd.input_ref"],
            content_hash=self._metadata["dd.input_hash"],
            quote=quote,
        )

    @contextmanager
    def model_call(self, model: str) -> Iterator[None]:
        """Declare a model call that the agent makes on its own."""
        start = _now()
        try:
            yield
        finally:
            self._span("chat", start, {"gen_ai.request.model": model})

    def _granted(self) -> Grant:
        if self._grant is None:
            raise GrantError("no-grant", "this call came with no grant")
        return self._grant

    def _item(self, record: Json) -> Item:
        named = (record[name] for name in ("source_id", "snapshot_ref", "content_hash"))
        source_id, snapshot_ref, digest = named
        return Item(source_id, snapshot_ref, digest, record["content"], self._evidence)

    def _span(self, name: str, start: str, attributes: Json) -> None:
        self._spans.append({"name": name, "start": start, "end": _now(), "attributes": attributes})

    def _account(self, answer: Answer) -> Json:
        outcome: Json = {"status": answer.status}
        if answer.statement:
            outcome["statement"] = answer.statement
        if answer.degraded:
            outcome["degraded"] = True
        result: Json = {"outcome": outcome}
        if answer.payload is not None:
            fields = answer.payload.model_dump(mode="json", by_alias=True)
            result["payload"] = {"schema_class": type(answer.payload).__name__, **fields}
            result["evidence"] = list(self._evidence.values())
        return {"result": result, "spans": self._spans}


def _now() -> str:
    return datetime.now(UTC).isoformat()
