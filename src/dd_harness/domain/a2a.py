"""A2A as JSON: its operations, its shapes, and its four dialects (two bindings, two versions).

The SDK's types go through protobuf, which turns `3` into `3.0` and rounds large integers.

Only the protocol's wrapping changes; data and metadata are never looked into. Reading judges
nothing: what it cannot place is left as it is, for `shapes` to refuse.
"""

import base64
import re
import string
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol
from urllib.parse import quote, urlencode, urlsplit

import orjson

from dd_harness.domain.events import SETTLED, STATES, Chunk, Event, Result, Status
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

_CONFIGS = "/tasks/{taskId}/pushNotificationConfigs"
_PUSH = "tasks/pushNotificationConfig"


@dataclass(frozen=True)
class Operation:
    legacy: str | None
    """Its JSON-RPC method in 0.3."""
    verb: str
    path: str
    params: str
    result: str
    """`params` and `result` name shapes that a `Translation` knows."""

    @property
    def has_body(self) -> bool:
        return self.params in ("send", "config")


OPERATIONS = {
    "SendMessage": Operation("message/send", "POST", "/message:send", "send", "event"),
    "SendStreamingMessage": Operation("message/stream", "POST", "/message:stream", "send", "event"),
    "CancelTask": Operation("tasks/cancel", "POST", "/tasks/{id}:cancel", "query", "task"),
    "SubscribeToTask": Operation(
        "tasks/resubscribe", "POST", "/tasks/{id}:subscribe", "query", "event"
    ),
    "GetTask": Operation("tasks/get", "GET", "/tasks/{id}", "query", "task"),
    "ListTasks": Operation(None, "GET", "/tasks", "query", "tasks"),
    "CreateTaskPushNotificationConfig": Operation(
        f"{_PUSH}/set", "POST", _CONFIGS, "config", "config"
    ),
    "GetTaskPushNotificationConfig": Operation(
        f"{_PUSH}/get", "GET", _CONFIGS + "/{id}", "configQuery", "config"
    ),
    "ListTaskPushNotificationConfigs": Operation(
        f"{_PUSH}/list", "GET", _CONFIGS, "configQuery", "configs"
    ),
    "DeleteTaskPushNotificationConfig": Operation(
        f"{_PUSH}/delete", "DELETE", _CONFIGS + "/{id}", "configQuery", "nothing"
    ),
    "GetExtendedAgentCard": Operation(
        "agent/getAuthenticatedExtendedCard", "GET", "/extendedAgentCard", "query", "card"
    ),
}

REASONS = {
    -32001: "TASK_NOT_FOUND",
    -32002: "TASK_NOT_CANCELABLE",
    -32003: "PUSH_NOTIFICATION_NOT_SUPPORTED",
    -32004: "UNSUPPORTED_OPERATION",
    -32005: "CONTENT_TYPE_NOT_SUPPORTED",
    -32006: "INVALID_AGENT_RESPONSE",
    -32007: "EXTENDED_AGENT_CARD_NOT_CONFIGURED",
    -32008: "EXTENSION_SUPPORT_REQUIRED",
    -32009: "VERSION_NOT_SUPPORTED",
    -32700: "INVALID_REQUEST",
    -32600: "INVALID_REQUEST",
    -32601: "METHOD_NOT_FOUND",
    -32602: "INVALID_PARAMS",
    -32603: "INTERNAL_ERROR",
}
"""The `google.rpc.ErrorInfo` reason for each JSON-RPC error code."""


def error_type(code: int) -> str:
    """The name by which 0.3 over HTTP+JSON knows an error, such as `TaskNotFoundError`."""
    return REASONS[code].title().replace("_", "").removesuffix("Error") + "Error"


MAX_ID_LENGTH = 256

