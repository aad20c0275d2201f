"""`dd-harness characterize`: replay golden traces, accept a change, or make a case of a run."""

import asyncio
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.build import live_snapshot
from dd_harness.cli.access import Access
from dd_harness.cli.shared import AsJson, Commands, Config, plain, print_json
from dd_harness.ledger import listing
from dd_harness.ledger.store import Reader
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from dd_harness.testing.golden import Replayed


FOLDER = Path("evals/golden")
AT_ONCE = 8

app = Commands()
group = typer.Typer(invoke_without_command=True)
app.add_typer(group, name="characterize")

Folder = Annotated[Path | None, typer.Option("--dir", help=f"The scenarios. Default: {FOLDER}.")]
CaseName = Annotated[str, typer.Argument(help="The scenario's file name, without .yaml.")]


@group.callback()
def characterize(
    context: typer.Context,
    case: Annotated[list[str] | None, typer.Option(help="Only this one. Repeatable.")] = None,
    folder: Folder = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Replay scenarios on the real conductor. Writes nothing; exit 1 on any difference."""
    context.obj = folder or FOLDER, config
    if context.invoked_subcommand:
        return
    results: list[Json] = [
        {
            "case": one.path.stem,
            **one.scenario.model_dump(include={"current", "wanted", "known_bug"}),
            "unmet": [str(miss) for miss in one.unmet()],
            "changes": [str(miss) for miss in one.changes()],
        }
        for one in _replayed(folder or FOLDER, case or [])
    ]
    differing = sum(bool(result["unmet"] or result["changes"]) for result in results)
    if as_json:
        print_json({"passed": not differing, "cases": results})
    else:
        for result in results:
            _print(result)
        print(f"\n{len(results) - differing} of {len(results)} traces match")
        if differing:
            print("If a change is meant, run `dd-harness characterize accept CASE`.")
    if differing:
        raise typer.Exit(1)


@group.command()
def accept(context: typer.Context, case: CaseName, folder: Folder = None) -> None:
    """Write one case's golden file anew. Its written expectations must hold."""
    (one,) = _replayed(folder or context.obj[0], [case])
    if unmet := one.unmet():
        print(f"Not accepted: the replay goes against what {plain(one.path)} expects.")
        print("\n".join(f"  {plain(miss)}" for miss in unmet))
        raise typer.Exit(1)
    changes = one.changes()
    if changes:
        one.accept()
    print("\n".join(f"  {plain(miss)}" for miss in changes) or "Nothing has changed.")
    if changes:
        print(f"Wrote {plain(one.golden_path)}")


@group.command()
def add(
    context: typer.Context,
    invocation_id: str,
    case: CaseName,
    folder: Folder = None,
    config: Config = None,
) -> None:
    """Make a case of one of your runs. It holds the run's input and answer."""
    import yaml

    from dd_harness.testing.golden import Replayed, capture, write
    from dd_harness.testing.scenario import Scenario

    if not re.fullmatch(r"\w[\w-]{0,99}", case):
        raise HarnessError(
            f"{case[:100]!r} is no name", "use up to 100 letters, digits and hyphens"
        )
    path = (folder or context.obj[0]) / f"{case}.yaml"
    if path.exists():
        raise ConfigError(path, None, "exists already", "choose another name")
    at = Access(config=config or context.obj[1])
    sources = live_snapshot(at.settings).sources

    async def captured(store: Reader) -> Json:
        if (record := await listing.load(store, None, invocation_id)) is None:
            raise HarnessError(f"there is no run with the id {invocation_id[:64]!r}")
        return await capture(store, record, sources)

    document = at.read(captured)
    text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=100).encode()
    with tempfile.TemporaryDirectory() as scratch:  # so that it is tried as it will be read
        write(draft := Path(scratch, path.name), text)
        one = asyncio.run(Replayed.of(path, Scenario.load(draft)))
    if unmet := one.unmet():
        cause = f"the run cannot become a case: alone, it replays otherwise ({plain(unmet[0])})"
        raise HarnessError(cause, "write the scenario by hand, with the steps that led to it")
    write(path, text)
    one.accept()
    print(f"Wrote {plain(path)} and {plain(one.golden_path)}. Read them before you share them.")


def _replayed(folder: Path, names: list[str]) -> "list[Replayed]":
    from dd_harness.testing.golden import Replayed
    from dd_harness.testing.scenario import Scenario

    files = sorted(folder.glob("[!.]*"))
    paths = {path.stem: path for path in files if path.suffix.lower() in (".yaml", ".yml")}
    if not paths:
        raise ConfigError(folder, None, "holds no scenario", "name their folder with --dir")
    if unknown := [name for name in names if name not in paths]:
        raise ConfigError(folder, None, f"has no case named {unknown[0][:100]!r}")
    scenarios = {paths[name]: Scenario.load(paths[name]) for name in names or paths}

    async def every() -> list[Replayed | BaseException]:
        turn = asyncio.Semaphore(AT_ONCE)

        async def one(path: Path) -> Replayed:
            async with turn:
                return await Replayed.of(path, scenarios[path])

        return await asyncio.gather(*map(one, scenarios), return_exceptions=True)

    replayed = []
    for result in asyncio.run(every()):
        if isinstance(result, BaseException):
            raise result
        replayed.append(result)
    return replayed


def _print(result: Json) -> None:
    mark = "UNMET" if result["unmet"] else "CHANGED" if result["changes"] else "ok"
    bug = f"  (a known bug; wanted: {result['wanted']})" if result["known_bug"] else ""
    print(plain(f"{mark:<8}{result['case']}{bug}"))
    for line in result["unmet"] or result["changes"]:
        print(f"          {plain(line)}")
