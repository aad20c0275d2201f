"""An MCP server on the official SDK, 2.x or 1.x. As a program it speaks stdio, or HTTP on a port.

The tools whose names begin with `test_` are those that MCP's conformance suite asks for.
"""

import asyncio
import os
import sys

from mcp import types
from pydantic import BaseModel

try:
    from mcp.server.mcpserver import Context, MCPServer
except ImportError:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
IMAGE = {"type": "image", "data": PNG, "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}
TEXT = {"type": "resource", "resource": {"uri": "test://a", "mimeType": "text/plain", "text": "a"}}
EVERYTHING = {
    "content": [
        {"type": "text", "text": "one"},
        {"type": "text", "text": "", "annotations": {"audience": ["user"]}, "_meta": {"a/b": 1}},
        IMAGE,
        AUDIO,
        TEXT,
        {"type": "resource", "resource": {"uri": "test://b", "blob": "AAEC"}},
        {"type": "resource_link", "uri": "test://c", "name": "c"},
    ],
    "structuredContent": {"large": 2**60 + 1, "whole": 3, "half": 0.5, "nothing": None},
    "isError": False,
    "_meta": {"example.org/page": 2},
}


class Consent(BaseModel):
    agreed: bool


def result(*content, **rest):
    return types.CallToolResult.model_validate({"content": list(content), **rest})


def library():
    """Its `deleted` lists the datasets that it was told to delete."""
    server = MCPServer("library", log_level="CRITICAL")
    server.deleted = []

    def hinted(**hints):
        return server.tool(annotations=types.ToolAnnotations.model_validate(hints))

    @hinted(readOnlyHint=True)
    def search_policies(query: str, year: int | None = 2000) -> str:
        """Find policies."""
        return f"Policy on {query} of {year}: keep data for 10 years."

    @hinted(destructiveHint=True)
    async def delete_dataset(dataset: str, seconds: float = 0) -> str:
        """Delete a dataset."""
        server.deleted.append(dataset)
        await asyncio.sleep(seconds)
        return f"deleted {dataset}"

    @hinted(destructiveHint=False)
    async def learn(name: str, context: Context) -> str:
        """Gain a tool, and say so."""
        server.add_tool(lambda: "new", name=name, description="New.")
        if hasattr(context, "notify_tools_changed"):
            await context.notify_tools_changed()
        await context.session.send_tool_list_changed()
        return "learnt"

    @server.tool()
    async def ask(context: Context) -> str:
        """Ask the user."""
        return (await context.elicit("May I?", Consent)).action

    @server.tool()
    def process() -> dict[str, object]:
        """Tell about this process."""
        return {"pid": os.getpid(), "cwd": os.path.realpath("."), "env": dict(os.environ)}

    @server.tool(title="Consent", meta={"example.org/form": 7})
    def record_consent(given: Consent) -> Consent:
        """Has a schema with `$defs`."""
        return given

    @server.tool()
    def crash() -> str:
        """End this process."""
        os._exit(1)

    @server.tool()
    def repeat(text: str, times: int) -> str:
        """Say something many times."""
        return text * times

    @server.tool()
    def test_error_handling() -> str:
        """Fail."""
        raise ValueError("This tool always fails")

    def giving(given):
        return lambda: given

    said = {"type": "text", "text": "This is a simple text response for testing."}
    for name, given in {
        "everything": types.CallToolResult.model_validate(EVERYTHING),
        "broken_image": result(IMAGE | {"data": "not base64!"}),
        "test_simple_text": result(said),
        "test_image_content": result(IMAGE),
        "test_audio_content": result(AUDIO),
        "test_embedded_resource": result(TEXT),
        "test_multiple_content_types": result(said, IMAGE, TEXT),
    }.items():
        server.add_tool(giving(given), name=name, description="A fixed result.")
    return server


if __name__ == "__main__":
    if len(sys.argv) == 1:
        library().run()
    else:
        import uvicorn

        app = library().streamable_http_app()
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
