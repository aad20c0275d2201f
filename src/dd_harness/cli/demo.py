"""`dd-harness demo`: the reference deployment, as real processes, with every result checked."""

import io
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any, Self

import orjson
import typer
import yaml

from dd_harness.base.config import ConfigFile
from dd_harness.base.errors import HarnessError
from dd_harness.cli.access import Remote
from dd_harness.cli.call import spans_at, summary
from dd_harness.cli.init import program, write_starter
from dd_harness.cli.run_lines import Row, in_columns
from dd_harness.cli.shared import print_marked
from dd_harness.ledger.crates import unpack
from dd_sdk.client import CallError, Client, Result
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

START_S = 120.0
STOP_S = 10.0
STEWARD_TOKEN = "steward.token"
"""The file in which the demo's server leaves a token of its own issuer."""

_HARNESS = ("dd_harness.cli", "--config", "harness.yaml")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

app = typer.Typer()


@dataclass(frozen=True)
class Scene:
    title: str
    agent: str
    input: Json
    holds: Callable[[Result], bool]


def _failed_with(result: Result, slug: str) -> bool:
    told = result.problem is not None and result.problem.slug == slug
    return told and result.payload is None and not result.evidence


def _scenes(folder: Path) -> Iterator[Scene]:
    deposits = folder / "deposits"
    yield Scene(
        "A cited record is verified against the pinned SPDX licence list",
        "licence-advisor",
        {"schema_class": "Question", "text": "Our data is under cc by 4"},
        lambda r: (
            [(s.source_id, s.status) for s in r.checks.sources] == [("CC-BY-4.0", "verified")]
        ),
    )
    yield Scene(
        "An unsure agent abstains",
        "licence-advisor",
        {"schema_class": "Question", "text": "The code is BSD"},
        lambda r: r.outcome.status == "abstained",
    )
    yield Scene(
        "An invented citation is withheld",
        "careless-advisor",
        {"schema_class": "Question", "text": "Which licence suits seismology?"},
        lambda r: _failed_with(r, "grounding-violation") and "Seismology" not in str(r.document),
    )
    yield Scene(
        "A false sentence about a true record is caught, with no model",
        "hasty-advisor",
        {"schema_class": "Question", "text": "cc by 4"},
        lambda r: (
            [s.status for s in r.checks.sources] == ["verified"]
            and [c.by for c in r.checks.claims if c.verdict == "unsupported"] == ["exact"]
        ),
    )
    yield Scene(
        "A call is refused by the profile",
        "withdrawer",
        {"schema_class": "Withdrawal", "deposit_id": "9f2c41d07be3a685"},
        lambda r: _failed_with(r, "agent-not-permitted"),
    )
    yield Scene(
        "A deposit waits for a steward, and nothing is stored",
        "depositor",
        {"schema_class": "Deposit", "title": "Tides", "files": {"a.csv": "1.2"}},
        lambda r: r.outcome.status == "referred" and not r.outcome.final and not deposits.exists(),
    )
    yield Scene(
        "A workflow asks two agents at once, and their evidence is verified in its one envelope",
        "deposit-readiness",
        {"schema_class": "Dataset", "title": "Tides", "description": "Levels.", "licence": "CC0"},
        lambda r: (
            [(s.source_id, s.status) for s in r.checks.sources] == [("CC0-1.0", "verified")]
            and r.payload is not None
            and (r.payload["ready"], r.payload["licences"]) == (False, ["CC0-1.0"])
        ),
    )
    yield Scene(
        "An unchanged agent's model calls and tool calls are recorded, and its answer is checked",
        "helpdesk",
        {"schema_class": "Message", "message_text": "What is our retention policy?"},
        lambda r: [claim.verdict for claim in r.checks.claims] == ["unchecked", "unsupported"],
    )
    yield Scene(
        "Its call of a tool that deletes waits for a steward, and nothing is deleted",
        "helpdesk",
        {"schema_class": "Message", "message_text": "Please tidy away ds-2"},
        lambda r: len(r.document.get("awaits", ())) == 1 and not _deleted(folder),
    )


def _deleted(folder: Path) -> list[str]:
    """As the library's own server has it."""
    file = folder / "deleted.txt"
    return file.read_text().split() if file.exists() else []


