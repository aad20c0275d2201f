"""Checks A2A 1.0 JSON and keeps only the protocol's own fields.

The SDK's types go through protobuf, which turns `3` into `3.0` and rounds large integers.
"""

import re
from collections.abc import Mapping
from typing import Any

from dd_harness.agents.events import STATES, Chunk, Event, Result, Status
from dd_sdk.documents import Json

MAX_ID_LENGTH = 256

WIRE_STATES = {state: "TASK_STATE_" + state.upper().replace("-", "_") for state in sorted(STATES)}
_STATES = {wire: state for state, wire in WIRE_STATES.items()}
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]*={0,2}")
_TYPE_NAMES = {str: "a string", dict: "an object", list: "an array", bool: "true or false"}

_PART = {"text": str, "raw": str, "url": str, "filename": str, "mediaType": str, "metadata": dict}
_HOLDER = {"parts": list, "metadata": dict, "extensions": list}
_IDS = {"taskId": str, "contextId": str}
_MESSAGE = {"messageId": str, "role": str, **_IDS, **_HOLDER, "referenceTaskIds": list}
_ARTIFACT = {"artifactId": str, "name": str, "description": str, **_HOLDER}
_UPDATE = {**_IDS, "metadata": dict}
_TASK = {"id": str, **_UPDATE, "status": dict, "artifacts": list, "history": list}
_EVENT = {"task": dict, "message": dict, "statusUpdate": dict, "artifactUpdate": dict}


class Malformed(ValueError):
    """Names a place and what is wanted there, and quotes nothing."""


def camel(key: str) -> str:
    return re.sub(r"_(.)", lambda m: m[1].upper(), key) if "_" in key else key


def fields(value: object, place: str, types: Mapping[str, type], *required: str) -> Json:
    """The named fields of an object. As in ProtoJSON, snake case is accepted and null is absent."""
    if not isinstance(value, dict):
        raise Malformed(f"{place} must be an object")
    kept: Json = {}
    for key, item in value.items():
        name = camel(key) if "_" in key else key
        if name not in types or item is None:
            continue
        if type(item) is not (wanted := types[name]):
            if wanted is not int or not re.fullmatch(r"-?\d{1,10}(\.0)?", str(item)):
                what = _TYPE_NAMES.get(wanted, "a whole number")
                raise Malformed(f"{place}.{name} must be {what}")
            item = int(float(item))
        if wanted is str and len(item) > MAX_ID_LENGTH and name.endswith(("Id", "id")):
            raise Malformed(f"{place}.{name} is over the limit of {MAX_ID_LENGTH} characters")
        kept[name] = item
    for name in required:
        if not kept.get(name):
            raise Malformed(f"{place}.{name} is missing or empty")
    return kept


def state(wire: str, place: str) -> str:
    if wire not in _STATES:
        raise Malformed(f"{place} is not a task state")
    return _STATES[wire]


def message(value: object, place: str) -> Json:
    checked = _with_parts(fields(value, place, _MESSAGE, "messageId", "role"), place)
    if checked["role"] not in ("ROLE_USER", "ROLE_AGENT"):
        raise Malformed(f"{place}.role must be ROLE_USER or ROLE_AGENT")
    return checked


def event(value: object) -> Event:
    """An agent's `StreamResponse` or `SendMessageResponse`, less the ids and keys that are ours."""
    given = fields(value, "result", _EVENT)
    if len(given) != 1:
        raise Malformed("result must hold one task, message, statusUpdate or artifactUpdate")
    ((kind, inner),) = given.items()
    if kind == "message":
        context_id = fields(inner, kind, _IDS).get("contextId")
        return Result(Status("completed", _said(inner, kind), context_id=context_id), bare=True)
    if kind == "statusUpdate":
        update = fields(inner, kind, {**_UPDATE, "status": dict}, "status")
        return _status(update, update.get("taskId"), kind)
    if kind == "artifactUpdate":
        types = {**_UPDATE, "artifact": dict, "append": bool, "lastChunk": bool}
        update = without_reserved(fields(inner, kind, types, "artifact"))
        flags = update.get("append", False), update.get("lastChunk", False)
        return Chunk(_artifact(update["artifact"], "artifact"), *flags, update.get("metadata"))
    task = fields(inner, kind, _TASK, "id", "status")
    artifacts = tuple(_artifact(a, "task.artifacts[]") for a in task.get("artifacts", ()))
    history = (_said(m, "task.history[]") for m in task.get("history", ()))
    own = tuple(m for m in history if m["role"] == "ROLE_AGENT")
    return Result(_status(task, task["id"], kind), artifacts, own)


def without_reserved(holder: Json) -> Json:
    """Drop `dd.` keys from a holder's metadata: only the harness speaks under that prefix."""
    metadata = holder.get("metadata")
    if not metadata or not any(key.startswith("dd.") for key in metadata):
        return holder
    return {**holder, "metadata": {k: v for k, v in metadata.items() if not k.startswith("dd.")}}


def _status(holder: Json, task_id: str | None, place: str) -> Status:
    status = fields(holder["status"], f"{place}.status", {"state": str, "message": dict}, "state")
    said = _said(status["message"], f"{place}.status.message") if "message" in status else None
    metadata = without_reserved(holder).get("metadata")
    now = state(status["state"], f"{place}.status.state")
    given = holder["status"].get("timestamp")
    stamp = given if isinstance(given, str) else None
    return Status(now, said, metadata, task_id, holder.get("contextId"), stamp)


def _said(value: object, place: str) -> Json:
    return {k: v for k, v in without_reserved(message(value, place)).items() if k not in _IDS}


def _artifact(value: object, place: str) -> Json:
    return without_reserved(_with_parts(fields(value, place, _ARTIFACT, "artifactId"), place))


def _with_parts(holder: Json, place: str) -> Json:
    for name in ("extensions", "referenceTaskIds"):
        if name in holder and not all(isinstance(item, str) for item in holder[name]):
            raise Malformed(f"{place}.{name} must hold strings")
    parts = enumerate(holder.get("parts", ()))
    return {**holder, "parts": [_part(part, f"{place}.parts[{n}]") for n, part in parts]}


def _part(value: Any, place: str) -> Json:
    part = fields(value, place, _PART)
    contents = len(part.keys() & {"text", "raw", "url"})
    if "data" in value and (value["data"] is not None or not contents):
        part["data"] = value["data"]
        contents += 1
    if contents != 1:
        raise Malformed(f"{place} must hold exactly one of text, data, raw and url")
    raw = part.get("raw")
    if raw and (not _BASE64.fullmatch(raw) or len(raw.rstrip("=")) % 4 == 1):
        raise Malformed(f"{place}.raw must be base64")
    return part
