"""`tools list`, and the tool servers in `check`."""

import json

import pytest
from support.mcp_site import KEYED, served, with_tools
from support.processes import Deployment, free_port
from support.sdk_agent import SdkAgent

from dd_harness.domain.profile import Profile


@pytest.fixture(scope="module")
def library():
    with served() as server:
        yield server


def test_the_printed_lines_are_a_profile_s(cli, tmp_path, library):
    site = with_tools(Deployment(tmp_path, tools="tools.yaml"), library={"url": library.url})
    done = cli("tools", "list", DD_CONFIG=site.config)
    assert done.code == 0 and "Find policies." in done.out
    head = "profile_id: p\nversion: 1\nagents:\n  helpdesk:\n    action_class: advise\n"
    (tmp_path / "pasted.yaml").write_text(head + done.out.partition("\n\n")[2])
    profile = Profile.load(tmp_path / "pasted.yaml")
    tools = profile.agents["helpdesk"].tools
    named = ("search_policies", "learn", "delete_dataset", "crash")
    assert [tools[f"library.{name}"] for name in named] == ["read", "write", "delete", "unknown"]
    assert profile.actions_requiring_approval == ("delete", "unknown")


def test_a_server_that_is_down_hides_no_other(cli, tmp_path, library):
    site, nowhere = Deployment(tmp_path, tools="tools.yaml"), f"http://127.0.0.1:{free_port()}"
    with_tools(site, down={"url": nowhere}, library={"url": library.url})
    done = cli("tools", "list", "--json", DD_CONFIG=site.config)
    found = json.loads(done.out)
    assert done.code == 1 and found["unavailable"] == {"down": "the connection is refused"}
    assert found["tools"][0]["name"] == "library.search_policies"
    assert cli("tools", "list", "library", DD_CONFIG=site.config).code == 0
    wrong = cli("tools", "list", "libary", DD_CONFIG=site.config)
    assert wrong.code == 2 and "the servers are down, library" in wrong.err


def test_check_names_a_server_that_is_down_and_a_tool_that_is_missing(cli, tmp_path, library):
    tools = {"library.search_policies": "read", "library.serach": "read"}
    profile = {"agents": {"helpdesk": {"action_class": "advise", "tools": tools}}}
    with SdkAgent().serving() as agent:
        agents = {"helpdesk": {"url": agent.url, **KEYED}}
        site = Deployment(tmp_path, agents, profile=profile, tools="tools.yaml")
        with_tools(site, library={"url": library.url}, down={"command": ["no-such-program"]})
        done = cli("check", "--json", DD_CONFIG=site.config)
    lines = [line for line in json.loads(done.out)["checks"] if "tool server" in line["subject"]]
    assert done.code == 1 and [line["status"] for line in lines] == ["ok", "failed", "failed"]
    assert "library.serach" in lines[1]["detail"] and "not found" in lines[2]["detail"]
