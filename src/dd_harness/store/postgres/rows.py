"""Entries and queries in the form that the tables and functions of `001_ledger.sql` take."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from dd_harness.store.entries import Entry, Head
from dd_harness.store.facts import row_changes
from dd_harness.store.protocol import Query, Row
from dd_sdk.documents import Json

MAX_NAME_BYTES = 2000
"""Of a key, a tag, a counter's name or a field of a row. An index takes little more."""

_ESCAPE = re.compile(r"\\(.)")
_CONDITIONS = {
    "states": "state = ANY (%s)",
    "tag": "position IN (SELECT position FROM dd_tags WHERE tag = %s)",
    "since": "started >= %s",
    "until": "started < %s",
    "updated_since": "updated >= %s",
    "expired_by": "expires <= %s",
}
# `OFFSET 0` keeps it one probe of an index for each run, and not a join of the table with itself.
_SUPERSEDED = """EXISTS (SELECT FROM dd_runs later WHERE later.context = dd_runs.context
    AND later.position > dd_runs.position AND later.owner || '' = dd_runs.owner OFFSET 0)"""


def escaped(text: str) -> str:
    """PostgreSQL's text cannot hold NUL. A prefix stays a prefix."""
    if not text.isascii():  # a lone surrogate can be asked for, though it cannot be stored
        text = text.encode(errors="replace").decode()
    return text.replace("\\", "\\\\").replace("\0", "\\0")


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: "\0" if found[1] == "0" else found[1], text)


def row_of(fields: Sequence[Any]) -> Row:
    return Row._make(unescaped(f) if isinstance(f, str) and "\\" in f else f for f in fields)


def derived(entry: Entry) -> Json:
    """What `dd_derive` makes of an entry."""
    facts = entry.facts
    made: Json = {"seq": entry.seq, "kind": _name(entry.kind)}
    if keys := facts.get("keys"):
        made["keys"] = [_name(key) for key in keys]
    if counts := facts.get("counts"):
        made["counts"] = {_name(name): amount for name, amount in counts.items()}
    if entry.run is not None:
        row = row_changes(entry) | ({"replica": facts["replica"]} if "replica" in facts else {})
        made["run"] = _name(entry.run)
        made["row"] = {name: _name(v) if isinstance(v, str) else v for name, v in row.items()}
        if tags := facts.get("tags"):
            made["tags"] = [_name(tag) for tag in tags]
        if previous := facts.get("previous"):
            made["previous"] = _name(previous)
    elif entry.kind == "erasure":
        made["erased_runs"] = [_name(run) for run in facts["runs"]]
    elif entry.kind == "key":
        made["kid"] = facts["jwk"]["kid"]
    return made


def as_json(value: object) -> str:
    return orjson.dumps(value).decode()


def heads_as_json(heads: Mapping[str, Head]) -> str:
    return as_json({escaped(chain): [at.seq, escaped(at.hash)] for chain, at in heads.items()})


def matching(query: Query) -> tuple[str, list[Any]]:
    """The `FROM … WHERE …` of a query's runs, and its values."""
    conditions = ["true"]
    values: list[Any] = []
    for name, value in vars(query).items():
        if value is None:
            continue
        if name == "last_in_conversation":
            conditions.append(f"NOT {_SUPERSEDED}" if value else _SUPERSEDED)
        elif name == "states" and len(value) == 1:  # an index gives one state's runs in order
            conditions.append("state = %s")
            values.append(escaped(value[0]))
        else:
            conditions.append(_CONDITIONS.get(name, f"{name} = %s"))
            if name == "states":
                values.append([escaped(state) for state in value])
            else:
                values.append(escaped(value) if isinstance(value, str) else value)
    return f"FROM dd_runs WHERE {' AND '.join(conditions)}", values


def _name(text: str) -> str:
    text = escaped(text)
    if len(text) > MAX_NAME_BYTES // 4 and len(text.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"a name among the facts is over the limit of {MAX_NAME_BYTES} bytes")
    return text