@app.command()
def demo(
    serve: Annotated[bool, typer.Option("--serve", help="Stay up, with the workbench.")] = False,
    port: Annotated[
        int | None, typer.Option(help="The harness's port. Default: a free one; 8100 with --serve.")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Work in DIR, and leave the ledger there.")
    ] = None,
) -> None:
    """Start the harness and seven agents, put questions to them, and check what comes back.

    It works in a temporary folder and reads no DD_ setting. It exits 1 if a result is off.
    """
    from dd_harness.transport.listener import listen  # slow to import

    with ExitStack() as stack:
        # The helpdesk's settings name the harness, so its port is held until it starts.
        reserved = stack.enter_context(listen("127.0.0.1", 8100 * serve if port is None else port))
        folder = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dd-demo-")))
        write_starter(folder := folder.absolute())
        stage = stack.enter_context(Stage(folder))
        url = _set_up(stage, reserved)
        with Client(url) as client:
            played = [_play(client, url, scene) for scene in _scenes(folder)]
        held, results = zip(*played, strict=True)
        approved = _approve(stage, url, results[-1])
        if not all([*held, approved, _crate(stage, url, results[0]), _verify(stage)]):
            print("\nThe results with a cross are not as they should be.", file=sys.stderr)
            raise typer.Exit(1)
        if serve:
            print(f"\nServing on {url} until Ctrl-C. Try:")
            print(f"  {url}/workbench/ in a browser, as researcher, steward, publisher or auditor")
            print(f"  {program('dd-harness')} call licence-advisor --text GPLv3+ --url {url}")
            print(f"  {program('dd-harness')} call helpdesk --text 'Delete ds-3' --url {url}")
            print(f"  {program('dd-harness')} runs list --config {folder}/harness.yaml", flush=True)
            stage.stay()


def _set_up(stage: "Stage", reserved: socket.socket) -> str:
    folder, port = stage.folder, reserved.getsockname()[1]
    (folder / "helpdesk.key").touch(0o600)
    (folder / "helpdesk.key").write_text(secrets.token_urlsafe())
    grant = f"http://127.0.0.1:{port}/grant"
    settings = (
        f"--model-url={grant}/v1",
        f"--mcp-url={grant}/mcp/library",
        "--key-file=helpdesk.key",
    )
    stage.start("helpdesk", "dd_agents.helpdesk", *settings, "--port", "0")
    stage.start("library", "dd_agents.library", "--port", "0")
    agents = ConfigFile(folder / "agents.yaml").document["agents"]
    for entry in agents:
        stage.start(entry["name"], "dd_agents", entry["name"], "--port", "0")
    agents.append({"name": "helpdesk", "key": {"file": "helpdesk.key"}})
    for entry in agents:
        entry["url"] = stage.address(entry["name"])
    _configure(folder, agents, stage.address("library"))
    reserved.close()
    stage.start("harness", "dd_harness.cli.demo_server", str(port))
    url = stage.address("harness")
    print(f"The harness is on {url}, with {len(agents)} agents in processes of their own.")
    print("The helpdesk's tools are on an MCP server. Its model is a scripted stand-in.")
    return url


def _configure(folder: Path, agents: list[Json], library: str) -> None:
    """The starter deployment, with the agents' addresses and all that governs the helpdesk."""
    profile = ConfigFile(folder / "profiles/default.yaml").document
    tools = {"library.search_policies": "read", "library.delete_dataset": "delete"}
    profile["agents"]["helpdesk"] = {
        "action_class": "advise",
        "models": ["stand-in"],
        "tools": tools,
    }
    profile["actions_requiring_approval"].append("delete")
    model = {"name": "stand-in", "transport": "python", "boundary": "local"}
    more = {"tools": "tools.yaml", "models": "models.yaml"}
    for name, document in {
        "agents.yaml": {"agents": agents},
        "tools.yaml": {"servers": [{"name": "library", "url": library}]},
        "models.yaml": {"targets": [model | {"callable": "dd_agents.stand_in:answer"}]},
        "profiles/default.yaml": profile,
        "harness.yaml": ConfigFile(folder / "harness.yaml").document | more,
    }.items():
        (folder / name).write_text(yaml.safe_dump(document, sort_keys=False))


def _play(client: Client, url: str, scene: Scene) -> tuple[bool, Result | None]:
    try:
        result = client.call(scene.agent, scene.input)
        spans = spans_at(Remote(url, token=""), result.document)
        held, lines = scene.holds(result), list(summary(result.document, spans, brief=True))
        steps = result.document.get("workflow", {}).get("steps", ())
        lines[:0] = (("step", f"{step['id']}: {step['status']}") for step in steps)
    except CallError as error:
        held, result, lines = False, None, [("error", str(error))]
    asked = {name: item for name, item in scene.input.items() if name != "schema_class"}
    _show(held, scene.title, [("ask", f"{scene.agent} {orjson.dumps(asked).decode()}"), *lines])
    return held, result


