"""`python -m dd_agents.library`: a library's MCP server, on the official SDK.

It knows nothing of the harness. It has no datasets either: a deletion is a line in `deleted.txt`.
"""

import argparse
import socket
from contextlib import suppress
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

POLICIES = {
    "retention": "Research data must be kept for ten years after the project ends.",
    "embargo": "An embargo on a dataset may last up to two years.",
}
"""Those of an invented university."""

server = MCPServer("library", log_level="WARNING")


@server.tool(annotations=ToolAnnotations(read_only_hint=True), structured_output=False)
def search_policies(query: str) -> str:
    """Find the university's policies on research data."""
    found = [text for topic, text in POLICIES.items() if topic in query.lower()]
    return "\n".join(found) or "No policy matches."


@server.tool(annotations=ToolAnnotations(destructive_hint=True), structured_output=False)
def delete_dataset(dataset: str) -> str:
    """Delete a dataset for good."""
    with Path("deleted.txt").open("a", encoding="utf-8") as deleted:
        print(dataset, file=deleted)
    return f"Deleted {dataset}."


def main() -> None:
    parser = argparse.ArgumentParser("python -m dd_agents.library", description=__doc__)
    parser.add_argument("--port", type=int, default=8108, help="0 takes a free one")
    listener = socket.create_server(("127.0.0.1", parser.parse_args().port))
    print(f"library is serving on http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    config = uvicorn.Config(
        server.streamable_http_app(), ws="none", log_level="warning", timeout_graceful_shutdown=1
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
