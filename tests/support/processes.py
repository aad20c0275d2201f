"""Real processes: the command, and a served deployment."""

import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
import yaml

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "dd_harness.cli"]
_KEYS = tempfile.TemporaryDirectory(prefix="dd-keys-")


def keys_of(database):
    """The folder of keys that all who use a test's database share."""
    return Path(_KEYS.name) / database.rpartition("/")[2]


def shared_file(name):
    """A real file from beside the checkout. Without it a test skips."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return path


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("DD_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # many short processes share compiled modules
    return inherited | {k: str(v) for k, v in variables.items()}


def command(*arguments, cwd=None, input=None, **variables):
    """Run `dd-harness` to its end. No outcome may show a traceback."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment(**variables),
        cwd=cwd,
        input=input,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(check, timeout=30):
    """Poll until `check` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (found := check()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


class Deployment:
    """A folder of configuration files, and the `dd-harness serve` process on it.

    `agents` maps names to a URL or to the keys of an `agents.yaml` entry. The profile permits them
    all to advise unless `profile` has its own `agents`. `sources` maps snapshot refs to records, or
    to `{"records": [...]}` with further keys of the pin. `settings` go into `harness.yaml`.
    """

    def __init__(self, folder, agents=None, *, profile=None, sources=None, **settings):
        self.folder, self.runs = Path(folder), Path(folder) / "runs"
        self.config, self.log_file = self.folder / "harness.yaml", self.folder / "serve.log"
        self.process, self.url = None, None
        self.folder.mkdir(parents=True, exist_ok=True)
        agents = agents or {}
        self.write_agents(agents)
        everyone = {"agents": dict.fromkeys(agents, "advise")}
        self.write(
            "profile.yaml", {"profile_id": "test", "version": 1} | everyone | (profile or {})
        )
        pins = [self._pin(ref, given) for ref, given in (sources or {}).items()]
        self.write("sources.yaml", {"sources": pins})
        files = {name: f"{name}.yaml" for name in ("profile", "agents", "sources")}
        who = {} if "oidc_issuer" in settings else {"principal_id": "urn:test:researcher"}
        if database := settings.get("database_url"):
            settings.setdefault("keys_dir", str(keys_of(database)))
        self.write("harness.yaml", files | {"runs": "runs"} | who | settings)

    def write(self, name, document):
        (self.folder / name).write_text(yaml.safe_dump(document, sort_keys=False))

    def write_agents(self, agents):
        entries = {n: {"url": a} if isinstance(a, str) else a for n, a in agents.items()}
        self.write("agents.yaml", {"agents": [{"name": n, **e} for n, e in entries.items()]})

    def _pin(self, ref, given):
        keys = dict(given) if isinstance(given, dict) else {"records": given}
        data = "".join(json.dumps(record) + "\n" for record in keys.pop("records")).encode()
        digest = hashlib.sha256(data).hexdigest()
        (self.folder / f"{digest[:8]}.data").write_bytes(data)
        pin = {"snapshot_refs": [ref], "path": f"{digest[:8]}.data", "id_field": "id"}
        return pin | {"sha256": digest} | keys

    def command(self, *arguments, **variables):
        return command(*arguments, DD_CONFIG=self.config, **variables)

    def start(self, *arguments, port=0, **variables):
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", "--port", str(port), *arguments],
                env=environment(DD_CONFIG=self.config, **variables),
                stdout=log,
                stderr=log,
            )

        def serving():
            assert self.process.poll() is None, self.log
            return re.search(r"serving on (http://\S+:\d+)", self.log)

        self.url = eventually(serving, timeout=90)[1].replace("0.0.0.0", "127.0.0.1")
        httpx.get(f"{self.url}/healthz", timeout=60).raise_for_status()
        return self

    def stop(self, how=signal.SIGTERM):
        """End the server, and give its exit code."""
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self.log_file.read_text()

    def entries(self):
        """Every line of the ledger, parsed."""
        files = sorted((self.runs / "ledger").rglob("*.jsonl"))
        return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]

    def rpc(self, method, params, *, agent=None, headers=None):
        """One A2A 1.0 call over JSON-RPC; the whole response body."""
        return httpx.post(
            f"{self.url}/agents/{agent}/a2a" if agent else f"{self.url}/a2a",
            json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params},
            headers={"A2A-Version": "1.0", **(headers or {})},
            timeout=60,
        ).json()

    def task(self, agent_id, document, *, headers=None, context=None, **extra):
        """Call a governed agent at /a2a; the task."""
        data = {"agent_id": agent_id, "input": document, **extra}
        message = {"messageId": os.urandom(8).hex(), "role": "ROLE_USER", "parts": [{"data": data}]}
        message |= {"contextId": context} if context else {}
        reply = self.rpc("SendMessage", {"message": message}, headers=headers)
        assert "result" in reply, reply
        return reply["result"]["task"]

    def envelope(self, agent_id, document, **extra):
        return self.task(agent_id, document, **extra)["artifacts"][0]["parts"][0]["data"]
