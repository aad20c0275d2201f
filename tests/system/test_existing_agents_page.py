"""The pages of the newcomer's path work as they are written."""

import asyncio
import json
import re
import shlex
import signal
import ssl
from contextlib import contextmanager

import httpx
import pytest
import trustme
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from support.nginx import nginx
from support.processes import ROOT, Deployment, eventually, free_port
from support.sdk_agent import SdkAgent, message, send
from support.wire_agent import WireAgent, task

PAGES = "existing-agents", "check-answers", "deploying"
PAGE = "".join((ROOT / "docs" / f"{name}.md").read_text() for name in PAGES)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_pages_files_and_commands_catch_an_invented_identifier(tmp_path):
    def typed(start):
        (line,) = [x for block in blocks("sh") for x in block.splitlines() if x.startswith(start)]
        done = harness.command(*shlex.split(line)[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ask_after_reload():
        before = harness.log.count("reloaded under")
        harness.process.send_signal(signal.SIGHUP)
        eventually(lambda: harness.log.count("reloaded under") > before)
        reply = harness.rpc("SendMessage", {"message": message("where?")}, agent="helpdesk")
        return reply["result"]["task"]

    harness = Deployment(tmp_path)
    with WireAgent().serving() as agent:
        agent.replies = [task("r3d100010468 or r3d199999999")]
        for block in blocks("yaml")[:4]:
            (tmp_path / block.split()[1]).write_text(
                block.replace("http://127.0.0.1:9000", agent.url)
            )
        (tmp_path / "repositories.csv").write_text(*blocks("csv"))
        (tmp_path / "policies").mkdir()
        (tmp_path / "policies/retention.md").write_text(*blocks("markdown"))
        (tmp_path / "answers.jsonl").write_text(re.search(r"echo '(.*)'", PAGE)[1])
        typed("dd-harness source add policies")
        assert "retention.md#retention-period" in typed("dd-harness source search")
        assert '"unsupported"' in typed("dd-harness claims check")
        profile = tmp_path / "profile.yaml"
        profile.write_text(profile.read_text() + "    identifiers: observe\n")
        with harness:
            typed("dd-harness call helpdesk")
            typed("dd-harness source add repositories")
            observed = ask_after_reload()
            assert "r3d199999999" in str(observed["artifacts"])
            shown = harness.command("runs", "show", observed["metadata"]["dd.invocation_id"])
            assert "T1" in shown.stdout and "r3d199999999" in shown.stdout
            profile.write_text(profile.read_text().replace("observe", "enforce"))
            enforced = ask_after_reload()
    assert enforced["status"]["state"] == "TASK_STATE_FAILED"
    assert "r3d1" not in str(enforced)


@contextmanager
def gateway(folder, port, upstream):
    """The page's configuration on loopback, with a certificate from the authority that it gives."""
    authority, pem = trustme.CA(), folder / "gateway.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    (server,) = blocks("nginx")
    server = server.replace("listen 443", f"listen 127.0.0.1:{port}")
    server = re.sub(r"/etc/ssl/[^;]+", str(pem), server).replace("http://127.0.0.1:8100", upstream)
    authority.configure_trust(trust := ssl.create_default_context())
    with nginx(folder, server, port):
        yield trust


@pytest.mark.full
async def test_the_pages_nginx_passes_cards_calls_streams_and_large_messages(tmp_path):
    port = free_port()
    public = f"https://127.0.0.1:{port}/ai"
    base = f"{public}/agents/helpdesk"
    with (
        SdkAgent().serving() as agent,
        Deployment(tmp_path, {"helpdesk": agent.url}, harness_url=public) as harness,
        gateway(tmp_path, port, harness.url) as trust,
    ):
        async with httpx.AsyncClient(verify=trust, timeout=60) as http:
            found = await A2ACardResolver(http, base).get_agent_card()
            for binding in ("JSONRPC", "HTTP+JSON"):
                config = ClientConfig(
                    streaming=False, httpx_client=http, supported_protocol_bindings=[binding]
                )
                (reply,) = await send(ClientFactory(config).create(found), "hello")
                assert reply["task"]["artifacts"][0]["parts"] == [{"text": "hello"}]
            card = (await http.get(f"{base}/.well-known/agent-card.json")).json()
            assert {offered["url"] for offered in card["supportedInterfaces"]} == {f"{base}/a2a"}

            def rpc(method, text):
                params = {"message": message(text)}
                return {"json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}}

            large = await http.post(f"{base}/a2a", **rpc("SendMessage", "x" * 2**21))
            assert large.json()["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
            # The agent ends only once its first chunk has come through, so buffering would hang.
            waiting = rpc("SendStreamingMessage", "wait first")
            async with asyncio.timeout(50), http.stream("POST", f"{base}/a2a", **waiting) as events:
                async for line in events.aiter_lines():
                    if "one " in line:
                        agent.released.add("first")
                    if line.startswith("data:"):
                        last = json.loads(line.removeprefix("data:"))
    assert last["result"]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"
