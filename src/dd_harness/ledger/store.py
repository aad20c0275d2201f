"""What the rest of the harness asks of a store, and what an entry's facts mean to one.

All derived state comes from entries' facts. Four facts have a meaning to the store itself:

- `keys`: names that only one entry in the whole ledger may hold;
- `counts`: whole amounts to add to named counters;
- `tags`: names by which the entry's run can be found;
- `tallies`: amounts for reports, each with the fields of a `Tally`. Those of an entry that has no
  run also say their `tenant`, and when they `started`.

The facts named like the fields of `Row` are merged, in order, into the row of the entry's run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from dd_harness.base.errors import HarnessError
from dd_harness.ledger.entries import AnyEntry, Draft, Entry
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.kinds import ActorBody, ActorFacts, KeyFacts
from dd_sdk.documents import MAX_INTEGER, Json


class Conflict(HarnessError):
    """An append lost: the run had moved on, a key was taken, or a counter was at its limit."""

    def __init__(self, what: Literal["version", "key", "counter"], name: str) -> None:
        super().__init__(f"conflict on {what} {name}")
        self.what = what
        self.name = name


class Row(NamedTuple):
    """The summary of a run. `tenant`, `owner` and `context` are pseudonyms."""

    position: int
    """Orders runs by when they began, and serves as a cursor."""
    id: str
    version: int
    started: str
    updated: str
    latest: bool
    """No later turn of its task exists."""
    tenant: str
    owner: str
    agent: str
    task: str
    context: str
    parent: str | None
    state: str
    status: str | None
    problem: str | None
    expires: str | None
    answer: str | None = None
    """`given`, `withheld` or `none`. It is set with the run's tallies."""
    erased: bool = False


class Tally(NamedTuple):
    """Amounts of one sort, added up. `owner` and `approver` are pseudonyms."""

    agent: str = ""
    owner: str = ""
    problem: str = ""
    approver: str = ""
    currency: str = ""
    runs: int = 0
    refused: int = 0
    withheld: int = 0
    approved: int = 0
    approvals: int = 0
    metered_runs: int = 0
    unmetered_runs: int = 0
    unpriced_runs: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    millionths: int = 0
    """Of the currency."""
    rest: int = 0
    """In billionths of a millionth."""


SORTS, AMOUNTS = Tally._fields[:5], Tally._fields[5:]


@dataclass(frozen=True)
class Query:
    """Which runs. Every field that is given must hold."""

    id: str | None = None
    tenant: str | None = None
    owner: str | None = None
    agent: str | None = None
    task: str | None = None
    context: str | None = None
    parent: str | None = None
    states: Sequence[str] | None = None
    status: str | None = None
    answer: str | None = None
    """Also gives the failed runs that have no `answer`, for the caller to look into."""
    latest: bool | None = None
    tag: str | None = None
    since: str | None = None
    until: str | None = None
    updated_since: str | None = None
    expired_by: str | None = None
    erased: bool | None = None
    last_in_conversation: bool | None = None
    """The newest run of its owner in its context."""
    id_part: str | None = None
    """Any part of its id. This reads every run that the other fields leave."""
    newest_per: Literal["owner", "agent"] | None = None
    """Of the runs that the other fields leave, one for each. This reads them all, too."""


class Reader(Protocol):
    """The ledger, to read. Nothing is visible before it is durable."""

    ledger_id: str
    keys: Keys

    async def entries(self, run: str, *, alone: bool = False) -> list[Entry]:
        """A run's entries, in the order of its versions.

        `alone` leaves out the messages and artifacts of its task's earlier turns, and so reads no
        other run. That suits a list, and neither a task nor a receipt.
        """

    async def scan(
        self, kind: str, *, after: int = 0, limit: int = 1000
    ) -> list[tuple[int, Entry]]:
        """Entries of one kind that belong to no run, oldest first, each with its cursor."""

    async def runs(
        self,
        query: Query,
        *,
        limit: int = 50,
        after: Row | None = None,
        order: Literal["newest", "oldest", "updated"] = "newest",
    ) -> list[Row]:
        """One page of runs. `after` is the last row of the page before."""

    async def count(self, query: Query) -> int: ...

    async def tallies(self, query: Query) -> tuple[list[Tally], list[str]]:
        """The sums, and the ids of the runs that have no tallies, both as of one moment.

        The query may have a `tenant`, an `owner`, `since` and `until`.
        """

    async def holder(self, key: str) -> Entry | None:
        """The entry that holds a key."""

    async def counter(self, name: str) -> int: ...

    async def public_keys(self) -> list[Json]:
        """Every key that has ever signed for this ledger, as JWKs."""

    async def close(self) -> None: ...


class Store(Reader, Protocol):
    async def append(
        self, draft: Draft, *, expect: int | None = None, reserve: Mapping[str, int] | None = None
    ) -> Entry:
        """Write one entry durably, or raise `Conflict` or `Refused` and write nothing.

        `expect` is the number of entries that the draft's run must have so far. `reserve` gives,
        for counters in the draft's `counts`, the limit that each may not pass.
        """

    async def erase(
        self, runs: Sequence[str], key_prefixes: Sequence[str], facts: ActorFacts, body: ActorBody
    ) -> Entry:
        """Record an erasure, then remove the bodies of the runs' entries and of the keys' holders.

        An entry that one of the runs gets later is stored with an empty body.
        """

    async def rotate_key(self, facts: ActorFacts, body: ActorBody) -> Entry[KeyFacts, ActorBody]:
        """Publish a new signing key, vouched for by the old one, and sign with it from now on."""

    async def checkpoint(self) -> str:
        """A signed statement of every chain's head, as it is now."""

    async def writable(self) -> bool:
        """Whether an append is likely to succeed. After a failure, asking tries to recover."""


MERGED = Row._fields[Row._fields.index("tenant") : Row._fields.index("erased")]
_COLLECTIONS = frozenset({"keys", "tags", "counts", "tallies"})


def check_indexable(facts: Json) -> None:
    """An entry is for ever, so one that the index cannot take would stop every later start."""
    for name, value in facts.items():
        if type(value) is str and name not in _COLLECTIONS:
            continue
        if name in ("keys", "tags"):
            fits = isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)
        elif name == "counts":
            fits = isinstance(value, dict) and all(
                type(amount) is int and abs(amount) <= MAX_INTEGER for amount in value.values()
            )
        elif name == "tallies":
            fits = isinstance(value, list) and all(map(_is_tally, value))
        else:
            fits = isinstance(value, str | None) or (name not in MERGED and name != "previous")
        if not fits:
            raise ValueError(f"the fact {name!r} has a value that the index cannot hold")


def _is_tally(given: object) -> bool:
    return isinstance(given, dict) and all(
        type(value) is int and 0 <= value <= MAX_INTEGER if name in AMOUNTS else type(value) is str
        for name, value in given.items()
    )


def row_changes(entry: AnyEntry) -> Json:
    """The fields of its run's `Row` that an entry sets."""
    facts = entry.facts
    row = {name: facts[name] for name in MERGED if name in facts}
    row["version"] = facts["version"]
    if "state" in facts:
        row["updated"] = entry.at
    if facts["version"] == 1:
        row |= {"id": entry.run, "started": entry.at, "latest": True, "erased": False}
    return row
