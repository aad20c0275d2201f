"""What an MCP endpoint offers to whoever has signed in at it, in MCP's own JSON."""

from typing import Protocol

import orjson

from dd_sdk.documents import Json


class Toolbox(Protocol):
    name: str

    async def tools(self) -> list[Json]:
        """Raises `Refused`."""

    async def call(self, tool: str, arguments: Json, meta: Json) -> Json:
        """A `CallToolResult`. A `Refused` becomes one too, so that a model can read its remedy."""


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def error_result(text: str) -> Json:
    return {"content": [text_block(text)], "isError": True}


def json_result(value: Json) -> Json:
    return {"content": [text_block(orjson.dumps(value).decode())], "structuredContent": value}