WIRE_STATES = {state: "TASK_STATE_" + state.upper().replace("-", "_") for state in sorted(STATES)}
_STATES = {wire: state for state, wire in WIRE_STATES.items()}
_UNSPECIFIED = (None, "", "TASK_STATE_UNSPECIFIED", "ROLE_UNSPECIFIED", "unknown")
"""How the SDKs write a state or a role that the agent's author did not set."""
_BASE64 = f"{string.ascii_letters}{string.digits}+/_-".encode()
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
        update = fields(inner, kind, {**_UPDATE, "status": dict})
        return _status(update, update.get("taskId"), kind)
    if kind == "artifactUpdate":
        types = {**_UPDATE, "artifact": dict, "append": bool, "lastChunk": bool}
        update = without_reserved(fields(inner, kind, types, "artifact"))
        flags = update.get("append", False), update.get("lastChunk", False)
        return Chunk(_artifact(update["artifact"], "artifact"), *flags, update.get("metadata"))
    task = fields(inner, kind, _TASK, "id")
    listed = enumerate(task.get("artifacts", ()))
    artifacts = tuple(_artifact(a, "task.artifacts[]", f"artifact-{n}") for n, a in listed)
    history = (_said(m, "task.history[]", "ROLE_USER") for m in task.get("history", ()))
    own = tuple(m for m in history if m["role"] == "ROLE_AGENT")
    return Result(_status(task, task["id"], kind), artifacts, own)


def without_reserved(holder: Json) -> Json:
    """Drop `dd.` keys from a holder's metadata: only the harness speaks under that prefix."""
    metadata = holder.get("metadata")
    if not metadata or not any(key.startswith("dd.") for key in metadata):
        return holder
    return {**holder, "metadata": {k: v for k, v in metadata.items() if not k.startswith("dd.")}}


def _status(holder: Json, task_id: str | None, place: str) -> Status:
    status = fields(holder.get("status"), f"{place}.status", {"state": str, "message": dict})
    said = _said(status["message"], f"{place}.status.message") if "message" in status else None
    metadata = without_reserved(holder).get("metadata")
    unset = task_id and status.get("state") in _UNSPECIFIED
    now = "working" if unset else state(status.get("state", ""), f"{place}.status.state")
    given = holder["status"].get("timestamp")
    stamp = given if isinstance(given, str) else None
    return Status(now, said, metadata, task_id or None, holder.get("contextId") or None, stamp)


def _said(value: object, place: str, role: str = "ROLE_AGENT") -> Json:
    """Go's and .NET's SDKs send a message whose id or role was never set."""
    given = fields(value, place, _MESSAGE)
    if given.get("role") in _UNSPECIFIED:
        given["role"] = role
    if not given.get("messageId") and given.get("parts"):
        given["messageId"] = content_hash(orjson.dumps(given["parts"]).decode())[:32]
    return {k: v for k, v in without_reserved(message(given, place)).items() if k not in _IDS}


def _artifact(value: object, place: str, unnamed: str = "artifact-0") -> Json:
    given = fields(value, place, _ARTIFACT)
    if not given.keys() & {"artifactId", "parts"}:
        raise Malformed(f"{place}.artifactId is missing")
    given["artifactId"] = given.get("artifactId") or unnamed
    return without_reserved(_with_parts(given, place))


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
    if not contents and "raw" in value:  # Go's SDK writes a stored empty file as null
        part["raw"] = ""
    elif contents != 1:
        raise Malformed(f"{place} must hold exactly one of text, data, raw and url")
    if "raw" in part and not _is_base64(part["raw"]):
        raise Malformed(f"{place}.raw must be base64")
    return part


def _is_base64(raw: str) -> bool:
    rest = raw.encode(errors="replace").translate(None, _BASE64).decode()
    return rest in ("", "=", "==") and raw.endswith(rest) and (len(raw) - len(rest)) % 4 != 1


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
        # Before 0.3 the modes were required, and FastA2A 0.6 still requires them.
        return {"acceptedOutputModes": [], **given, "blocking": waits}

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


_CODES = {name: code for code in REASONS for name in (REASONS[code], error_type(code))}


@dataclass(frozen=True)
class Outgoing:
    method: str
    url: str
    body: Json | None


class ErrorReply(Exception):
    """The agent answered with an error. `code` is JSON-RPC's, whatever the binding."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class Dialect(Protocol):
    """Operations, parameters and results are always those of A2A 1.0 over JSON-RPC."""

    @property
    def translation(self) -> Translation: ...

    @property
    def version(self) -> str:
        """The value of the `A2A-Version` header."""

    def request(self, endpoint: str, operation: str, params: Json) -> Outgoing: ...

    def result(self, operation: str, reply: Any) -> Any:
        """A reply's body, or one event of its stream. Raises `ErrorReply` or `Malformed`."""


