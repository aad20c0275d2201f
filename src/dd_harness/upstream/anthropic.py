"""Anthropic's Messages API: a chat request put into its shape, and its reply into OpenAI's."""

import re
from typing import Any

import orjson

from dd_harness.base.errors import Refused
from dd_harness.domain.usage import count
from dd_harness.upstream.chat import DATA_URL, Kept, ModelRequest, as_parts, image_of
from dd_harness.upstream.models_file import TargetEntry
from dd_sdk.documents import Json

PATH = "/v1/messages"
HEADERS = {"anthropic-version": "2023-06-01"}

_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_FINISHES = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}
"""Every other reason is `stop`."""
_HINTS = {"temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "verbosity"}
_HINTS |= {"top_k", "min_p", "repetition_penalty", "repeat_penalty", "enable_thinking"}
_HINTS |= {"include_reasoning", "reasoning_format"}
"""The API does not take them, and an answer without them is still what was asked for."""
_THOUGHTS = ("thinking", "redacted_thinking")
_CANNOT_THINK = re.compile(r"claude-3-(?!7)")
_THINKS_BY_BUDGET = re.compile(r"claude-(3-7|[a-z]+-4(-[015]\b|-\d{8}|@|$))")
"""The models before 4.6, which have no adaptive thinking. All but one refuse `effort` too."""
_BUDGETS = {"low": 1024, "medium": 4096, "high": 16384, "xhigh": 32768, "max": 32768}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uri", "uuid"}
_FORMATS |= {"ipv4", "ipv6"}
_KEYWORDS = {"type", "enum", "const", "required", "title", "description", "$ref"}


def body(entry: TargetEntry, request: ModelRequest) -> Json:
    dropped = _HINTS.difference(entry.allow_params)
    params = {name: value for name, value in request.params.items() if name not in dropped}
    body: Json = {"model": entry.model, "max_tokens": request.max_tokens}
    body |= {"messages": _turns(request), **_tools(params), **_output(params)}
    _think(body, params)
    if system := request.system_content:
        body["system"] = system if isinstance(system, str) else _blocks(system)
    if request.stream:
        body["stream"] = True
    if stop := params.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    for name in ("logprobs", "top_logprobs", "logit_bias"):
        if params.pop(name, None):
            raise Refused("invalid-params", f"Anthropic's API has no {name}; leave it out")
    return params | body


def _turns(request: ModelRequest) -> list[Json]:
    """Tool results are the user's, and the results of one turn's calls must share a turn."""
    turns: list[Json] = []
    for message in request.messages:
        blocks, calls = _blocks(message.get("content")), message.get("tool_calls") or ()
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            blocks = [result | ({"content": blocks} if blocks else {})]
        # It needs its thinking back with a call's result, and most clients drop it.
        thought = calls and request.kept.get("thinking", calls[0]["id"])
        if not any(block["type"] in _THOUGHTS for block in blocks):
            blocks = [*(thought or _thoughts(message.get("thinking_blocks") or [])), *blocks]
        blocks += map(_tool_use, calls)
        if blocks and message.get("cache_control"):
            blocks[-1] = blocks[-1] | {"cache_control": message["cache_control"]}
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _blocks(content: str | list[Json] | None) -> list[Json]:
    blocks: list[Json] = []
    for part in as_parts(content) or ():
        cache = {"cache_control": part["cache_control"]} if part.get("cache_control") else {}
        if text := part.get("text") or part.get("refusal"):  # an empty block is an error there
            blocks.append({"type": "text", "text": text, **cache})
        elif inline := DATA_URL.match(url := image_of(part) or ""):
            source = {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
            blocks.append({"type": "image", "source": source, **cache})
        elif part["type"] in _THOUGHTS:
            blocks.append(part)
    return blocks


def _thoughts(blocks: list[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] in _THOUGHTS]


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
    given = params.pop("tools", ())
    asked, parallel = params.pop("tool_choice", "auto"), params.pop("parallel_tool_calls", True)
    if isinstance(asked, dict) and asked["type"] == "allowed_tools":
        names = {tool["function"]["name"] for tool in asked["allowed_tools"]["tools"]}
        given = [tool for tool in given if tool["function"]["name"] in names]
        asked = asked["allowed_tools"]["mode"]
    tools = [_tool(tool) for tool in given]
    choice: Json
    if isinstance(asked, str):
        choice = {"type": _CHOICES[asked]}
    else:
        choice = {"type": "tool", "name": asked["function"]["name"]}
    if not parallel and asked != "none":
        choice["disable_parallel_tool_use"] = True
    return {"tools": tools, "tool_choice": choice} if tools else {}


def _tool(given: Json) -> Json:
    """Only these fields: a `type` among them would name a tool that Anthropic runs itself."""
    if not (function := given.get("function")):
        raise Refused("invalid-params", "Anthropic's API takes only function tools")
    both, schema = given | function, {"type": "object", **(function.get("parameters") or {})}
    names = "name", "description", "strict", "cache_control"
    tool = {name: both[name] for name in names if both.get(name)}
    return tool | {"input_schema": _strict(schema) if tool.get("strict") else schema}


def _strict(schema: Any) -> Any:
    """A schema it can enforce. What it cannot, such as `minimum`, goes in the description."""
    if not isinstance(schema, dict):
        return schema
    strict: Json = {}
    told = []
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions"):
            strict[key] = {name: _strict(one) for name, one in value.items()}
        elif key in ("anyOf", "oneOf", "allOf"):
            strict["anyOf" if key == "oneOf" else key] = [_strict(one) for one in value]
        elif key == "items":
            strict[key] = _strict(value)
        elif (
            key in _KEYWORDS
            or (key == "format" and value in _FORMATS)
            or (key == "minItems" and value in (0, 1))
        ):
            strict[key] = value
        elif key not in ("additionalProperties", "$schema"):
            told.append(f"{key}: {value}")
    if "object" in (schema.get("type") or ()):
        strict = {"properties": {}, **strict, "additionalProperties": False}
    if told:
        said = strict.get("description"), f"{{{', '.join(told)}}}"
        strict["description"] = "\n\n".join(filter(None, said))
    return strict


def _output(params: Json) -> Json:
    """Takes the parameter about the answer's form out of `params`."""
    wanted = params.pop("response_format", {"type": "text"})
    if wanted["type"] == "json_object":
        raise Refused("invalid-params", "Anthropic's API has no json_object; give a json_schema")
    if wanted["type"] != "json_schema":
        return {}
    schema = _strict(wanted["json_schema"]["schema"])
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def _think(body: Json, params: Json) -> None:
    """Turns the effort in `params` into what this model takes. An agent's own `thinking` stands."""
    reasoning, model = params.pop("reasoning", {}), body["model"]
    effort = params.pop("reasoning_effort", None) or reasoning.get("effort")
    if not effort or _CANNOT_THINK.search(model):
        return
    if _THINKS_BY_BUDGET.search(model):
        # A budget is at least 1,024 and below max_tokens, and cannot go with a forced tool.
        budget = min(_BUDGETS.get(effort, 0), body["max_tokens"] * 3 // 4)
        if budget >= 1024 and body.get("tool_choice", {}).get("type") not in ("any", "tool"):
            body["thinking"] = params.get("thinking", {"type": "enabled", "budget_tokens": budget})
        return
    if effort in _BUDGETS:
        body["thinking"] = params.get("thinking", {"type": "adaptive"})
    if effort == "xhigh" and "-4-6" in model:
        effort = "high"
    body.setdefault("output_config", {})["effort"] = effort if effort in _BUDGETS else "low"


def completion(kept: Kept, message: Json) -> Json:
    blocks = message["content"]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    said: Json = {"role": "assistant", "content": text or None}
    uses = [block for block in blocks if block["type"] == "tool_use"]
    if uses:
        said["tool_calls"] = [_tool_call(use, orjson.dumps(use["input"]).decode()) for use in uses]
    if thoughts := _thoughts(blocks):
        said["reasoning_content"] = "".join(block.get("thinking", "") for block in thoughts)
        said |= _keep(kept, thoughts, [use["id"] for use in uses])
    choice = {"message": said, "finish_reason": _FINISHES.get(message["stop_reason"], "stop")}
    return {**_named(message), "choices": [choice], "usage": _usage(message.get("usage") or {})}


def _keep(kept: Kept, thoughts: list[Json], calls: list[str]) -> Json:
    if thoughts and calls:
        kept.put("thinking", calls[0], thoughts)
    return {"thinking_blocks": thoughts} if thoughts else {}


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
    stored = count(usage.get("cache_creation_input_tokens")) or 0
    details = {"cached_tokens": cached, "cache_write_tokens": stored}
    if for_long := count((usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")):
        details["cache_write_1h_tokens"] = for_long
    read = fresh + cached + stored
    counted = {"prompt_tokens": read, "prompt_tokens_details": details}
    if written is None:
        return counted
    return counted | {"completion_tokens": written, "total_tokens": read + written}


class Stream:
    """Turns each event of one stream into a chunk of OpenAI's."""

    def __init__(self, kept: Kept) -> None:
        self._kept = kept
        self._ids: list[str] = []
        self._thoughts: dict[int, Json] = {}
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
            thought = _keep(self._kept, list(self._thoughts.values()), self._ids) if finish else {}
            return _chunk(thought, finish_reason=finish) | self._counted(event.get("usage") or {})
        if kind.startswith("content_block_"):
            return self._of_block(event["index"], event.get("content_block") or event.get("delta"))
        return {}

    def _counted(self, usage: Json) -> Json:
        self._usage |= {name: value for name, value in usage.items() if value is not None}
        return {"usage": _usage(self._usage)}

    def _of_block(self, index: int, part: Json | None) -> Json:
        if part is None:  # the block's end
            return self._arguments(index, "{}") if index in self._without_arguments else {}
        if part["type"] in _THOUGHTS:
            self._thoughts[index] = dict(part)
        elif part["type"] in ("thinking_delta", "signature_delta"):
            block, name = self._thoughts[index], part["type"].removesuffix("_delta")
            block[name] = (block.get(name) or "") + part[name] if name == "thinking" else part[name]
        if part.get("thinking"):
            return _chunk({"reasoning_content": part["thinking"]})
        if part["type"] == "tool_use":
            self._ids.append(part["id"])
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
