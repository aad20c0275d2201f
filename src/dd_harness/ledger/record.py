"""A run as the ledger holds it."""

import hashlib
from collections.abc import Sequence
from typing import cast

from dd_harness.base.cached import cached_property
from dd_harness.domain.answer import Output, weight_of
from dd_harness.domain.principal import Principal
from dd_harness.domain.request import Kind, Request
from dd_harness.ledger import kinds
from dd_harness.ledger.entries import Draft, Entry
from dd_harness.ledger.kinds import B, Earlier, Ending, F, Opening, Review, RunBody, RunFacts
from dd_harness.ledger.store import Query, Reader, Store
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical, content_hash

WORKING = "working"
WAITING = "waiting"
"""For a steward. Every other state of a run is that of its A2A task."""
ANSWERS = (kinds.RESULT, kinds.REFERRAL, kinds.PAUSE)
"""The kinds of entry that hold an envelope."""


def facts_in(entry: Entry) -> RunFacts:
    """The facts of an entry of a run, whatever its kind."""
    return cast(RunFacts, entry.facts)


def opening_in(entry: Entry) -> Opening | None:
    """The opening of the attempt that this entry of a run began, if it began one."""
    return cast(RunBody, entry.body).get("run") if entry.body else None


def answer_in(entry: Entry) -> Entry[RunFacts, Ending] | None:
    """The entry with its types, if it is of a kind that holds an envelope."""
    return cast("Entry[RunFacts, Ending]", entry) if entry.kind in ANSWERS else None


