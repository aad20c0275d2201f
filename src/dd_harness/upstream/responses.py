"""The Responses route: passed to a target that has it, and put as a chat to one that has not.

Every caller shares a target's key, so whatever the provider stored under it, any caller could name.
Nothing is stored there. The harness itself keeps responses, for their conversation alone.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BeforeValidator, Field, model_validator

from dd_harness.base.clock import uuid7
from dd_harness.base.errors import Refused
from dd_harness.base.scrub import scrub
from dd_harness.upstream import chat
from dd_harness.upstream.chat import Content, Kept, ModelRequest, Shape, text_of
from dd_harness.upstream.model_replies import Emit, ModelReply
from dd_sdk.documents import Json

_PASSED = chat.SHARED | {"text", "include", "max_tool_calls"}
_OWN_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch")
"""Those that the agent runs itself."""
_CALLS = ("function_call", "custom_tool_call", "local_shell_call", "apply_patch_call")
_ITEMS = ("message", "reasoning", *_CALLS, *(f"{call}_output" for call in _CALLS))
_ENCRYPTED = "reasoning.encrypted_content"
_ENDS = ("response.completed", "response.incomplete")
_WHOLE_HISTORY = "send the whole conversation as input"


class _Tool(Shape):
    type: str
    name: str | None = None
    parameters: Json | None = None
    tools: "list[_Tool] | None" = None

    @model_validator(mode="after")
    def _runs_in_the_agent(self) -> Self:
        if self.type not in _OWN_TOOLS:
            cause = f"the provider would run {self.type[:80]!r}, where the harness cannot govern it"
            raise ValueError(f"{cause}; use a function, or an MCP server in tools.yaml")
        return self


class _Item(Shape):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    output: Content = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    tool_calls: None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type not in _ITEMS:
            raise ValueError(f"an item of the type {self.type[:80]!r} is not passed on")
        is_message = self.type == "message" or self.role
        if is_message and (self.role is None or self.content is None):
            raise ValueError("a message needs a role and content")
        if self.type.startswith("function_call") and self.call_id is None:
            raise ValueError("call_id is missing")
        return self


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Request(Shape):
    input: Annotated[list[_Item], BeforeValidator(_as_items)] = Field(max_length=chat.MAX_MESSAGES)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: Json | None = None
    tools: list[_Tool] | None = Field(None, max_length=chat.MAX_TOOLS)
    include: list[str] | None = None
    previous_response_id: str | None = None
    background: Literal[False] | None = None


def read(body: Json, allowed: Collection[str], kept: Kept) -> ModelRequest:
    if body.get("conversation"):
        cause = "a conversation at the provider would be open to every caller"
        raise Refused("invalid-params", f"{cause}; {_WHOLE_HISTORY}")
    items = _as_items(body.get("input") or [])
    previous = body.get("previous_response_id")
    earlier = _history(kept, previous) if previous else []
    if isinstance(items, list):
        items = earlier + [_recalled(kept, "item", i["id"]) if _is_name(i) else i for i in items]
    given = _Request.checked(body | {"input": items})
    system, messages = chat.apart(items)
    return ModelRequest(
        "responses",
        messages,
        chat.passed(body, given, _PASSED, allowed),
        given.max_output_tokens or 0,
        system=chat.as_parts(given.instructions or []) + system,
        stream=bool(given.stream),
        stream_options=given.stream_options or {},
        kept=kept,
        history=None if body.get("store") is False else items,
        follows=(previous, len(earlier)) if previous else None,
    )


def _is_name(item: Any) -> bool:
    if not isinstance(item, dict) or "id" not in item:
        return False
    return item.get("type") == "item_reference" or not (item.get("type") or item.get("role"))


def _history(kept: Kept, name: object) -> list[Any]:
    """A response that another has followed is kept only as the start of that one."""
    count = None
    while isinstance(found := _recalled(kept, "response", name), dict):
        name, count = found["starts"], found["count"] if count is None else count
    return list(found[:count])


def _recalled(kept: Kept, kind: str, name: object) -> Any:
    if (found := kept.get(kind, str(name))) is None:
        cause = f"this server holds no {kind} {str(name)[:80]!r} for this conversation and target"
        raise Refused("invalid-params", f"{cause}; {_WHOLE_HISTORY}")
    return found


def body(model: str, request: ModelRequest) -> Json:
    """For a target that has the route."""
    # Reasoning with no content is only the name of something stored, and a call's id leads to it.
    items = [
        item
        for item in request.messages
        if item.get("type") != "reasoning" or item.get("encrypted_content") or item.get("content")
    ]
    if len(items) < len(request.messages):
        items = [_without(item, "id") if item.get("type") in _CALLS else item for item in items]
    sent = {"store": False, **request.params, "model": model, "input": items}
    sent["max_output_tokens"] = request.max_tokens
    if sent.get("reasoning"):
        sent["include"] = list(dict.fromkeys([*sent.get("include", ()), _ENCRYPTED]))
    asked = {name: getattr(request, name) for name in ("instructions", "stream", "stream_options")}
    return sent | {name: value for name, value in asked.items() if value}


def _without(given: Json, *names: str) -> Json:
    return {name: value for name, value in given.items() if name not in names and value is not None}


def as_chat(request: ModelRequest) -> ModelRequest:
    messages: list[Json] = []
    for item in request.messages:
        kind = item.get("type", "message")
        if kind == "message":
            messages.append({"role": item["role"], "content": _content(item["content"])})
        elif kind == "function_call_output":
            result = {"tool_call_id": item["call_id"], "content": _content(item["output"])}
            messages.append({"role": "tool", **result})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            of_turn, of_call = request.kept.get("call", item["call_id"]) or ({}, {})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {**of_call, "id": item["call_id"], "type": "function", "function": function}
            messages[-1].update(of_turn)
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind != "reasoning":
            raise _only_native(kind)
    system = [{"type": "text", "text": request.instructions}]
    put = replace(request, route="chat", messages=messages, params=_params(request.params))
    return replace(put, constraints="", system=system, stream_options={})


def _only_native(kind: str) -> Refused:
    return Refused("invalid-params", f"it has no Responses API, so it takes no {kind[:80]}")


def _content(content: str | list[Json]) -> str | list[Json]:
    parts: list[Json] = []
    for part in chat.as_parts(content):
        if url := chat.image_of(part):
            image = _without({"url": url, "detail": part.get("detail")})
            parts.append({"type": "image_url", "image_url": image})
        else:
            parts.append({"type": "text", "text": part.get("text") or part.get("refusal") or ""})
    return parts if len(parts) > 1 or any(map(chat.image_of, parts)) else text_of(parts)


def _function(tool: Json) -> Json:
    if tool["type"] != "function":
        raise _only_native(f"{tool['type']} tool")
    return {"type": "function", "function": _without(tool, "type")}


def _params(given: Json) -> Json:
    params = _without(given, "text", "reasoning", "include", "max_tool_calls", "tools")
    text, choice = given.get("text", {}), given.get("tool_choice")
    if given.get("tools"):
        params["tools"] = [_function(tool) for tool in given["tools"]]
    else:
        params = _without(params, "tool_choice", "parallel_tool_calls")
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        allowed = {"mode": choice["mode"], "tools": [_function(tool) for tool in choice["tools"]]}
        params["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    elif isinstance(choice, dict):
        params["tool_choice"] = _function(choice)
    if (form := text.get("format")) and form["type"] == "json_schema":
        form = {"type": "json_schema", "json_schema": _without(form, "type")}
    params["response_format"], params["verbosity"] = form, text.get("verbosity")
    params["reasoning_effort"] = given.get("reasoning", {}).get("effort")
    if params.pop("top_logprobs", None):
        raise _only_native("top_logprobs")
    return _without(params)


class ResponsesReply(ModelReply):
    """Takes a response and its events or, if not `native`, a chat completion and its chunks."""

    def __init__(self, request: ModelRequest, model: str, cap: int, emit: Emit | None) -> None:
        super().__init__(request, model, cap, self._of_chunk)
        self.native = False
        self._to_agent = emit
        self._sequence = 0
        self._ending: Json = {}
        self._done: list[Json] = []
        self._output: Json = {}
        """The items made from a chat, each with the pieces of its text."""
        self._of_turn: Json = {}
        self._id = f"resp_{uuid7()}"

    def whole(self, completion: Json) -> None:
        if not self.native:
            return super().whole(completion)
        self._finish(scrub(completion, self.secrets))
        # A server may answer at once, though a stream was asked for.
        self._event("created", response=self.document | {"status": "in_progress", "output": []})
        for at, item in enumerate(self.document["output"] if self._to_agent else ()):
            self._open(at, item)
            for position, part in enumerate(_parts_of(item)):
                self._delta(at, item, part, part.get("text") or part.get("refusal") or "", position)
            if item["type"] == "function_call":
                self._delta(at, item, None, item["arguments"])
            self._close(at, item)
        return None

    def piece(self, chunk: Json) -> None:
        if not self.native:
            return super().piece(chunk)
        if not self._to_agent:
            raise Refused("model-error", "it streams, which was not asked for")
        event = scrub(chunk, self.secrets)
        kind, at, delta = event["type"], event.get("output_index"), event.get("delta")
        if kind in _ENDS:
            self._ending = event
            return self._finish(event["response"])
        self._begin(event.get("response") or {}, len(delta or ""))
        if isinstance(delta, str):
            channel = at, kind, event.get("content_index"), event.get("summary_index")
            event["delta"] = self._sift(channel, delta, partial(self._send_rest, dict(event)))
        elif kind.endswith(".done"):
            self._release(lambda channel: isinstance(channel, tuple) and channel[0] == at)
            self._done += [event["item"]] if kind == "response.output_item.done" else []
        return self._pass(event)

    def end(self) -> None:
        if self.native:
            self._release(lambda _: True)
        else:
            super().end()
            self._end_chat()
        kept, history, output = self.request.kept, self.request.history, self.document["output"]
        if history is not None:
            name = str(self.document.get("id"))
            kept.put("response", name, [*history, *output])
            previous, count = self.request.follows or (name, 0)
            if previous != name:
                kept.put("response", previous, {"starts": name, "count": count})
            for item in output:
                kept.put("item", str(item.get("id")), item)
        kind = _ENDS[self.document.get("status") == "incomplete"]
        self._pass(self._ending or {"type": kind, "response": self.document})

    def _finish(self, response: Json) -> None:
        self.count(response.get("usage"))
        output = response["output"] or self._done
        self._size = 0  # the output repeats the deltas
        self._begin(response, len(orjson.dumps(output)))
        if response.get("status") not in ("completed", "incomplete", None):
            raise Refused("model-error", "its response did not come to an end")
        parts = [part for item in output for part in _parts_of(item)]
        self.text_hash.update(text_of(parts).encode())
        called = "tool_calls" if any(item["type"] in _CALLS for item in output) else "stop"
        reason = str((response.get("incomplete_details") or {}).get("reason") or called)[:64]
        self.finish_reason = "length" if reason == "max_output_tokens" else reason
        self.refused = reason == "content_filter" or any(p["type"] == "refusal" for p in parts)
        self.document = response | {"output": output}

    def _send_rest(self, event: Json, text: str) -> None:
        self._pass(event | {"delta": text})

    def _pass(self, event: Json) -> None:
        if self._to_agent:
            self._to_agent(event | {"sequence_number": self._sequence})
            self._sequence += 1

    def _event(self, kind: str, **fields: object) -> None:
        self._pass({"type": f"response.{kind}", **fields})

    def _open(self, at: int, item: Json) -> None:
        empty: Json = {"message": {"content": []}, "function_call": {"arguments": ""}}
        begun = item | empty.get(item["type"], {}) | {"status": "in_progress"}
        self._event("output_item.added", output_index=at, item=begun)
        for position, part in enumerate(_parts_of(item)):
            blank = part | {_FIELD[part["type"]]: ""}
            self._event("content_part.added", **_place(at, item, position), part=blank)

    def _delta(self, at: int, item: Json, part: Json | None, text: str, position: int = 0) -> None:
        if part:
            self._event(
                f"{part['type']}.delta", **_place(at, item, position), delta=text, logprobs=[]
            )
        else:
            self._event("function_call_arguments.delta", **_place(at, item), delta=text)

    def _close(self, at: int, item: Json) -> None:
        for position, part in enumerate(_parts_of(item)):
            place, name = _place(at, item, position), _FIELD[part["type"]]
            self._event(f"{part['type']}.done", **place, **{name: part[name]}, logprobs=[])
            self._event("content_part.done", **place, part=part)
        if item["type"] == "function_call":
            called = {name: item[name] for name in ("name", "arguments")}
            self._event("function_call_arguments.done", **_place(at, item), **called)
        self._event("output_item.done", output_index=at, item=item)

    def _of_chunk(self, chunk: Json) -> None:
        if not self._sequence:
            for kind in ("created", "in_progress"):
                self._event(kind, response=self._response("in_progress", []))
        for delta in (choice["delta"] for choice in chunk["choices"]):
            for name in ("reasoning", "reasoning_content", "reasoning_details"):
                if delta.get(name):
                    self._of_turn.setdefault(name, []).append(delta[name])
            said = {"output_text": text_of(delta.get("content")), "refusal": delta.get("refusal")}
            for kind, text in said.items():
                if text:
                    part = {"type": kind, "annotations": []}
                    self._grow(
                        kind, {"type": "message", "role": "assistant", "content": [part]}, text
                    )
            for call in delta.get("tool_calls") or ():
                function, item = (
                    call["function"],
                    {"type": "function_call", "call_id": call.get("id")},
                )
                item["name"] = function.get("name")
                more = _without(call, "index", "id", "type", "function")
                self._grow(f"call {call['index']}", item, function.get("arguments") or "", more)

    def _grow(self, name: str, new: Json, text: str, more: Json | None = None) -> None:
        if name not in self._output:
            new["id"] = f"{'msg' if new['type'] == 'message' else 'fc'}_{uuid7()}"
            self._output[name] = len(self._output), new, [], {}
            self._open(len(self._output) - 1, new)
        at, item, pieces, extra = self._output[name]
        pieces.append(text)
        extra.update(more or {})
        if text:
            self._delta(at, item, next(iter(_parts_of(item)), None), text)

    def _end_chat(self) -> None:
        reasons = {"length": "max_output_tokens"}
        blocked = self.refused and "refusal" not in self._output
        reason = "content_filter" if blocked else reasons.get(self.finish_reason or "")
        status = "incomplete" if reason else "completed"
        # A model's reasoning, and its signature on a call, must come back with the call.
        turn = {
            name: "".join(got) if isinstance(got[0], str) else [one for some in got for one in some]
            for name, got in self._of_turn.items()
        }
        for at, item, pieces, extra in self._output.values():
            item["status"] = status
            for part in _parts_of(item):
                part[_FIELD[part["type"]]] = "".join(pieces)
            if item["type"] == "function_call":
                item["arguments"] = "".join(pieces) or "{}"
                self.request.kept.put("call", item["call_id"], (turn, extra))
            self._close(at, item)
        self.document = self._response(status, [item for _, item, _, _ in self._output.values()])
        self.document["incomplete_details"] = {"reason": reason} if reason else None
        if (tokens := self.tokens).input is not None and tokens.output is not None:
            details = (self._usage or {}).get("completion_tokens_details")
            thought = details.get("reasoning_tokens") if isinstance(details, dict) else None
            self.document["usage"] = {
                "input_tokens": tokens.input,
                "input_tokens_details": {
                    "cached_tokens": tokens.cached,
                    "cache_write_tokens": tokens.written,
                },
                "output_tokens": tokens.output,
                "output_tokens_details": {"reasoning_tokens": thought or 0},
                "total_tokens": tokens.input + tokens.output,
            }

    def _response(self, status: str, output: list[Json]) -> Json:
        usual: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return {
            **{name: self.request.params.get(name, value) for name, value in usual.items()},
            "id": self._id,
            "object": "response",
            "created_at": self.head["created"],
            "model": self.head["model"],
            "status": status,
            "output": output,
            "error": None,
            "usage": None,
        }


_FIELD = {"output_text": "text", "refusal": "refusal"}


def _parts_of(item: Json) -> list[Json]:
    parts = item.get("content") or () if item["type"] == "message" else ()
    return [part for part in parts if part["type"] in _FIELD]


def _place(at: int, item: Json, position: int | None = None) -> Json:
    return _without({"item_id": item.get("id"), "output_index": at, "content_index": position})
