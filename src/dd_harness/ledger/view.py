"""What one principal may see of a run. Tasks, routes, crates, push and delegation all ask here."""

from collections.abc import Sequence
from typing import Any

from dd_harness.base.cached import cached_property
from dd_harness.base.room import aside
from dd_harness.domain.answer import weight_of
from dd_harness.domain.principal import Principal
from dd_harness.ledger import receipts, tallies
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.kinds import CLOSED, DECISION, LATE, AgentError, DecisionBody
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query, Reader, Tally
from dd_sdk.contract import Envelope
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

OF_CONTENT = ("E1", "Q1")
"""The rules that compare what the agent shows of a record. S2 compares only the hash it gives."""


def as_compared(sources: Sequence[Json], findings: Sequence[Json]) -> list[Json]:
    """Stored source checks. Older ledgers say `verified` of a record that broke E1 or Q1."""
    unlike = {f.get("found", {}).get("source_id") for f in findings if f["rule"] in OF_CONTENT}
    return [
        {**check, "status": "mismatch"}
        if check["status"] == "verified" and check.get("source_id") in unlike
        else check
        for check in sources
    ]


OVERSEERS = frozenset({"auditor", "steward"})


def owner_of(keys: Keys, principal: Principal) -> str:
    return keys.pseudonym("owner", *principal.key)


def tenant_of(keys: Keys, principal: Principal) -> str:
    """An evaluation is a tenant of its own, so that nobody's lists or queues hold its runs."""
    return keys.pseudonym("tenant", *principal.realm)


def context_of(keys: Keys, context_id: str) -> str:
    return keys.pseudonym("context", context_id)


def keyed_hash(keys: Keys, invocation_id: str, digest: str) -> str:
    """Stands for the hash of redacted text, against which a reader could otherwise test guesses."""
    return "".join(keys.pseudonym("hash", invocation_id, digest, half) for half in "12")


def unnamed(envelope: Json) -> Json:
    """A child's envelope as the agent that delegated gets it, with the caller's name nowhere.

    The envelopes that it quotes lose the name too, and are cited by their new hashes, since
    guesses at the name could be tested against the old ones.
    """
    who = {"principal_id": "urn:dd-harness:caller", "name": "The caller"}
    who |= {name: envelope["acting_for"][name] for name in ("principal_kind", "assurance")}
    if not envelope.get("children"):
        return envelope | {"acting_for": who}
    hashes: dict[str, str] = {}

    def renamed(value: Any) -> Any:
        if isinstance(value, list):
            return [renamed(item) for item in value]
        if not isinstance(value, dict):
            return value
        made = {name: renamed(item) for name, item in value.items()}
        if "acting_for" in value and "invocation_id" in value:
            made["acting_for"] = who
        if isinstance(old := value.get("content_hash"), str):
            if made.get("content") != value.get("content"):
                hashes[old] = content_hash(made["content"])
            made["content_hash"] = hashes.get(old, old)
        return made

    renamed(envelope)  # a citation may come before the content, which gives its new hash
    whole: Json = renamed(envelope)
    return whole


def citing(keys: Keys, source_id: str) -> str:
    """The tag of the runs that cite a record."""
    return keys.pseudonym("cited", source_id)


def citing_in_any_case(keys: Keys, source_id: str) -> str:
    """The tag that leads to a record's id from the same in another case."""
    return keys.pseudonym("cited in any case", source_id.lower())


def tags_citing(keys: Keys, source_id: str) -> list[str]:
    is_mixed = source_id not in (source_id.lower(), source_id.upper())
    return [citing(keys, source_id), *([citing_in_any_case(keys, source_id)] if is_mixed else ())]


def in_project(keys: Keys, project: str) -> str:
    """The tag of the runs that name a project."""
    return keys.pseudonym("project", project)


def visible_to(keys: Keys, principal: Principal) -> Query:
    """The runs of which `view` gives this principal anything."""
    if principal.roles & OVERSEERS:
        return Query(tenant=tenant_of(keys, principal))
    return Query(owner=owner_of(keys, principal))


def view(store: Reader, record: Record, principal: Principal) -> "View | None":
    """`None` where the run is not theirs to see."""
    if principal.roles & OVERSEERS and record.tenant == tenant_of(store.keys, principal):
        return View(store, record, overseer=True)
    if record.belongs_to(owner_of(store.keys, principal)):
        return View(store, record)
    return None


