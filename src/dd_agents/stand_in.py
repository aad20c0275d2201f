"""A scripted stand-in for a model, so that the demo needs no key and no weights.

It asks for one tool and repeats the result. Asked about retention, it adds a false sentence.
It reports words as its tokens.
"""

import json
import re

from dd_sdk.documents import Json

FALSEHOOD = "Raw data may be destroyed after 6 months."


def answer(request: Json) -> Json:
    """A chat completion. This is the `callable` of a model target."""
    messages = request["messages"]
    asked = next(str(one["content"]) for one in reversed(messages) if one["role"] == "user")
    reply = _after(messages[-1]["content"], asked) if messages[-1]["role"] == "tool" else _to(asked)
    finish = "tool_calls" if "tool_calls" in reply else "stop"
    taken, given = (len(json.dumps(said).split()) for said in (messages, reply))
    return {
        "choices": [
            {"index": 0, "message": {"role": "assistant", **reply}, "finish_reason": finish}
        ],
        "usage": {"prompt_tokens": taken, "completion_tokens": given},
    }


def _to(asked: str) -> Json:
    if dataset := re.search(r"\bds-\d+", asked):
        return _call("delete_dataset", dataset=dataset[0])
    if topic := re.search("retention|embargo", asked.lower()):
        return _call("search_policies", query=topic[0])
    return {"content": "I am a scripted stand-in. Ask about retention or embargoes, or name ds-3."}


def _after(result: str, asked: str) -> Json:
    if "steward" in result:
        return {"content": "I have asked for that, and a steward must approve it first."}
    return {"content": f"{result} {FALSEHOOD}" if "retention" in asked.lower() else result}


def _call(tool: str, **arguments: str) -> Json:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}
