"""How to say an A2A 1.0 operation to an agent, in the binding and version that its card names."""

from dataclasses import dataclass
from typing import Any, Protocol

from dd_harness.protocol.shapes import Malformed
from dd_sdk.documents import Json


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
    def version(self) -> str:
        """The value of the `A2A-Version` header."""

    def request(self, endpoint: str, operation: str, params: Json) -> Outgoing: ...

    def result(self, operation: str, reply: Any) -> Any:
        """A reply's body, or one event of its stream. Raises `ErrorReply` or `Malformed`."""


class JsonRpc:
    version = "1.0"

    def request(self, endpoint: str, operation: str, params: Json) -> Outgoing:
        body = {"jsonrpc": "2.0", "id": 1, "method": operation, "params": params}
        return Outgoing("POST", endpoint, body)

    def result(self, operation: str, reply: Any) -> Any:
        if isinstance(reply, dict) and isinstance(error := reply.get("error"), dict):
            code = error.get("code")
            raise ErrorReply(code if isinstance(code, int) else -32603, str(error.get("message")))
        if not isinstance(reply, dict) or "result" not in reply:
            raise Malformed("it is not a JSON-RPC response")
        return reply["result"]


DIALECTS: dict[tuple[str, str], Dialect] = {("JSONRPC", "1"): JsonRpc()}
"""By binding and major version, the most preferred first."""
