"""What the facts of an entry mean to either store."""

from dd_harness.store.entries import Entry
from dd_harness.store.protocol import Row
from dd_sdk.documents import MAX_INTEGER, Json

MERGED = Row._fields[Row._fields.index("tenant") : Row._fields.index("erased")]


def check_indexable(facts: Json) -> None:
    """An entry is for ever, so one that the index cannot take would stop every later start."""
    for name, value in facts.items():
        if name in ("keys", "tags"):
            fits = isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)
        elif name == "counts":
            fits = isinstance(value, dict) and all(
                type(amount) is int and abs(amount) <= MAX_INTEGER for amount in value.values()
            )
        else:
            fits = isinstance(value, str | None) or (name not in MERGED and name != "previous")
        if not fits:
            raise ValueError(f"the fact {name!r} has a value that the index cannot hold")


def row_changes(entry: Entry) -> Json:
    """The fields of its run's `Row` that an entry sets."""
    facts = entry.facts
    row = {name: facts[name] for name in MERGED if name in facts}
    row["version"] = facts["version"]
    if "state" in facts:
        row["updated"] = entry.at
    if facts["version"] == 1:
        row |= {"id": entry.run, "started": entry.at, "latest": True, "erased": False}
    return row
