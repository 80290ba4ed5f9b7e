"""Drives the server named in argv with whichever line of the official MCP SDK is installed."""

import asyncio
import json
import os
import sys
from importlib.metadata import version

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client


async def use(session):
    """Lists the tools, calls two and gets a prompt; gives what it saw."""
    calls = [
        ("ctx_execute", {"language": "shell", "code": "seq 9000"}),
        ("ctx_read", {"source": "out-1", "lines": "77"}),
    ]
    return {
        "sdk": version("mcp"),
        "tools": [tool.name for tool in (await session.list_tools()).tools],
        "replies": [(await session.call_tool(*call)).content[0].text for call in calls],
        "prompt": (await session.get_prompt("bootstrap")).messages[0].content.text,
    }


async def main():
    server = StdioServerParameters(command=sys.argv[1], args=sys.argv[2:], env=dict(os.environ))
    if version("mcp").startswith("1."):
        async with stdio_client(server) as streams, ClientSession(*streams) as session:
            await session.initialize()
            return await use(session)
    from mcp import Client

    async with Client(stdio_client(server)) as client:
        return await use(client)


print(json.dumps(asyncio.run(main())))
