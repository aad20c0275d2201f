"""A caller's message as a request to the conductor, and the extensions that go with it."""

from starlette.responses import Response

from dd_harness.agents.cards import Card
from dd_harness.agents.events import AgentFailed
from dd_harness.errors import Refused
from dd_harness.grounding.text import text_of
from dd_harness.protocol import shapes
from dd_harness.protocol.cards import declared_extensions
from dd_harness.runs.request import Request
from dd_harness.runs.snapshot import Snapshot
from dd_harness.transport.visit import Visit
from dd_sdk.documents import Json

_SEND = {"message": dict, "configuration": dict, "metadata": dict}
_CONFIGURATION = {
    "acceptedOutputModes": list,
    "historyLength": int,
    "returnImmediately": bool,
    "taskPushNotificationConfig": dict,
}


async def read_message(snapshot: Snapshot, params: Json, visit: Visit) -> tuple[Request, Json]:
    """The request in a `SendMessageRequest`, and its configuration."""
    given = shapes.fields(params, "params", _SEND, "message")
    configuration = shapes.fields(given.get("configuration", {}), "configuration", _CONFIGURATION)
    modes = configuration.get("acceptedOutputModes", [])
    if not all(isinstance(mode, str) for mode in modes):
        raise shapes.Malformed("configuration.acceptedOutputModes must hold strings")
    message = shapes.message(given["message"], "message")
    if not message["parts"]:
        raise shapes.Malformed("message.parts is missing or empty")
    task_id, context_id = message.pop("taskId", None), message.pop("contextId", None)
    options: Json = {}
    if visit.agent is None:
        asked = _addressed(message)
    else:
        card = await _card(snapshot, visit.agent)
        _check_required(card, extensions := visit.extensions)
        asked = {"agent_id": visit.agent, "input": _input(message, card)}
        metadata = shapes.without_reserved(given).get("metadata")
        options = {"acceptedOutputModes": modes, "metadata": metadata, "extensions": extensions}
    request = Request(
        asked["agent_id"],
        asked.get("input"),  # type: ignore[arg-type]  # the conductor refuses what is no object
        asked.get("idempotency_key", message.get("metadata", {}).get("dd.idempotency_key")),
        context_id or None,
        task_id or None,
        project=asked.get("project", message.get("metadata", {}).get("dd.project")),
        message=message,
        options={name: value for name, value in options.items() if value},
        traceparent=visit.headers.get("traceparent"),
        headers=visit.headers,
    )
    return request, configuration


async def name_extensions(snapshot: Snapshot, visit: Visit, response: Response) -> None:
    """Name, in the reply, the extensions that the caller asked for and the agent declares."""
    if visit.agent and visit.extensions and (card := await _card(snapshot, visit.agent)):
        declared = {extension["uri"] for extension in declared_extensions(card.document)}
        if active := [uri for uri in visit.extensions if uri in declared]:
            header = "X-A2A-Extensions" if visit.dialect[1] == "0" else "A2A-Extensions"
            response.headers[header] = ", ".join(active)


def _addressed(message: Json) -> Json:
    """`agent_id` and `input`. The message is only their wrapping, and loses its parts."""
    data = _only_data(message)
    if data is None or not isinstance(data.get("agent_id"), str):
        raise shapes.Malformed('send one data part: {"agent_id": "…", "input": {…}}')
    if unknown := data.keys() - {"agent_id", "input", "idempotency_key", "project"}:
        known = "its keys are agent_id, input, idempotency_key and project"
        raise shapes.Malformed(f"the data part has the key {min(unknown)[:80]!r}; {known}")
    del message["parts"]
    return data


def _input(message: Json, card: Card | None) -> object:
    """For an agent as itself: a contract agent's document, or the text of the message."""
    if card and card.spec and (data := _only_data(message)) is not None:
        del message["parts"]
        return data if "schema_class" in data else data.get("input")
    return {"schema_class": "Message", "message_text": text_of(message["parts"])}


def _only_data(message: Json) -> Json | None:
    data = message["parts"][0].get("data") if len(message["parts"]) == 1 else None
    return data if isinstance(data, dict) else None


def _check_required(card: Card | None, asked: list[str]) -> None:
    for extension in declared_extensions(card.document) if card else ():
        if extension.get("required") and extension["uri"] not in asked:
            detail = f"the agent requires {extension['uri'][:200]}; name it in A2A-Extensions"
            raise Refused("extension-required", detail)


async def _card(snapshot: Snapshot, name: str) -> Card | None:
    """`None` where the conductor will refuse or fail the call, and record why."""
    if name not in snapshot.agents or name not in snapshot.profile.agents:
        return None
    try:
        return await snapshot.agents[name].card()
    except AgentFailed:
        return None
