"""The harness as an MCP server, with no sessions, so that any replica can take any request.

`routes` signs each request in and picks a `toolbox`: the `agents` for a caller, and for an agent
the `granted` tools of a server or of the pinned sources. `endpoint` serves it through the SDK.
"""
