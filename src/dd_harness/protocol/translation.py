"""A2A 1.0 JSON to and from the two forms of 0.3: JSON-RPC's own, and the ProtoJSON of HTTP+JSON.

Only the protocol's wrapping changes; data and metadata are never looked into. Reading judges
nothing: what it cannot place is left as it is, for `shapes` to refuse.
"""

import base64
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dd_harness.agents.events import SETTLED
from dd_harness.protocol.shapes import WIRE_STATES, camel
from dd_sdk.documents import Json

Step = Callable[[Json], Any]
"""Rewrites one object, and none of those within it."""

_KINDS = {
    "task": "task",
    "message": "message",
    "statusUpdate": "status-update",
    "artifactUpdate": "artifact-update",
}
_WITHIN = {
    "send": {"message": "message", "configuration": "configuration"},
    "configuration": {"taskPushNotificationConfig": "webhook"},
    "event": {shape: shape for shape in _KINDS},
    "task": {"status": "status", "artifacts": "artifact", "history": "message"},
    "tasks": {"tasks": "task"},
    "statusUpdate": {"status": "status"},
    "artifactUpdate": {"artifact": "artifact"},
    "status": {"message": "message"},
    "message": {"parts": "part"},
    "artifact": {"parts": "part"},
    "configs": {"configs": "config"},
}
"""For each shape, the fields of 1.0 that hold another shape, or a list of them."""
_FINAL = frozenset(WIRE_STATES[state] for state in SETTLED)
_WRAPPED = "data_part_compat"
"""How the SDKs mark data that is not an object, which 0.3 can carry only as `{"value": …}`."""


@dataclass(frozen=True)
class Translation:
    version: str
    writers: Mapping[str, Step]
    readers: Mapping[str, Step]

    def write(self, shape: str, value: Json) -> Any:
        """A well-formed value of 1.0, in this form."""
        if not self.writers:
            return value
        if shape == "statusUpdate":
            value = {**value, "final": value["status"]["state"] in _FINAL}
        return self.writers.get(shape, dict)(_within(shape, value, self.write))

    def read(self, shape: str, value: Any) -> Any:
        """Anything in this form, as 1.0."""
        if not self.readers or not isinstance(value, dict) or shape == "card":
            return value
        value = self.readers.get(shape, dict)({camel(k): v for k, v in value.items()})
        return _within(shape, value, self.read)


def _within(shape: str, holder: Json, translate: Callable[[str, Any], Any]) -> Json:
    holder = dict(holder)
    for name, inner in _WITHIN.get(shape, {}).items():
        if isinstance(held := holder.get(name), list):
            holder[name] = [translate(inner, item) for item in held]
        elif held is not None:
            holder[name] = translate(inner, held)
    return holder


def _picked(holder: Json, **names: str) -> Json:
    """The named fields that are there, each under its new name."""
    return {new: holder[old] for old, new in names.items() if holder.get(old) is not None}


def _renamed(holder: Json, **names: str) -> Json:
    return {names.get(name, name): value for name, value in holder.items()}


def _spelled(field: str, spellings: Mapping[str, str]) -> Step:
    def step(holder: Json) -> Json:
        said = holder.get(field)
        return {**holder, field: spellings.get(said, said)} if isinstance(said, str) else holder

    return step


def _inverse(pairs: Mapping[str, str]) -> dict[str, str]:
    return {value: key for key, value in pairs.items()}


def _object(value: Any) -> Json:
    return {camel(k): v for k, v in value.items()} if isinstance(value, dict) else {}


# Parts


def _write_part(part: Json) -> Json:
    rest = _picked(part, metadata="metadata")
    if "text" in part:
        return {"kind": "text", "text": part["text"], **rest}
    if "data" not in part:
        file = _picked(part, raw="bytes", url="uri", filename="name", mediaType="mimeType")
        if "bytes" in file:  # ProtoJSON also allows the URL-safe alphabet, and no padding
            raw = file["bytes"].replace("-", "+").replace("_", "/").rstrip("=")
            file["bytes"] = raw + "=" * (-len(raw) % 4)
        return {"kind": "file", "file": file, **rest}
    if isinstance(part["data"], dict):
        return {"kind": "data", "data": part["data"], **rest}
    metadata = {**part.get("metadata", {}), _WRAPPED: True}
    return {"kind": "data", "data": {"value": part["data"]}, "metadata": metadata}


def _read_part(part: Json) -> Json:
    file, data, metadata = _object(part.get("file")), part.get("data"), part.get("metadata")
    part = part | _picked(file, bytes="raw", uri="url", name="filename", mimeType="mediaType")
    marked = isinstance(metadata, dict) and metadata.get(_WRAPPED)
    if marked and isinstance(data, dict) and data.keys() == {"value"}:
        rest = {key: value for key, value in part["metadata"].items() if key != _WRAPPED}
        part |= {"data": data["value"], "metadata": rest or None}
    return part


def _write_proto_part(part: Json) -> Json:
    part = _write_part(part)
    kind = part.pop("kind")
    if kind == "data":
        part["data"] = {"data": part["data"]}
    elif kind == "file":
        file = part["file"] = _renamed(part["file"], uri="fileWithUri")
        if "bytes" in file:  # the Python SDKs put the base64 text, not the bytes, in this field
            file["fileWithBytes"] = base64.b64encode(file.pop("bytes").encode()).decode()
    return part


