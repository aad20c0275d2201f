"""Every command chooses alike between `--url`, the running server and the deployment's files."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.processes import Deployment, free_port

from dd_harness import Settings
from dd_harness.cli import access


@pytest.fixture
def server():
    """Notes each request's token, and forbids it."""

    class Forbidding(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            served.tokens.append(self.headers.get("authorization"))
            body = json.dumps({"detail": "not for you"}).encode()
            self.send_response(403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Forbidding) as served:
        served.url, served.tokens = f"http://127.0.0.1:{served.server_port}", []
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


HOLDING = [
    "call a {}",
    "whoami",
    "review list",
    "release list",
    "feedback export",
    "eval list",
    "runs export",
    "runs erase --reason asked --older-than 1d",
    "store rotate-key",
]
BESIDE = ["runs list", "runs show x", "source list", "project list", "store keys"]


@pytest.mark.parametrize("command", [*HOLDING, *BESIDE])
def test_with_a_url_no_settings_are_read(cli, server, tmp_path, command):
    done = cli(*command.split(), "--url", server.url, DD_CONFIG=tmp_path / "none", DD_TOKEN="t")
    assert done.code == 2
    assert set(server.tokens) == {"Bearer t"}, done.err


@pytest.mark.parametrize("command", [*HOLDING, *BESIDE])
def test_a_running_server_is_asked_as_its_operator_or_left_alone(
    cli, server, tmp_path, monkeypatch, command
):
    agents = {"a": f"http://127.0.0.1:{free_port()}"}
    config = Deployment(tmp_path, agents, profile={"agents": {}}).config
    assert "agent-not-permitted" in cli("call", "a", "{}", DD_CONFIG=config).out
    monkeypatch.setattr(access, "server_address", lambda runs: server.url)
    cli(*command.split(), DD_CONFIG=config)
    operator = f"Bearer {Settings.from_env(config=config).operator_token()}"
    assert set(server.tokens) == ({operator} if command in HOLDING else set())
