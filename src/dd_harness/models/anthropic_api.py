"""Anthropic's Messages API, translated from and to OpenAI's chat completions."""

from typing import Any

import orjson

from dd_harness.errors import Refused
from dd_harness.models.endpoint import Api
from dd_harness.models.options import TargetEntry
from dd_harness.models.request import DATA_URL, ChatRequest
from dd_harness.models.usage import count
from dd_sdk.documents import Json

_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_FINISHES = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
"""Every other reason is `stop`."""
_HINTS = {"temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "verbosity"}
"""The API does not take them, and an answer without them is still what was asked for."""


def _body(entry: TargetEntry, request: ChatRequest) -> Json:
    dropped = _HINTS.difference(entry.allow_params)
    params = {name: value for name, value in request.params.items() if name not in dropped}
    body: Json = {"model": entry.model, "max_tokens": request.max_tokens}
    body |= {"messages": _turns(request.messages), **_tools(params), **_output(params)}
    if request.system:
        body["system"] = request.system
    if request.stream:
        body["stream"] = True
    if stop := params.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    for name in ("logprobs", "top_logprobs", "logit_bias"):
        if params.pop(name, None):
            raise Refused("invalid-params", f"Anthropic's API has no {name}; leave it out")
    return params | body


def _turns(messages: list[Json]) -> list[Json]:
    """Tool results are the user's, and the results of one turn's calls must share a turn."""
    turns: list[Json] = []
    for message in messages:
        blocks = _blocks(message["content"])
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            blocks = [result | ({"content": blocks} if blocks else {})]
        blocks += map(_tool_use, message.get("tool_calls", ()))
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _blocks(content: str | list[Json]) -> list[Json]:
    blocks: list[Json] = []
    parts: list[Json] = [{"text": content}] if isinstance(content, str) else content
    for part in parts:
        if part.get("text"):  # an empty text block is an error there
            blocks.append({"type": "text", "text": part["text"]})
        elif inline := DATA_URL.match(url := part.get("image_url", {}).get("url", "")):
            source = {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
            blocks.append({"type": "image", "source": source})
    return blocks


def _tool_use(call: Json) -> Json:
    try:
        given = orjson.loads(call["function"]["arguments"] or "{}")
    except orjson.JSONDecodeError:
        given = None
    if not isinstance(given, dict):
        raise Refused("invalid-params", "a tool call's arguments are not a JSON object")
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": given}


def _tools(params: Json) -> Json:
    """Takes the parameters about tools out of `params`."""
    tools = [dict(tool["function"]) for tool in params.pop("tools", ())]
    asked, parallel = params.pop("tool_choice", "auto"), params.pop("parallel_tool_calls", True)
    for tool in tools:
        tool["input_schema"] = {"type": "object", **tool.pop("parameters", {})}
    choice: Json
    if isinstance(asked, str):
        choice = {"type": _CHOICES[asked]}
    else:
        choice = {"type": "tool", "name": asked["function"]["name"]}
    if not parallel and asked != "none":
        choice["disable_parallel_tool_use"] = True
    return {"tools": tools, "tool_choice": choice} if tools else {}


def _output(params: Json) -> Json:
    """Takes the parameters about the answer's form out of `params`."""
    config: Json = {}
    wanted = params.pop("response_format", {"type": "text"})
    if wanted["type"] == "json_object":
        raise Refused("invalid-params", "Anthropic's API has no json_object; give a json_schema")
    if wanted["type"] == "json_schema":
        config["format"] = {"type": "json_schema", "schema": wanted["json_schema"]["schema"]}
    if effort := params.pop("reasoning_effort", None):
        config["effort"] = "low" if effort in ("none", "minimal") else effort
    return {"output_config": config} if config else {}


def _completion(message: Json) -> Json:
    blocks = message["content"]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    said: Json = {"role": "assistant", "content": text or None}
    uses = [block for block in blocks if block["type"] == "tool_use"]
    if uses:
        said["tool_calls"] = [_tool_call(use, orjson.dumps(use["input"]).decode()) for use in uses]
    choice = {"message": said, "finish_reason": _FINISHES.get(message["stop_reason"], "stop")}
    return {**_named(message), "choices": [choice], "usage": _usage(message.get("usage") or {})}


def _named(message: Json) -> Json:
    return {"id": message.get("id"), "model": message.get("model")}


def _tool_call(use: Json, arguments: str) -> Json:
    function = {"name": use["name"], "arguments": arguments}
    return {"id": use["id"], "type": "function", "function": function}


def _usage(usage: Json) -> Json | None:
    """Anthropic's `input_tokens` leaves out those that went into its cache or came from it."""
    fresh, written = count(usage.get("input_tokens")), count(usage.get("output_tokens"))
    if fresh is None:
        return None
    cached = count(usage.get("cache_read_input_tokens")) or 0
    read = fresh + cached + (count(usage.get("cache_creation_input_tokens")) or 0)
    counted = {"prompt_tokens": read, "prompt_tokens_details": {"cached_tokens": cached}}
    if written is None:
        return counted
    return counted | {"completion_tokens": written, "total_tokens": read + written}


class _Stream:
    def __init__(self) -> None:
        self._usage: Json = {}
        self._calls: dict[int, int] = {}
        """The number of each tool call, by the index of its block."""
        self._without_arguments: set[int] = set()

    def __call__(self, event: Json) -> Json:
        kind = event["type"]
        if kind == "message_start":
            # Its output_tokens is only what had been written so far.
            self._usage = {**(event["message"].get("usage") or {}), "output_tokens": None}
            return _chunk({"content": ""}) | _named(event["message"]) | self._counted({})
        if kind == "message_delta":
            reason = event["delta"].get("stop_reason")
            finish = reason and _FINISHES.get(reason, "stop")
            return _chunk({}, finish_reason=finish) | self._counted(event.get("usage") or {})
        if kind.startswith("content_block_"):
            return self._of_block(event["index"], event.get("content_block") or event.get("delta"))
        return {}

    def _counted(self, usage: Json) -> Json:
        self._usage |= {name: value for name, value in usage.items() if value is not None}
        return {"usage": _usage(self._usage)}

    def _of_block(self, index: int, part: Json | None) -> Json:
        if part is None:  # the block's end
            return self._arguments(index, "{}") if index in self._without_arguments else {}
        if part["type"] == "tool_use":
            self._calls[index] = len(self._calls)
            self._without_arguments.add(index)
            return _chunk({"tool_calls": [{"index": self._calls[index], **_tool_call(part, "")}]})
        if part.get("partial_json") and index in self._calls:
            return self._arguments(index, part["partial_json"])
        return _chunk({"content": part["text"]}) if part.get("text") else {}

    def _arguments(self, index: int, text: str) -> Json:
        self._without_arguments.discard(index)
        call = {"index": self._calls[index], "function": {"arguments": text}}
        return _chunk({"tool_calls": [call]})


def _chunk(delta: Json, **more: Any) -> Json:
    return {"choices": [{"delta": delta, **more}]}


ANTHROPIC = Api("/v1/messages", {"anthropic-version": "2023-06-01"}, _body, _completion, _Stream)
