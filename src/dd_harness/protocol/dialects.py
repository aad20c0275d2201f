"""The four ways to say an A2A 1.0 operation: two bindings, in two versions."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol
from urllib.parse import quote, urlencode

from dd_harness.protocol.operations import OPERATIONS, REASONS, error_type
from dd_harness.protocol.shapes import Malformed
from dd_harness.protocol.translation import CURRENT, LEGACY_PROTO, LEGACY_RPC, Translation
from dd_harness.values import immutable
from dd_sdk.documents import Json

_CODES = {name: code for code in REASONS for name in (REASONS[code], error_type(code))}


@immutable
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
        url = endpoint.rstrip("/") + (f"/{quote(tenant, safe='')}" if tenant else "") + path
        if said.verb == "POST":
            return Outgoing(said.verb, url, self.translation.write(said.params, params))
        return Outgoing(said.verb, f"{url}?{urlencode(params)}" if params else url, None)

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
    for name in (*(d.get("reason") for d in listed if isinstance(d, dict)), error.get("type")):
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