def _read_proto_part(part: Json) -> Json:
    if isinstance(part.get("data"), dict) and "kind" not in part:
        part["data"] = part["data"].get("data", {})
    file = _renamed(_object(part.get("file")), fileWithUri="uri")
    if isinstance(given := file.get("fileWithBytes"), str):
        file["bytes"] = given
        with suppress(ValueError):
            text = base64.b64decode(given, validate=True)
            if base64.b64encode(base64.b64decode(text, validate=True)) == text:
                file["bytes"] = text.decode()
    return _read_part({**part, "file": file})


# Events and configurations


def _read_event(event: Json) -> Json:
    """Early servers leave `kind` out, so the fields decide."""
    for field, shape in (("messageId", "message"), ("artifact", "artifactUpdate"), ("id", "task")):
        if field in event:
            return {shape: event}
    return {"statusUpdate": event} if "status" in event else event


def _write_event(event: Json) -> Json:
    ((shape, inner),) = event.items()
    return {"kind": _KINDS[shape], **inner}


def _configuration(push: str, *, blocking: bool) -> tuple[Step, Step]:
    """The writer and the reader. `blocking` is what the field's absence means."""

    def write(given: Json) -> Json:
        given = _renamed(given, taskPushNotificationConfig=push)
        waits = not given.pop("returnImmediately", False)
        return {**given, "blocking": waits}

    def read(given: Json) -> Json:
        waits = blocking if given.get("blocking") is None else given["blocking"]
        at_once = not waits if isinstance(waits, bool) else waits
        return {
            **given,
            "returnImmediately": at_once,
            "taskPushNotificationConfig": given.get(push),
        }

    return write, read


def _write_webhook(config: Json) -> Json:
    webhook = _picked(config, id="id", url="url", token="token")
    if given := config.get("authentication"):
        secret = _picked(given, credentials="credentials")
        webhook["authentication"] = {"schemes": [given["scheme"]], **secret}
    return webhook


def _read_webhook(webhook: Json) -> Json:
    given = _object(webhook.get("authentication"))
    if isinstance(schemes := given.get("schemes"), list) and schemes:
        return {**webhook, "authentication": {**given, "scheme": schemes[0]}}
    return webhook


def _read_config(config: Json) -> Json:
    """In ProtoJSON it comes by itself, or within the request to create it."""
    outer = _object(config.get("config")) or config
    webhook = _read_webhook(_object(outer.get("pushNotificationConfig")))
    return _picked(config, configId="id") | webhook | _picked(config, taskId="taskId")


_ROLES = {"ROLE_USER": "user", "ROLE_AGENT": "agent"}
_write_role, _read_role = _spelled("role", _ROLES), _spelled("role", _inverse(_ROLES))
_CANCELLED = {"TASK_STATE_CANCELED": "TASK_STATE_CANCELLED"}
_write_rpc_options, _read_rpc_options = _configuration("pushNotificationConfig", blocking=True)
_write_proto_options, _read_proto_options = _configuration("pushNotification", blocking=False)

CURRENT = Translation("1.0", {}, {})

LEGACY_RPC = Translation(
    "0.3",
    writers={
        "part": _write_part,
        "message": lambda message: {"kind": "message", **_write_role(message)},
        "status": _spelled("state", _inverse(WIRE_STATES)),
        "task": lambda task: {"kind": "task", **task},
        "event": _write_event,
        "configuration": _write_rpc_options,
        "webhook": _write_webhook,
        "config": lambda c: {"taskId": c["taskId"], "pushNotificationConfig": _write_webhook(c)},
        "configs": lambda page: page["configs"],
        "nothing": lambda _: None,
    },
    readers={
        "part": _read_part,
        "message": _read_role,
        "status": _spelled("state", WIRE_STATES),
        "event": _read_event,
        "configuration": _read_rpc_options,
        "webhook": _read_webhook,
        "config": _read_config,
        "configQuery": lambda query: _picked(query, id="taskId", pushNotificationConfigId="id"),
    },
)

LEGACY_PROTO = Translation(
    "0.3",
    writers={
        "part": _write_proto_part,
        "message": lambda message: {
            name: value
            for name, value in _renamed(message, parts="content").items()
            if name != "referenceTaskIds"
        },
        "status": _spelled("state", _CANCELLED),
        "configuration": _write_proto_options,
        "webhook": _write_webhook,
        "config": lambda config: {
            "name": f"tasks/{config['taskId']}/pushNotificationConfigs/{config['id']}",
            "pushNotificationConfig": _write_webhook(config),
        },
    },
    readers={
        "send": lambda params: _renamed(params, request="message"),
        "part": _read_proto_part,
        "message": lambda message: _read_role(_renamed(message, content="parts")),
        "status": _spelled("state", _inverse(_CANCELLED) | WIRE_STATES),
        "event": lambda event: _read_event(_renamed(event, msg="message")),
        "configuration": _read_proto_options,
        "webhook": _read_webhook,
        "config": _read_config,
    },
)
