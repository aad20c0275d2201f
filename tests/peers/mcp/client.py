"""A client on mcp 1.x. Calls one tool, and prints the protocol version and the result."""

import asyncio
import json
import sys

import httpx
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client


async def main(url, token, tool, arguments):
    async with (
        httpx.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http,
        streamable_http_client(url, http_client=http) as (read, write, _),
        ClientSession(read, write) as session,
    ):
        spoken = (await session.initialize()).protocolVersion
        result = await session.call_tool(tool, json.loads(arguments))
        print(json.dumps([spoken, result.model_dump(mode="json", exclude_none=True)]))


asyncio.run(main(*sys.argv[1:]))