class View:
    """A run as its caller sees it or, with `overseer`, as an auditor does."""

    def __init__(self, store: Reader, record: Record, *, overseer: bool = False) -> None:
        self._store = store
        self._record = record
        self._overseer = overseer
        self.id = record.id
        self.state = record.state
        self.erased = record.erased
        self.agent_id = record.agent_id
        self.task_id = record.task_id
        self.parent = record.parent
        self.expires = record.expires
        self.context_id = record.context_id
        self.trace_id = record.trace_id
        self.is_plain = record.is_plain
        self.earlier = record.earlier
        self.request = record.opening.get("request")
        self.document = record.ending.get("envelope")
        """The envelope as JSON. `None` while the run works, and once it is erased."""
        self.canonical_envelope = record.canonical_envelope
        self.message = record.message
        self.output = record.released

    def weight(self) -> int:
        """For `aside`, where all of the run is worked on."""
        return weight_of(self.output, self.request, self.document, self.earlier)

    def as_caller(self) -> "View":
        """The same run, with nothing that only an overseer sees."""
        return View(self._store, self._record) if self._overseer else self

    def for_agent(self) -> "View":
        """The same run for the agent that delegated it, which may not learn who is asking.

        It has no receipt, since that signs the hash of an envelope that names them.
        """
        seen = View(self._store, self._record)
        seen.document, seen.receipt = self.document and unnamed(self.document), None
        return seen

    @property
    def acting_for(self) -> Json | None:
        """Who asked, also while the run works. `None` once it is erased."""
        stored = self._record.opening.get("principal")
        return Principal.restored(stored).acting_for() if stored else None

    @cached_property
    def envelope(self) -> Envelope:
        return Envelope.model_validate(self.document)

    @property
    def started(self) -> str:
        return self._record.entries[0].at

    @property
    def updated(self) -> str:
        return self._record.updated

    @property
    def answered(self) -> str | None:
        return self._record.answer.at if self._record.answer else None

    async def signed(self) -> "View":
        """With its receipt made, which takes the hash of all that it released."""
        await aside(self._record.released_weight, lambda: self.receipt)
        return self

    @cached_property
    def receipt(self) -> str | None:
        if self._record.answer is None or self.document is None:
            return None
        if not receipts.is_ours(self._store.keys, self._record.answer):
            return None
        released = {"envelope_hash": self.canonical_envelope()[1]}
        if parts_hash := self._record.parts_hash:
            released["parts_hash"] = parts_hash
        if asked := self._record.ending.get("request_hash"):
            released |= {"agent": self.document["agent_id"], "request_hash": asked}
        return receipts.receipt(
            self._store.keys, self._store.ledger_id, self._record.answer, released
        )

    @property
    def answer(self) -> str | None:
        """`given`, `withheld` or `none`, once the run has ended."""
        return tallies.answer_of(self._store.keys, self._record)

    @property
    def tallies(self) -> list[Tally]:
        return [
            Tally(**one) for one in tallies.of_record(self._store.keys, self._record)["tallies"]
        ]

    @property
    def decisions(self) -> list[DecisionBody]:
        """Of stewards and the assessor, oldest first."""
        return [entry.body for entry in self._record.of_kind(DECISION) if entry.body]

    @property
    def closure(self) -> str | None:
        """Why a paused task was ended without another turn."""
        closed = self._record.of_kind(CLOSED)
        return closed[-1].body["detail"] if closed and closed[-1].body else None

    @property
    def agent_error(self) -> AgentError | None:
        """A plain agent's typed error: its code, and its message where no check holds its text."""
        return self._record.ending.get("agent_error")

    @property
    def spans(self) -> list[Json]:
        spans = self._record.spans
        if self._overseer or self._record.ending.get("released"):
            return spans
        return [span for span in spans if span["origin"] == "harness"]

    @property
    def withheld(self) -> Json | None:
        """What the agent said and the caller did not get. `None` but for an overseer."""
        if not self._overseer:
            return None
        ending = self._record.ending
        late = [entry.body["reply"] for entry in self._record.of_kind(LATE) if entry.body]
        reply = None if ending.get("released") else ending.get("reply")
        if reply is None and not ending.get("released"):  # a held result that was never approved
            reply = held["reply"] if (held := self._record.held) else None
        if (kept := ending.get("withheld")) is None:
            return {"reply": reply, "late": late}
        sources = as_compared(kept["sources"], kept["findings"])
        return {"reply": reply, **kept, "sources": sources, "late": late}