def _approve(stage: "Stage", url: str, result: Result | None) -> bool:
    title = "A steward approves that call, and the harness makes it once"
    if result is None or not result.document.get("awaits"):
        _show(False, title, [("error", "no call waits")])
        return False
    steward = Remote(url, token=(stage.folder / STEWARD_TOKEN).read_text())
    path, deadline = f"/reviews/{result.document['awaits'][0]}", time.monotonic() + START_S
    try:
        review = steward.post(path, {"decision": "approve", "reason": "It is a duplicate."})
        while review["state"] == "working" and time.monotonic() < deadline:
            time.sleep(0.03)
            review = steward.get(path)
    except HarnessError as error:
        _show(False, title, [("error", str(error))])
        return False
    deleted, decision = _deleted(stage.folder), review["decisions"][-1]
    held = (review["state"], deleted) == ("completed", ["ds-2"])
    lines = [
        ("tool", f"{review['agent_id']} {orjson.dumps(review['input']).decode()}"),
        ("led by", review["led_by"]["input"]["message_text"]),
        ("approved", f"by {decision['by']['name']}: {decision['reason']}"),
        ("deleted", f"{', '.join(deleted) or 'nothing'}, says the library's own log"),
    ]
    _show(held, title, lines)
    return held


def _crate(stage: "Stage", url: str, result: Result | None) -> bool:
    title = "The first run's RO-Crate is served on request, and holds the answer that was given"
    if result is None:
        _show(False, title, [("error", "there is no run")])
        return False
    path = f"/runs/{result.invocation_id}/crate"
    folder = stage.folder / "crates" / result.invocation_id
    first, second = io.BytesIO(), io.BytesIO()
    try:
        for copy in (first, second):
            Remote(url, token="").download(path, None, copy)
        names = unpack(first.getvalue(), folder)
        envelope = (folder / "envelope.json").read_bytes()
        held = first.getvalue() == second.getvalue() and envelope == canonical(result.document)
        said = ("files", ", ".join(names))
    except HarnessError as error:
        held, said = False, ("error", str(error))
    _show(held, title, [("get", path), said])
    return held


def _verify(stage: "Stage") -> bool:
    code = stage.start("verify", *_HARNESS, "verify").wait()
    said = [("", line) for line in stage.output("verify").splitlines()]
    _show(code == 0, "The ledger verifies", [("run", "dd-harness verify"), *said])
    return code == 0


def _show(held: bool, title: str, lines: list[Row]) -> None:
    print()
    rows = (indent(in_columns(row), "  ") for row in lines)
    print_marked("✓" if held else "✗", "\n".join([title, *rows]))


class Stage:
    """The demo's processes. However the demo ends, they end first."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._handlers: dict[int, Any] = {}
        self._signalled = 0
        self._interruptible = True
        self._serving = False

    def __enter__(self) -> Self:
        (self.folder / "logs").mkdir(exist_ok=True)
        self._handlers = {number: signal.signal(number, self._interrupt) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        self._interruptible = False
        for process in self._processes.values():
            process.terminate()
        deadline = time.monotonic() + STOP_S
        for process in self._processes.values():
            try:
                process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, name: str, module: str, *arguments: str) -> "subprocess.Popen[bytes]":
        """The caller's own settings are left out, so that no real ledger is touched."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("DD_", "DEPOSITS_"))}
        self._interruptible = False  # or a signal could come between a start and its record
        with self._log(name).open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                cwd=self.folder,
                env=inherited,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._interruptible = True
        if self._signalled:
            self._interrupt(self._signalled, None)
        return self._processes[name]

    def address(self, name: str) -> str:
        """Wait until a server says where it listens."""
        deadline = time.monotonic() + START_S
        while not (found := re.search(r"serving on (http://\S+)\s", self.output(name))):
            if self._processes[name].poll() is not None or time.monotonic() > deadline:
                raise self._lost(name, "did not start")
            time.sleep(0.03)
        return found[1]

    def stay(self) -> None:
        self._serving = True
        while self._processes["harness"].poll() is None:
            time.sleep(0.2)
        raise self._lost("harness", "stopped")

    def output(self, name: str) -> str:
        return self._log(name).read_text(errors="replace")

    def _log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    def _lost(self, name: str, what: str) -> HarnessError:
        last = (self.output(name).strip() or "it said nothing").splitlines()[-1]
        return HarnessError(f"the {name} {what}: {last}")

    def _interrupt(self, number: int, _: object) -> None:
        self._signalled = number
        if self._interruptible:
            self._interruptible = False
            sys.exit(0 if self._serving else 128 + number)