@dataclass(frozen=True)
class JsonRpc:
    translation: Translation

    @property
    def version(self) -> str:
        return self.translation.version

    def method(self, operation: str) -> str | None:
        return operation if self.translation is CURRENT else OPERATIONS[operation].legacy

    def request(self, endpoint: str, operation: str, params: Json) -> Outgoing:
        params = self.translation.write(OPERATIONS[operation].params, params)
        body = {"jsonrpc": "2.0", "id": 1, "method": self.method(operation), "params": params}
        return Outgoing("POST", endpoint, body)

    def result(self, operation: str, reply: Any) -> Any:
        if isinstance(reply, dict) and isinstance(error := reply.get("error"), dict):
            code = error.get("code")
            raise ErrorReply(code if isinstance(code, int) else -32603, str(error.get("message")))
        if not isinstance(reply, dict) or "result" not in reply:
            raise Malformed("it is not a JSON-RPC response")
        return self.translation.read(OPERATIONS[operation].result, reply["result"])


@dataclass(frozen=True)
class HttpJson:
    translation: Translation

    @property
    def version(self) -> str:
        return self.translation.version

    def path(self, operation: str) -> str:
        path = OPERATIONS[operation].path
        if self.translation is CURRENT:
            return path
        return "/v1" + path.replace("/extendedAgentCard", "/card")

    def find(self, verb: str, path: str) -> tuple[str, Json] | None:
        """The operation that a caller asks for, and the parameters in its path."""
        for operation, pattern in self._patterns.items():
            # The specification's text subscribes with POST, and its proto file with GET.
            either = operation == "SubscribeToTask" and verb == "GET"
            if (either or verb == OPERATIONS[operation].verb) and (found := pattern.match(path)):
                return operation, found.groupdict()
        return None

    def request(self, endpoint: str, operation: str, params: Json) -> Outgoing:
        said, params = OPERATIONS[operation], dict(params)
        tenant = params.pop("tenant", None)
        path = re.sub(r"{(\w+)}", lambda m: quote(params.pop(m[1]), safe=""), self.path(operation))
        base, posts = urlsplit(endpoint), said.verb == "POST"
        path = base.path.rstrip("/") + (f"/{quote(tenant, safe='')}" if tenant else "") + path
        query = "&".join(filter(None, (base.query, "" if posts else urlencode(params))))
        url = base._replace(path=path, query=query, fragment="").geturl()
        body = self.translation.write(said.params, params) if posts else None
        return Outgoing(said.verb, url, body)

    def result(self, operation: str, reply: Any) -> Any:
        if not isinstance(reply, dict):
            raise Malformed("it is not a JSON object")
        if isinstance(error := reply.get("error"), dict):
            raise ErrorReply(_code(error), str(error.get("message")))
        if isinstance(reply.get("message"), str):  # an error of 0.3, which fixed no form for it
            raise ErrorReply(_code(reply), reply["message"])
        return self.translation.read(OPERATIONS[operation].result, reply)

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        def pattern(path: str) -> re.Pattern[str]:
            path = path.replace("Configs/{id}", "Configs/(?P<id>.+)")  # the caller chose this id
            return re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/:]+)", path) + r"\Z")

        return {operation: pattern(self.path(operation)) for operation in OPERATIONS}


def _code(error: Json) -> int:
    details = error.get("details")
    listed = details if isinstance(details, list) else ()
    reasons = (detail.get("reason") for detail in listed if isinstance(detail, dict))
    java_class = str(error.get("error")).rpartition(".")[2].removesuffix("_v0_3")
    for name in (*reasons, error.get("type"), java_class):
        if isinstance(name, str) and name in _CODES:
            return _CODES[name]
    code = error.get("code")
    return code if isinstance(code, int) and code in REASONS else -32603


RPC = {"1": JsonRpc(CURRENT), "0": JsonRpc(LEGACY_RPC)}
REST = {"1": HttpJson(CURRENT), "0": HttpJson(LEGACY_PROTO)}

DIALECTS: dict[tuple[str, str], Dialect] = {
    ("JSONRPC", "1"): RPC["1"],
    ("HTTP+JSON", "1"): REST["1"],
    ("JSONRPC", "0"): RPC["0"],
    ("HTTP+JSON", "0"): REST["0"],
}
"""By binding and major version, the most preferred first."""
