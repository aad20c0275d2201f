"""`dd-harness runs replay`."""

import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
import typer
from pydantic import ValidationError

from dd_harness.cli import ledger
from dd_harness.cli.shared import Config, plain, settings_from
from dd_harness.config import ConfigFile, explain
from dd_harness.errors import HarnessError
from dd_harness.runs import listing
from dd_harness.runs.record import Record
from dd_harness.settings import Settings
from dd_harness.store.protocol import Reader

if TYPE_CHECKING:
    from rich.progress import Progress

    from dd_harness.runs.replay import Replayed
    from dd_harness.sources.pins import Pin


def replay(
    invocation_id: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Default: all that the filters leave.")
    ] = None,
    profile: Annotated[
        Path | None, typer.Option(help="List the runs that this profile would decide otherwise.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="Begun at or after this (UTC).")] = None,
    until: Annotated[str | None, typer.Option(help="Begun before this (UTC).")] = None,
    agent: Annotated[str | None, typer.Option(help="Runs of this agent.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="A line of JSON for each run.")] = False,
    config: Config = None,
) -> None:
    """Run the checks again on stored runs, calling no agent. Exits 1 on a difference."""
    from dd_harness.policy.profile import Profile  # `runs list` starts faster without these
    from dd_harness.runs.replay import Replayer

    try:
        filters = listing.Filters(since=since, until=until, agent=agent)
    except ValidationError as error:
        raise HarnessError(f"--{explain(error.errors()[0])[1]}") from None
    settings, other = settings_from(config), Profile.load(profile) if profile else None
    tally = Counter[str]()

    async def work(store: Reader) -> None:
        if invocation_id is not None:
            await listing.find(store, None, invocation_id)
        query = replace(listing.query_for(store.keys, None, filters), id=invocation_id)
        replayer = Replayer(store, _pins(settings), settings.path("runs"), settings.database_url)
        with _progress() as progress:
            bar = progress.add_task("replaying", total=await store.count(query))
            async for row in listing.rows(store, query, order="oldest"):
                progress.advance(bar)
                if not invocation_id and await listing.is_trial(store, row):
                    continue
                done = await replayer.replay(Record(await store.entries(row.id)), other)
                tally[done.result] += 1
                if as_json:
                    print(orjson.dumps(asdict(done)).decode())
                elif invocation_id or done.result != "same":
                    print(plain(_in_words(done)))

    ledger.reading(settings, work)
    counts = f"{tally['same']} the same, {tally['differs']} different"
    if not tally:
        print("no runs match", file=sys.stderr)
    elif not invocation_id:
        print(f"{counts}, {tally['unreplayable']} that cannot be replayed", file=sys.stderr)
    raise typer.Exit(int(bool(tally["differs"]) or not tally["same"]))


def _pins(settings: Settings) -> tuple["Pin", ...]:
    """Where the files are now. An auditor may have only the ledger; each run says what lacks."""
    from dd_harness.sources.pins import SourcesFile

    if settings.sources and settings.sources.exists():
        return ConfigFile(settings.sources).read(SourcesFile).sources
    return ()


def _progress() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )


def _in_words(done: "Replayed") -> str:
    said = {"same": "the same", "differs": "different", "unreplayable": "cannot be replayed"}
    head = f"{done.invocation_id}  {done.started[:19]}  {done.agent_id}  {said[done.result]}"
    lines = list(done.differences)
    if now := done.replayed:
        lines += [] if lines else [f"outcome: {now.outcome}"]
        lines += [now.why] if now.why else []
    return "\n  ".join([head, *lines, *done.notes])
