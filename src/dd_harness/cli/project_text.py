"""Projects as `dd-harness project` prints them for people."""

from collections.abc import Iterable, Iterator

from dd_harness.cli.shared import plain, print_table
from dd_harness.projects.inventory import in_units
from dd_sdk.documents import Json

Lines = Iterator[tuple[str, str]]


def line(text: str) -> str:
    """A name may hold a line feed, which must not pass for a line of ours."""
    return plain(text).replace("\n", "\\n")


def show_lines(lines: Iterable[tuple[str, str]]) -> None:
    for label, text in lines:
        print(line(f"{label:17} {text}"))


def row(project: Json) -> tuple[str, ...]:
    by, title = project["owner"]["name"], line(project["title"])
    return project["id"], _when(project["created"]), by, title


def inventory(data: Json) -> str:
    unread = f", {data['unread']:,} not read" if data["unread"] else ""
    return f"{data['name']}: {_count(data['files'], 'file')}, {in_units(data['bytes'])}{unread}"


def inventory_lines(data: Json) -> Lines:
    yield "inventory", inventory(data)
    yield "  media types", ", ".join(f"{n:,} {kind}" for kind, n in data["media_types"].items())
    for table in data["first_tables"]:
        yield "  table", f"{table['path']}: {', '.join(table['columns'])}"
    if more := data["tables"] - len(data["first_tables"]):
        yield "  table", f"and {more:,} more"
    for item in data["first_unread"]:
        yield "  not read", f"{item['path']} {item['unread']}"


def field_lines(fields: Json) -> Lines:
    return ((name, "; ".join(values) or "(cleared)") for name, values in fields.items())


def repository_lines(data: Json) -> Lines:
    yield "repository", f"{data['name']} ({data['re3data']} in {data['snapshot_ref']})"
    yield "  requirements", data["requirements"]
    for name, digest in data["sets"].items():
        yield "  set", f"{digest[:12]} {name}"


def show_project(shown: Json) -> None:
    created = f"{_when(shown['created'])} UTC by {shown['owner']['name']}"
    show_lines([("project", shown["id"]), ("created", created), *field_lines(shown["fields"])])
    for each in shown["inventories"]:
        show_lines(inventory_lines(each))
    if shown["repository"]:
        show_lines(repository_lines(shown["repository"]))
    show_lines([("ready to deposit", "yes" if shown["ready"] else "no")])
    if shown["missing"]:
        print()
        print_table(("MISSING", "KIND", "NAME", "WHY"), map(_gap, shown["missing"]))
    if shown["runs"]:
        print()
        print_table(("RUN", "STARTED (UTC)", "AGENT", "STATE"), map(_run, shown["runs"]))
    if older := shown["run_count"] - len(shown["runs"]):
        print(f"and {_count(older, 'older run')}")


def show_history(history: Json) -> None:
    events = history["events"]
    if events:
        rows = ((e["seq"], _when(e["at"]), e["by"]["name"], e["kind"], _what(e)) for e in events)
        print_table(("#", "WHEN (UTC)", "WHO", "EVENT", "WHAT"), rows)
        print()
    for finding in history["findings"]:
        print(line(f"✗ {finding}"))
    if history["verified"]:
        blobs = _count(len({blob for event in events for blob in event["blobs"]}), "blob")
        runs = _count(history["runs_checked"], "run")
        print(f"✓ {_count(len(events), 'event')} and {blobs} hold, and agree with {runs}")
        print(line(f"head {events[-1]['hash']}"))


def _what(event: Json) -> str:
    data = event["data"]
    if event["kind"] == "inventory-added":
        return line(inventory(data))
    if event["kind"] == "repository-chosen":
        return line(f"{data['name']} ({data['re3data']})")
    return line(data.get("title") or ", ".join(data.get("fields", ())))


def _gap(gap: Json) -> tuple[str, ...]:
    why = f"{gap['cause']}. {gap['note']}" if gap["note"] else gap["cause"]
    return gap["level"], gap["kind"], gap["name"], line(why)


def _run(run: Json) -> tuple[str, ...]:
    state = run["problem"] or (run["status"] if run["state"] == "completed" else run["state"])
    return run["invocation_id"], _when(run["started"]), run["agent_id"], state


def _when(stamp: str) -> str:
    return stamp[:19].replace("T", " ")


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"
