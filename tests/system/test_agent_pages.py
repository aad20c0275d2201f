"""The code in the pages on writing an agent and on guards, as it stands there."""

import re

import yaml
from support.processes import ROOT

from dd_harness import Request
from dd_harness.testing import PERMISSIVE, make_conductor


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def defined(*sources):
    names = {"__name__": "page"}
    exec("\n".join(sources), names)
    return names


async def test_the_agent_is_under_thirty_lines_and_passes_the_page_s_test(tmp_path):
    agent, test = blocks("writing-an-agent.md", "python")
    assert len(agent.splitlines()) < 30
    await defined(agent, test)["test_finder"](tmp_path)


async def test_the_worked_guard_passes_the_finder(tmp_path):
    finder = defined(blocks("writing-an-agent.md", "python")[0])["finder"]
    follows = defined(*blocks("grounding.md", "python"))["follows"]
    profile = {**PERMISSIVE, **yaml.load(blocks("grounding.md", "yaml")[-1], yaml.BaseLoader)}
    sources = {"spdx:3.29": [{"id": "MIT", "name": "MIT License"}]}
    async with make_conductor(
        tmp_path, finder, follows, profile=profile, sources=sources
    ) as conductor:
        run = await conductor.invoke(Request("finder", {"schema_class": "Question", "text": "MIT"}))
    assert run.envelope.payload["licence"] == "MIT License"
    assert [guard.status for guard in run.envelope.checks.guards] == ["passed"]
