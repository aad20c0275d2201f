"""The operations of A2A, with the name that each dialect gives them."""

from dataclasses import dataclass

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
