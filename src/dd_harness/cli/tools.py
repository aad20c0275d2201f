"""`dd-harness tools`: what the MCP servers of `tools.yaml` offer."""

import asyncio
import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import typer

from dd_harness.base.errors import HarnessError
from dd_harness.cli.access import closing
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    Config,
    counted,
    one_line,
    print_json,
    print_table,
    settings_from,
    warn,
)
from dd_harness.domain.events import AgentFailed
from dd_harness.domain.profile import Profile
from dd_harness.upstream.tools import ToolServers
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

SUMMARY_LENGTH = 70

Offers = dict[str, dict[str, Json] | str]
"""By server: its tools' definitions, or why it gave none."""
Verdict = Literal["ok", "failed"]

app = Commands()
commands = app.group("tools")


@commands.command("list")
def list_tools(
    server: Annotated[str | None, typer.Argument(help="Only this server's.")] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """List each server's tools, with lines for the profile. Exits 1 if a server is unavailable."""
    if (path := settings_from(config).tools) is None:
        raise HarnessError(
            "no tools file is named", "set `tools` in harness.yaml, or DD_TOOLS_CONFIG"
        )
    servers = ToolServers.load(path)
    if server is not None and server not in servers.names:
        known = ", ".join(servers.names) or "none"
        raise HarnessError(f"no tool server is named {server[:64]!r}", f"the servers are {known}")

    async def once() -> Offers:
        async with closing(servers):
            return await _offers(servers, [server] if server else servers.names)

    found = asyncio.run(once())
    unavailable = {name: cause for name, cause in found.items() if isinstance(cause, str)}
    tools = [
        {
            "name": f"{name}.{tool}",
            "suggested_class": suggested_class(definition),
            "digest": content_hash(definition),
            "definition": definition,
        }
        for name, definitions in found.items()
        if not isinstance(definitions, str)
        for tool, definition in definitions.items()
    ]
    if as_json:
        print_json({"tools": tools, "unavailable": unavailable})
    elif tools:
        print_table(("TOOL", "SUGGESTED CLASS", "DIGEST", "DESCRIPTION"), map(_row, tools))
        print("", *_profile_lines(tools), sep="\n")
    elif not unavailable:
        warn("no server offers a tool")
    for name, cause in unavailable.items():
        warn(f"{name} is unavailable: {cause}")
    raise typer.Exit(int(bool(unavailable)))


async def examine(servers: ToolServers, profile: Profile) -> list[tuple[str, Verdict, str]]:
    """For `check`: a subject, a status and a detail for each server and each missing tool."""
    lines: list[tuple[str, Verdict, str]] = []
    for name, offered in (await _offers(servers, servers.names)).items():
        subject = f"tool server {name}"
        if isinstance(offered, str):
            lines.append((subject, "failed", f"unavailable: {offered}"))
            continue
        has = {f"{name}.{tool}" for tool in offered}
        wanted = {tool for tool in profile.tools if tool.startswith(f"{name}.")}
        permitted = f"the profile permits {len(has & wanted)}"
        lines.append((subject, "ok", f"offers {counted(len(has), 'tool')}; {permitted}"))
        for tool in sorted(wanted - has):
            lacks = f"the profile permits {tool}, which it lacks; see `dd-harness tools list`"
            lines.append((subject, "failed", lacks))
    return lines


async def _offers(servers: ToolServers, names: Sequence[str]) -> Offers:
    async def ask(name: str) -> dict[str, Json] | str:
        try:
            return await servers.definitions(name)
        except AgentFailed as failed:
            return str((failed.failure.found or {}).get("error", failed))

    return dict(zip(names, await asyncio.gather(*map(ask, names)), strict=True))


def suggested_class(definition: Json) -> str:
    hints = definition.get("annotations", {})
    if hints.get("readOnlyHint"):
        return "read"
    if "destructiveHint" not in hints:
        return "unknown"
    return "delete" if hints["destructiveHint"] else "write"


def _row(tool: Json) -> Sequence[str]:
    said = " ".join(tool["definition"].get("description", "").split())
    summary = said if len(said) <= SUMMARY_LENGTH else said[: SUMMARY_LENGTH - 3] + "..."
    return one_line(tool["name"]), tool["suggested_class"], tool["digest"][:12], summary


def _profile_lines(tools: list[Json]) -> Iterator[str]:
    yield "# For the profile, under an agent. Keep only the tools that it needs."
    yield "# The classes follow the servers' own hints, which nobody has checked."
    yield "    tools:"
    for tool in tools:
        name = tool["name"]
        key = name if re.fullmatch(r"[\w.-]+", name, re.ASCII) else json.dumps(name)
        yield f"      {key}: {tool['suggested_class']}"
    if risky := sorted({tool["suggested_class"] for tool in tools} & {"delete", "unknown"}):
        yield f"actions_requiring_approval: [{', '.join(risky)}]"
