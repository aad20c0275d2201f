"""Turns a `Query` into SQL that walks one well-chosen index, already in the order wanted."""

import sqlite3
from typing import Any

from dd_harness.store.protocol import Query

_NARROW = ("id", "task", "parent", "context", "expired_by")
_BROAD = ("tag", "states", "owner", "status", "agent", "tenant")
"""Likely the most selective first. Either way, each has an index."""
_SAMPLE = 4000
_BY_UPDATE = frozenset({"owner", "latest", "agent", "states", "updated_since"})
"""What `runs_by_update` can answer alone: the queries of `ListTasks`."""
_TABLES = {
    "tag": "tags CROSS JOIN runs USING (position)",
    # This index is not in order of position, so SQLite would rather read every run than sort.
    "expired_by": "runs INDEXED BY runs_by_expiry",
}
_CONDITIONS = {
    "tag": "EXISTS (SELECT 1 FROM tags WHERE tag = ? AND tags.position = runs.position)",
    "since": "started >= ?",
    "until": "started < ?",
    "updated_since": "updated >= ?",
    "expired_by": "expires <= ?",
}
# A run is `in_order` unless the clock had been set back when it began.
_FIRST_SINCE = """position >= (
    SELECT position FROM runs WHERE in_order = 1 AND started >= ? ORDER BY started LIMIT 1)"""
_LAST_BEFORE = """position <= (SELECT max(position) FROM (
    SELECT * FROM (
        SELECT position FROM runs WHERE in_order = 1 AND started < ?
        ORDER BY started DESC, position DESC LIMIT 1)
    UNION ALL SELECT position FROM runs WHERE in_order = 0 AND started < ?))"""


def matching(db: sqlite3.Connection, query: Query, *, by_position: bool) -> tuple[str, list[Any]]:
    """The `FROM … WHERE …` of a query's runs, and its values."""
    given = {name: value for name, value in vars(query).items() if value is not None}
    lead = next((name for name in _NARROW if name in given), None)
    if lead is None and (broad := [name for name in _BROAD if name in given]):
        # SQLite has no statistics here, so count the first few matches of each.
        lead = min(broad, key=lambda name: _sample(db, name, given[name]) if broad[1:] else 0)
    covered = not by_position and "owner" in given and given.keys() <= _BY_UPDATE
    if covered and lead and _sample(db, lead, given[lead]) == _SAMPLE:  # too many to sort
        return _source(given, "owner", "runs INDEXED BY runs_by_update")
    source, values = _source(given, lead)
    if lead not in _NARROW:
        if query.since:
            source, values = f"{source} AND {_FIRST_SINCE}", [*values, query.since]
        if query.until:
            source, values = f"{source} AND {_LAST_BEFORE}", [*values, query.until, query.until]
    return source, values


def _sample(db: sqlite3.Connection, name: str, value: object) -> int:
    source, values = _source({name: value}, name)
    source = "FROM tags WHERE tag = ?" if name == "tag" else source
    count = f"SELECT count(*) FROM (SELECT 1 {source} LIMIT {_SAMPLE})"
    return int(db.execute(count, values).fetchone()[0])


def _source(given: dict[str, Any], lead: str | None, table: str = "") -> tuple[str, list[Any]]:
    conditions = ["TRUE"]
    values: list[Any] = []
    for name, value in given.items():
        if name == "states":
            condition = f"state IN ({', '.join('?' * len(value))})"
        else:
            condition = _CONDITIONS.get(name, f"{name} = ?")
        if name == "tag":
            conditions.append("tag = ?" if name == lead else condition)
        else:  # a `+` before a column keeps SQLite from using its index
            conditions.append(condition if name == lead else f"+{condition}")
        values.extend(value if name == "states" else [value])
    table = table or _TABLES.get(lead or "", "runs")
    return f"FROM {table} WHERE {' AND '.join(conditions)}", values
