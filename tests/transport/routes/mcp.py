"""The MCP endpoints."""

from transport.routes import ANYONE, SIGNED_IN, Row
from transport.routes.core import at

LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}

ROWS = [
    *(Row(f"POST /mcp{slash}", SIGNED_IN, body=LIST_TOOLS, private=True) for slash in ("", "/")),
    *(
        Row(f"POST /grant/mcp/{{name}}{slash}", set(), at(name="sources"), LIST_TOOLS)
        for slash in ("", "/")
    ),
    Row("GET /.well-known/oauth-protected-resource/mcp", ANYONE),
]