class Record:
    """A run's entries, unfiltered. Whatever leaves the harness goes through `view` instead."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = tuple(entries)
        self.id = str(entries[0].run)
        self.facts: RunFacts = {}
        self.opening = cast(Opening, {})
        """What the run's newest attempt began with. Empty once erased."""
        answer = None
        for entry in entries:
            self.facts |= facts_in(entry)
            self.opening = opening_in(entry) or self.opening
            answer = answer_in(entry) or answer
        self.answer = None if self.facts.get("state") == WORKING else answer
        """The entry with the envelope that now stands, final or interim."""
        self.ending = (self.answer and self.answer.body) or cast(Ending, {})
        """The body of that entry. Empty while the run works, and once it is erased."""
        self._envelope: tuple[bytes, str] | None = None

    @classmethod
    async def load(cls, store: Reader, invocation_id: str) -> "Record | None":
        entries = await store.entries(invocation_id)
        return cls(entries) if entries else None

    @classmethod
    async def newest(cls, store: Reader, query: Query) -> "Record | None":
        rows = await store.runs(query, limit=1)
        return await cls.load(store, rows[0].id) if rows else None

    async def extended(self, store: Store, draft: Draft) -> "Record":
        """Write the run's next entry. Raises `Conflict` if the run has moved on."""
        return Record([*self.entries, await store.append(draft, expect=self.version)])

    @property
    def version(self) -> int:
        return len(self.entries)

    @property
    def state(self) -> str:
        return self.facts["state"]

    @property
    def erased(self) -> bool:
        return self.entries[0].body is None

    @property
    def kind(self) -> Kind:
        """Once its entries are erased, a guard's run cannot be told from another child."""
        if "step" in self.facts:
            return "step"
        if "tool" in self.facts:
            return "tool"
        if "parent" in self.facts:
            return "guard" if "guard_s" in self.opening.get("request", ()) else "child"
        return "evaluation" if "evaluation" in self.facts else "call"

    @property
    def idempotent(self) -> bool:
        """Whether its agent, when the run began, could safely be asked twice."""
        return "idempotent" in self.opening

    @property
    def did_nothing(self) -> bool:
        """It failed, and neither its agent nor any other can have acted."""
        envelope = self.envelope
        failed_first = "problem" in envelope and "effect" not in envelope["problem"]
        return failed_first and not (envelope.get("children") or envelope.get("usage"))

    def canonical_envelope(self) -> tuple[bytes, str]:
        """The envelope's canonical form and its SHA-256, which a receipt and a crate both need."""
        if self._envelope is None:
            form = canonical(self.ending["envelope"])
            self._envelope = form, hashlib.sha256(form).hexdigest()
        return self._envelope

    @property
    def updated(self) -> str:
        """When the state last changed."""
        return next(entry.at for entry in reversed(self.entries) if "state" in facts_in(entry))

    def belongs_to(self, owner: str) -> bool:
        """An app, which could name any of its users, reads their runs without naming them."""
        return owner in (self.facts["owner"], self.facts.get("app"))

    # From the facts, which outlast an erasure

    @property
    def agent_id(self) -> str:
        return self.facts["agent"]

    @property
    def task_id(self) -> str:
        return self.facts["task"]

    @property
    def tenant(self) -> str:
        """A pseudonym, as `owner` is."""
        return self.facts["tenant"]

    @property
    def owner(self) -> str:
        return self.facts["owner"]

    @property
    def parent(self) -> str | None:
        return self.facts.get("parent")

    @property
    def previous(self) -> str | None:
        """The run of its task's turn before."""
        return self.facts.get("previous")

    @property
    def evaluation(self) -> str | None:
        """The evaluation that it is part of, at whatever depth."""
        return self.facts.get("evaluation")

    @property
    def durable(self) -> bool:
        """Whether it is a workflow's run, which can go on from its own entries."""
        return "durable" in self.facts

    @property
    def status(self) -> str | None:
        """That of its envelope's outcome."""
        return self.facts.get("status")

    @property
    def problem(self) -> str | None:
        """The slug of the problem with which it failed."""
        return self.facts.get("problem")

    @property
    def expires(self) -> str | None:
        """Until when it waits for a steward or for its next turn."""
        return self.facts.get("expires")

    @property
    def awaits(self) -> list[str]:
        """The steps for which a workflow last paused."""
        return self.facts.get("awaits", [])

    @property
    def replica(self) -> str | None:
        """The replica that last worked on it."""
        return self.facts.get("replica")

    # From the newest attempt's opening. Those with no default raise `KeyError` once it is erased.

    @property
    def request(self) -> Request:
        """As it was stored: after redaction, and without headers."""
        return Request(**self.opening["request"])

    @property
    def message(self) -> Json | None:
        """The caller's message. `None` once the run is erased."""
        if (request := self.opening.get("request")) is None:
            return None
        data = {"agent_id": self.agent_id, "input": request["input"]}
        made = {"messageId": self.id, "role": "ROLE_USER", "parts": [{"data": data}]}
        return made | dict(request.get("message", {}))

    @property
    def request_is_partial(self) -> bool:
        """Whether `request` is less than what was asked, which is then sealed while it waits."""
        return "request_digest" in self.opening

    @property
    def principal(self) -> Principal:
        return Principal.restored(self.opening["principal"])

    @property
    def tool_of(self) -> str | None:
        """Of a tool call: the agent that made it."""
        return self.request.tool_of if self.kind == "tool" else None

    @property
    def lineage(self) -> tuple[str, ...]:
        """The agents of the runs above it, the topmost first."""
        return tuple(self.opening.get("lineage", ()))

    @property
    def turn(self) -> int:
        return self.opening["turn"]

    @property
    def upstream(self) -> Json:
        """The ids by which the agent knows the conversation and the task."""
        return self.opening["upstream"]

    @property
    def trace_id(self) -> str | None:
        return self.opening.get("trace_id")

    @property
    def traceparent(self) -> str:
        """Makes a later attempt a child of this one's span."""
        return f"00-{self.opening['trace_id']}-{self.opening['span_id']}-01"

    @property
    def context_id(self) -> str:
        return self.opening.get("context_id", "")

    @property
    def earlier(self) -> Earlier:
        return self.opening.get("earlier", {})

    @property
    def external(self) -> bool:
        """Whether its agent was outside the institution's boundary."""
        return "external" in self.opening

    @property
    def forwarded(self) -> list[str] | None:
        """The names of the headers that its agent was sent, if it is ever sent any."""
        return self.opening.get("forwarded")

    @property
    def is_plain(self) -> bool:
        return "grounding_mode" not in self.opening

    # From the answer that stands. They are empty while the run works, and once it is erased.

    @property
    def envelope(self) -> Json:
        return self.ending.get("envelope", {})

    @property
    def reply(self) -> Json:
        """The agent's own `Output`, as stored."""
        return self.ending.get("reply", {})

    @property
    def released(self) -> Output | None:
        """A plain agent's own messages and artifacts, if the caller got them."""
        if self.ending.get("released") != "reply":
            return None
        output = Output(**self.reply)
        output.task_id = output.context_id = None
        return output

    @cached_property
    def parts_hash(self) -> str | None:
        """Of what was released. Kept, like its weight, since each subscriber gets a receipt."""
        return content_hash(output.parts) if (output := self.released) else None

    @cached_property
    def released_weight(self) -> int:
        return weight_of(self.released, self.ending.get("envelope"))

    @property
    def said(self) -> list[Json]:
        """What this turn adds to its task's history."""
        asked = [self.message] if self.message and not self.request.follows else []
        return asked + (output.messages if (output := self.released) else [])

    @property
    def spans(self) -> list[Json]:
        return self.ending.get("spans", [])

    @property
    def review(self) -> Review | None:
        referral = kinds.REFERRAL.of(self.answer)
        return referral.body["review"] if referral and referral.body else None

    # From the entries

    @property
    def called(self) -> bool:
        """Whether its agent may have been called: an intent is on disk."""
        return bool(self.of_kind(kinds.INTENT))

    @property
    def referral(self) -> Entry[kinds.WaitingFacts, kinds.ReferralBody] | None:
        """Its newest referral, whether or not that has been decided."""
        return next(reversed(self.of_kind(kinds.REFERRAL)), None)

    @property
    def held(self) -> kinds.ReferralBody | None:
        """The newest referral that held an agent's reply for a steward."""
        bodies = (entry.body for entry in reversed(self.of_kind(kinds.REFERRAL)))
        return next((body for body in bodies if body and "reply" in body), None)

    def of_kind(self, kind: kinds.EntryKind[F, B]) -> list[Entry[F, B]]:
        return kinds.EntryKind.among(kind, self.entries)
