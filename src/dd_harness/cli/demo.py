"""`dd-harness demo`: the reference deployment, as real processes, with every result checked."""

import io
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import orjson
import typer
import yaml

from dd_harness.base.config import ConfigFile
from dd_harness.base.errors import HarnessError
from dd_harness.cli.access import Remote
from dd_harness.cli.call import summary
from dd_harness.cli.init import program, write_starter
from dd_harness.cli.shared import print_marked
from dd_harness.ledger.crates import unpack
from dd_sdk.client import CallError, Client, Result
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

START_S = 120.0
STOP_S = 10.0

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


def _scenes(deposits: Path) -> Iterator[Scene]:
    yield Scene(
        "An answer is verified against the pinned SPDX licence list",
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
    """Start the harness and five agents, put questions to them, and check what comes back.

    It works in a temporary folder and reads no DD_ setting. It exits 1 if a result is off.
    """
    port = (8100 if serve else 0) if port is None else port
    if port:  # say at once that it is taken
        from dd_harness.transport.listener import listen

        listen("127.0.0.1", port).close()
    with ExitStack() as stack:
        folder = keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dd-demo-")))
        write_starter(folder := folder.absolute())
        stage = stack.enter_context(Stage(folder))
        url = _set_up(stage, port, serve)
        with Client(url) as client:
            played = [_play(client, scene) for scene in _scenes(folder / "deposits")]
        held, results = zip(*played, strict=True)
        if not all([*held, _crate(stage, url, results[0]), _verify(stage)]):
            print("\nThe results with a cross are not as they should be.", file=sys.stderr)
            raise typer.Exit(1)
        if serve:
            print(f"\nServing on {url} until Ctrl-C. Try:")
            print(f"  {url}/workbench/ in a browser, as a researcher, a steward or a publisher")
            print(f"  {program('dd-harness')} call licence-advisor --text GPLv3+ --url {url}")
            print(f"  {program('dd-harness')} runs list --config {folder}/harness.yaml", flush=True)
            stage.stay()


def _set_up(stage: "Stage", port: int, serve: bool) -> str:
    path = stage.folder / "agents.yaml"
    listed = ConfigFile(path).document
    for entry in listed["agents"]:
        stage.start(entry["name"], "dd_agents", entry["name"], "--port", "0")
    for entry in listed["agents"]:
        entry["url"] = stage.address(entry["name"])
    path.write_text(yaml.safe_dump(listed, sort_keys=False))
    harness = ("dd_harness.cli.demo_server",) if serve else (*_HARNESS, "serve", "--port")
    stage.start("harness", *harness, str(port))
    url = stage.address("harness")
    print(
        f"The harness is on {url}, with {len(listed['agents'])} agents in processes of their own."
    )
    return url


def _play(client: Client, scene: Scene) -> tuple[bool, Result | None]:
    try:
        result = client.call(scene.agent, scene.input)
        held, lines = scene.holds(result), list(summary(result))
        steps = result.document.get("workflow", {}).get("steps", ())
        lines[:0] = (("step", f"{step['id']}: {step['status']}") for step in steps)
    except CallError as error:
        held, result, lines = False, None, [("error", str(error))]
    asked = {name: item for name, item in scene.input.items() if name != "schema_class"}
    _show(held, scene.title, [("ask", f"{scene.agent} {orjson.dumps(asked).decode()}"), *lines])
    return held, result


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


def _show(held: bool, title: str, lines: list[tuple[str, str]]) -> None:
    print()
    rows = (f"  {label:10} {text}" for label, text in lines)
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
