"""`dd-harness release`."""

from pathlib import Path
from typing import Annotated

import typer

from dd_harness.base.config import ConfigFile
from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.cli.access import Access, path_of
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    Cursor,
    Limit,
    Lines,
    Reason,
    one_line,
    party,
    print_lines,
    print_page,
    print_result,
    warn,
)
from dd_harness.domain.profile import Profile
from dd_harness.ledger.manifests import LISTS, without_queries
from dd_harness.settings import Settings
from dd_harness.sources.pins import SourcesFile
from dd_harness.workflows.agent import workflow_documents
from dd_sdk.documents import Json

Which = Annotated[str, typer.Argument(metavar="ID", help="The release's id, or current.")]

app = Commands()
commands = app.group("release")


@commands.command()
def propose(
    at: Access,
    note: Annotated[str | None, typer.Option(help="What changes, and why.")] = None,
    profile: Annotated[
        Path | None, typer.Option(help="Change only the profile of what is in force, to this file.")
    ] = None,
    send: Annotated[
        bool, typer.Option("--send", help="Send the files that your own settings name.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Freeze the server's files as they now are, or files of yours."""
    if profile and send:
        raise HarnessError("--profile and --send are both given", "choose one")
    body: Json = {"note": note}
    if profile:
        body |= {"base": "current", "profile": Profile.load(profile).document}
    if send:
        body |= {"base": "current", **_documents(at.settings)}
    release = at.post("/releases", body)
    print_lines(release, as_json, _lines(release))


@commands.command()
def diff(
    at: Access,
    release: Which,
    against: Annotated[str | None, typer.Option(help="Default: what is in force.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a release changes."""
    found = at.get(path_of("releases", release, "diff"), {"against": against})
    if not as_json:
        warn(f"release {found['release']}, against {_against(found)}")
    print_result(found, as_json, _statements(found))


@commands.command()
def evaluate(at: Access, release: Which, as_json: AsJson = False) -> None:
    """Measure a release on the deployment's cases. Exits 1 unless it may then be published."""
    from dd_harness.cli.evaluate import print_report
    from dd_harness.releases.report import Report

    done = at.post(path_of("releases", release, "evaluate"), calls_agents=True)
    if not as_json:
        print_report(Report.model_validate(done["report"]))
    notes = [("note", note) for note in done["notes"]]
    print_lines(done, as_json, [*notes, ("release", f"{done['release']} {_verdict(done)}")])
    raise typer.Exit(int(not done["passed"]))


@commands.command()
def publish(
    at: Access,
    release: Which,
    reason: Annotated[str | None, typer.Option(help="Why. It is recorded.")] = None,
    as_json: AsJson = False,
) -> None:
    """Put somebody else's release in force, if its latest evaluation passed."""
    done = at.post(path_of("releases", release, "publish"), {"reason": reason})
    _print_change(done, as_json)


@commands.command()
def rollback(
    at: Access,
    reason: Reason,
    release: Annotated[
        str, typer.Argument(metavar="[ID]", help="The release to leave. It must be in force.")
    ] = "current",
    withdraw: Annotated[
        bool, typer.Option("--withdraw", help="Leave no release published.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Go back to the release that the published one replaced."""
    body = {"reason": reason, "withdraw": withdraw}
    _print_change(at.post(path_of("releases", release, "rollback"), body), as_json)


@commands.command()
def show(at: Access, release: Which, as_json: AsJson = False) -> None:
    """Show a release and its history; with --json, also all that it freezes."""
    found = at.get(path_of("releases", release))
    print_lines(found, as_json, _lines(found))


@commands.command("list")
def list_releases(
    at: Access, limit: Limit = 50, cursor: Cursor = None, as_json: AsJson = False
) -> None:
    """List releases, newest first."""
    print_page(
        at.get("/releases", {"limit": limit, "cursor": cursor}),
        as_json,
        "no release has been proposed",
        ("RELEASE", "STATE", "EVALUATION", "PROFILE", "PROPOSED (UTC)", "BY", "NOTE"),
        lambda one: (
            *(one["id"], one["state"], _verdict(one["measured"]).partition(":")[0]),
            *(one["policy_bundle_ref"], one["proposed_at"][:16].replace("T", " ")),
            *(one["proposed_by"]["name"], one["note"]),
        ),
    )


def _documents(settings: Settings) -> Json:
    """Agents and models go unvalidated, as that would need their secrets on this machine."""
    sent: Json = {"profile": Profile.load(settings.path("profile")).document}
    if settings.sources:
        pins = ConfigFile(settings.sources).read(SourcesFile).sources
        bare = (
            p.model_dump(mode="json", exclude={"path", "url"}, exclude_defaults=True) for p in pins
        )
        sent["sources"] = {"sources": list(bare)}
    if settings.workflows:
        sent["workflows"] = workflow_documents(settings.workflows)
    for file in LISTS:
        if path := getattr(settings, file):
            document = ConfigFile(path).document
            if not isinstance(document, dict):
                raise ConfigError(path, 1, "the file should be a mapping of keys to values")
            sent[file] = without_queries(document)
    return sent


def _lines(release: Json) -> Lines:
    measured = release["measured"]
    return [
        ("release", f"{release['id']} ({release['state']})"),
        ("hash", release["hash"]),
        ("profile", release["policy_bundle_ref"]),
        ("author", party(release["proposed_by"])),
        ("note", release["note"]),
        ("evaluation", measured and f"{measured['evaluation'] or ''} {_verdict(measured)}".strip()),
        *(("note", note) for note in (measured["notes"] if measured else ())),
        *(
            ("earlier", f"by {one['by']['name']}: {one['note'] or ''}")
            for one in release["earlier"]
        ),
        (
            "against",
            _against(release) + (", when it was published" if release["as_published"] else ""),
        ),
        ("changes", "\n".join(_statements(release))),
        *(("warning", warning) for warning in release["warnings"]),
        *((change["action"], _change(change)) for change in release["changes"]),
    ]


def _against(account: Json) -> str:
    return f"release {account['against']}" if account["against"] else "the files in force"


def _statements(account: Json) -> list[str]:
    marked = (
        f"{one} [loosens]" if one in account["loosens"] else one for one in account["statements"]
    )
    return [*map(one_line, marked)] or ["nothing differs"]


def _verdict(measured: Json | None) -> str:
    if measured is None:
        return "none"
    return "passed" if measured["passed"] else f"did not pass: {'; '.join(measured['reasons'])}"


def _change(change: Json) -> str:
    what = f"from {change['replaced'] or 'none'} to {change['release'] or 'none'}"
    why = f": {change['reason']}" if change["reason"] else ""
    return f"{what}, at {change['at'][:19]}Z, by {change['by']['name']}{why}"


def _print_change(change: Json, as_json: bool) -> None:
    lines = [
        ("in force", change["release"] or "no release"),
        ("replaced", change["replaced"]),
        ("second", change["second_person"] and f"person {change['second_person']}"),
        *(("warning", warning) for warning in change["warnings"]),
    ]
    print_lines(change, as_json, lines)
