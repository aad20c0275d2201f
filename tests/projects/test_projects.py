"""Projects: inventories, requirements, the chain, and who sees what."""

import hashlib
import json
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import openpyxl
import pytest
import yaml
from pydantic import SecretStr
from support.issuer import issuer
from support.parts import build_conductor
from support.processes import ROOT, Deployment, keys_of, shared_file

import dd_agents
from dd_harness.base.errors import Refused
from dd_harness.cli.init import write_starter
from dd_harness.domain.principal import Principal
from dd_harness.domain.request import Request
from dd_harness.projects import service
from dd_harness.projects.service import Projects
from dd_harness.projects.storage import DirectoryShelf
from dd_harness.settings import Settings, open_projects

ZENODO, DRYAD, PANGAEA = "r3d100010468", "r3d100000044", "r3d100010134"
SUM = hashlib.sha256(b"x").hexdigest()
ME = Principal("urn:example:researcher", "Example researcher")


@pytest.fixture
def cli(cli):
    return lambda *arguments, group="project": cli(group, *arguments)


@pytest.fixture(
    scope="module", params=["directory", pytest.param("database", marks=pytest.mark.full)]
)
def shelf(request):
    """The setting that says where projects are kept."""
    if request.param == "directory":
        return {"projects_dir": "projects"}
    url = request.getfixturevalue("postgres").new_database()
    return {"database_url": url, "keys_dir": str(keys_of(url))}


about_files = pytest.mark.parametrize("shelf", ["directory"], indirect=True)


@pytest.fixture
def home(tmp_path, monkeypatch, shelf):
    write_starter(tmp_path / "home")
    config = tmp_path / "home/harness.yaml"
    config.write_text(config.read_text().replace("projects_dir: projects", yaml.safe_dump(shelf)))
    monkeypatch.setenv("DD_CONFIG", str(config))
    return tmp_path / "home"


@pytest.fixture
def project(cli, home):
    id = cli("create", "Penguins").out.strip()

    def run(verb, *arguments):
        return cli(verb, id, *arguments)

    def data(verb, *arguments):
        done = run(verb, *arguments, "--json")
        assert done.code == 0, done.err
        return (
            [*map(json.loads, done.out.splitlines())] if verb == "files" else json.loads(done.out)
        )

    def missing(level="required"):
        gaps = data("show")["missing"]
        return {(g["kind"], g["name"]): g["cause"] for g in gaps if g["level"] == level}

    folder = home / "projects" / id
    log = folder / "events/000000000001.jsonl"
    return SimpleNamespace(id=id, run=run, data=data, missing=missing, folder=folder, log=log)


def without_remote_agents(home):
    (home / "agents.yaml").write_text("agents: []")
    config = home / "harness.yaml"
    config.write_text(config.read_text().replace("workflows: workflows", ""))


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def test_a_real_dataset_has_its_sizes_hashes_and_columns(project):
    folder = shared_file("penguins")
    project.data("add-inventory", folder)
    for item, path in zip(project.data("files"), sorted(folder.iterdir()), strict=True):
        content = path.read_bytes()
        assert item == {
            "path": path.name,
            "size": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
            "media_type": "text/csv",
            "columns": content.decode().splitlines()[0].split(","),
        }


@about_files
def test_links_pipes_and_loops_are_reported_and_not_followed(project, tmp_path, monkeypatch):
    folder = folder_of(tmp_path / "data", {"sub/a.txt": b"x", "skip.tmp": b"", ".git/HEAD": b""})
    folder_of(tmp_path / "data-private", {"secret": b"no"})
    links = {"out": "../data-private/secret", "outer": "..", "loop": "loop", "gone": "nothing"}
    for name, target in (links | {"sub/up": "..", "in": "sub/a.txt", "to-pipe": "pipe"}).items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    monkeypatch.chdir(folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    done = project.run("add-inventory", ".", "--exclude", "*.tmp", "--exclude", ".git")
    found = {item["path"]: item.get("sha256") or item["unread"] for item in project.data("files")}
    assert found.pop("in") == found.pop("sub/a.txt") == SUM
    assert found.keys() == {*links, "sub/up", "pipe", "to-pipe", "socket"}
    assert found["out"] == found["outer"] == "is a link out of the folder"
    assert all(f"{path}: {why}" in done.err for path, why in found.items())
    assert "8 of its entries could not be read" in project.missing("recommended").values()


def test_odd_names_are_kept_apart_and_stay_text(project, tmp_path):
    names = ["a\nb", "\x1b[2J[red]", "é", "e\u0301", os.fsdecode(b"\xff"), "\\xff", " ", "-"]
    project.data("add-inventory", folder_of(tmp_path / "data", dict.fromkeys(names, b"x")))
    listed = project.data("files")
    found = [(item["path"], item.get("escaped", False)) for item in listed]
    assert sorted(found) == sorted((n, False) if n != names[4] else ("\\xff", True) for n in names)
    printed = project.run("files").out
    assert (len(printed.splitlines()), "\x1b" in printed) == (len(names), False)
    (tmp_path / "list.jsonl").write_text(project.run("files", "--json").out)
    project.data("add-inventory", tmp_path / "list.jsonl", "--replace")
    assert project.data("files") == listed


@about_files
def test_tables_give_their_columns_however_they_were_saved(project, tmp_path):
    table = "Année;Masse\r\n" + "2007;3,5\r\n" * 200
    files = {f"{name}.csv": table.encode(name) for name in ("utf-16", "utf-16-be", "cp1252")}
    files["large.CSV"] = (table + "2008;4\n" * 300_000).encode("utf-8-sig")
    files["no-rows.csv"] = "Année,Masse".encode()
    files["tabs.tsv"] = "Année\tMasse\r1\t2".encode()
    folder = folder_of(tmp_path / "data", files | {"bad.csv": b"\0\0\0\0", "bad.xlsx": b"no"})
    book = openpyxl.Workbook()
    for row in (["Weights"], ["Année", "Masse"], [2007, 3.5]):
        book.active.append(row)
    book.create_sheet("Notes").append(["by", "me"])
    book.save(folder / "book.xlsx")
    project.data("add-inventory", folder)
    for item in project.data("files"):
        if item["path"].startswith("bad"):
            assert item["note"].startswith("no columns: ")
        else:
            assert item.get("columns") == ["Année", "Masse"], item


@about_files
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"path,size,sha256\né.csv,1234,{SUM}\n"),
        ("a.csv", f"\ufeffMy files\r\nFile Name;Bytes;SHA-256\r\né.csv;1.234;{SUM.upper()}\r\n"),
        ("a.tsv", f"Checksum\tFile\tSize (bytes)\nsha256:{SUM}\té.csv\t1,234\n"),
        ("a.json", json.dumps({"files": [{"Path": "é.csv", "size": 1234.0, "sha256": SUM}]})),
        ("a.json", json.dumps({"é.csv": {"size": "1234", "sha256": SUM}})),
        ("a.jsonl", json.dumps({"path": "é.csv", "size": 1234, "sha256": SUM})),
        ("a.xlsx", None),
    ],
)
def test_an_inventory_file_reads_alike_in_every_form(project, tmp_path, name, text):
    if text:
        (tmp_path / name).write_text(text)
    else:
        book = openpyxl.Workbook()
        for row in (["Path", "Size", "SHA256"], ["é.csv", 1234, SUM]):
            book.active.append(row)
        book.active["B2"].number_format = "#,##0"
        book.save(tmp_path / name)
    project.data("add-inventory", tmp_path / name)
    wanted = {"path": "é.csv", "size": 1234, "sha256": SUM, "media_type": "text/csv"}
    assert project.data("files") == [wanted]


@about_files
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("species,mass\nAdelie,3\n", "give their folder"),
        ("path,size\na,12 kB\n", ":2: the size is '12 kB'"),
        ("path,size\na,-1\n", ":2: the size is '-1'"),
        ("path,size\na,\n", ":2: size is missing"),
        ("path,size\na,1\na,2\n", ":3: 'a' is also on line 2"),
        (f"path,size,checksum\na,1,{SUM[:32]}\n", "is not a SHA-256"),
        ("path,size\n", "holds no file"),
    ],
)
def test_a_wrong_inventory_file_is_named_and_adds_nothing(project, tmp_path, text, said):
    (tmp_path / "a.csv").write_text(text)
    done = project.run("add-inventory", tmp_path / "a.csv")
    assert (done.code, said in done.err) == (2, True), done.err
    assert len(project.data("events")["events"]) == 1


def test_show_names_each_kind_of_gap_until_it_is_closed(project, tmp_path):
    assert project.missing().keys() == {("step", "inventory"), ("step", "repository")}
    rows = "".join(f"f{n}.csv,1\n" for n in range(100))
    (tmp_path / "a.csv").write_text(f"path,size\nold/A.RAR,{3 * 10**12}\nREADME.md,0\n{rows}")
    project.data("add-inventory", tmp_path / "a.csv")
    project.data("choose-repository", "--re3data", DRYAD)
    project.data("describe", "License=cc-by-4.0", "keywords=birds", "author=Ada", "abstract=Mass")
    assert project.missing() == {
        ("field", "subject"): "has 1 of 3 values",
        ("field", "research_domain"): "is not given",
        ("licence", "licence"): "is CC-BY-4.0, not CC0-1.0",
        ("document", "readme"): "no file with content is named readme*",
        ("format", "rar"): "old/A.RAR",
        ("size", "files"): "102 is over 100",
        ("size", "total_bytes"): "3,000,000,000,100 is over 2,000,000,000,000",
    }
    assert project.missing("recommended")["size", "file_bytes"] == "over 10 GB each: old/A.RAR"
    (tmp_path / "a.csv").write_text(f"path,size\nREADME.md,9\n{rows[9:]}")
    assert "replaces" in project.run("add-inventory", tmp_path / "a.csv").out
    subjects = [f"subject={word}" for word in "abc"]
    project.data("describe", "licence=CC0-1.0", "ResearchDomain=Biology", *subjects)
    assert project.data("show")["ready"]
    project.data("describe", "creator=")
    assert project.missing().keys() == {("field", "creator")}


def test_a_choice_records_its_sets_and_outlives_their_editing(project, home):
    chosen = project.data("choose-repository", "--re3data", ZENODO)["data"]
    names = ["standards/datacite.yaml", f"overrides/{ZENODO}.yaml"]
    sets = {name: (home / "repositories" / name).read_bytes() for name in names}
    assert chosen["sets"] == {name: hashlib.sha256(sets[name]).hexdigest() for name in names}
    before = project.missing()
    (home / "repositories" / names[1]).write_text("name: Z\nfields:\n  title: {level: required}\n")
    assert project.missing() == before
    assert (
        ":3: fields.title.page is missing"
        in project.run("choose-repository", "--re3data", ZENODO).err
    )


def test_a_repository_without_overrides_gets_datacite(project):
    project.data("choose-repository", "--re3data", PANGAEA)
    fields = {name for kind, name in project.missing() if kind == "field"}
    assert fields == {"identifier", "creator", "publisher", "publication_year", "resource_type"}


def test_the_manuals_requirement_set_works_with_a_list_of_the_only_formats(project, home, tmp_path):
    example = (ROOT / "docs/projects.md").read_text().split("```yaml")[1].partition("```")[0]
    only = example.replace('avoid: ["*.xls", "*.xlsx"]', 'only: ["*.csv"]')
    (home / f"repositories/overrides/{PANGAEA}.yaml").write_text(only)
    project.data("add-inventory", folder_of(tmp_path / "data", {"a.csv": b"", "b.sav": b""}))
    project.data("choose-repository", "--re3data", PANGAEA)
    assert project.missing("recommended")["format", "excel"] == "b.sav"
    assert {("document", "readme"), ("field", "subject")} < project.missing().keys()
    assert ("field", "publisher") not in project.missing()


def test_another_tenants_source_resolves_nothing(project, home):
    pins = home / "sources.yaml"
    pins.write_text(pins.read_text() + "    tenants: [other]\n")
    for asked in (ZENODO, "zenodo"):
        assert "pin a copy that does" in project.run("choose-repository", "--re3data", asked).err


def test_every_shipped_override_is_pinned_and_loads(project):
    for path in (ROOT / "repositories/overrides").iterdir():
        chosen = project.data("choose-repository", "--re3data", path.stem)["data"]
        assert f"overrides/{path.name}" in chosen["sets"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["choose-repository", "--re3data", "zenodo"], f"did you mean {ZENODO} (Zenodo)?"),
        (["choose-repository", "--re3data", "MIT"], "no pinned source holds"),
        (["describe", "licence=open"], "is not an SPDX id"),
        (["describe", "creator"], "has no ="),
        (["describe", "a/b=c"], "a field's name"),
        (["describe", os.fsdecode(b"title=\xff")], "title"),
        (["add-inventory", "no-such-folder"], "cannot be read"),
    ],
)
def test_a_mistake_is_one_line(project, arguments, said):
    done = project.run(*arguments)
    assert (done.code, said in done.err, done.err.count("\n")) == (2, True, 1), done.err


@about_files
def test_the_whole_registry_can_be_pinned_and_agrees_with_the_sample(cli, project, home):
    assert project.run("choose-repository", "--re3data", "r3d100010371").code == 2
    pin = ("--ref", "re3data:2024-05", "--id-field", "id", "--id-pattern", r"r3d\d{9}")
    assert cli("add", shared_file("re3data/repositories.xml"), *pin, group="source").code == 0
    sample = map(json.loads, (ROOT / "data/repositories.jsonl").read_text().splitlines())
    for record in [*sample, {"id": "r3d100010371", "name": "ZACAT"}]:
        chosen = project.data("choose-repository", "--re3data", record["id"])["data"]
        assert (chosen["name"], chosen["snapshot_ref"]) == (record["name"], "re3data:2024-05")
    full = shared_file(f"re3data/{ZENODO}.xml")
    cli("add", full, "--ref", "full", "--id-field", "id", group="source")
    chosen = project.data("choose-repository", "--re3data", ZENODO)["data"]
    assert (chosen["name"], chosen["snapshot_ref"]) == ("Zenodo", "full")


def test_the_sample_withholds_no_answer_about_other_repositories():
    pins = yaml.safe_load((ROOT / "sources.yaml").read_text())["sources"]
    assert ["id_pattern" in pin for pin in pins if "re3data" in pin["snapshot_refs"][0]] == [False]


async def test_any_changed_byte_is_found(tmp_path):
    projects = Projects(DirectoryShelf(tmp_path))
    id = projects.create(ME, service.NewProject(title="T"))["id"]
    projects.add_inventory(ME, id, service.NewInventory(name="n", files=[{"path": "a", "size": 1}]))

    async def holds():
        try:
            return (await projects.history(ME, id, service.KeptHead(), None))["verified"]
        except Refused as refused:
            assert refused.damage
            return False

    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        for at in range(len(whole)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            assert not await holds(), (path, at)
        path.write_bytes(whole)
    assert await holds()


@about_files
def test_a_damaged_project_is_a_finding_and_takes_no_writes(project):
    project.data("describe", "creator=Ada")
    whole = project.log.read_bytes()
    for old, event in ((b"Ada", 2), (b"Penguins", 1)):
        project.log.write_bytes(damaged := whole.replace(old, old.upper()))
        done = project.run("events")
        assert (done.code, f"✗ event {event}: the body does not match" in done.out) == (1, True)
        assert project.run("describe", "creator=Bo").code == project.run("show").code == 2
        assert project.log.read_bytes() == damaged


@about_files
def test_the_command_lists_the_events_of_every_page(project, monkeypatch):
    project.data("describe", "creator=Ada")
    whole = project.data("events")
    monkeypatch.setattr("dd_harness.base.room.MAX_PAGE_BYTES", 10)
    assert project.data("events") == whole and len(whole["events"]) == 2


@about_files
def test_a_torn_event_is_set_aside_and_a_cut_one_is_missed_by_a_kept_head(project):
    head = project.data("describe", "creator=Ada")["hash"]
    project.log.write_bytes(cut := project.log.read_bytes()[:-20])
    assert "event 2 was cut short" in project.run("events").out
    project.data("describe", "creator=Bo")
    assert next((project.folder / "torn").iterdir()).read_bytes() == cut.splitlines()[1]
    assert (project.run("events").code, project.run("events", "--head", head).code) == (0, 1)


def test_a_project_that_version_1_wrote_opens_whole_and_goes_on(cli, home, shelf):
    """The fixture is never written again: every later version must open it as it is."""
    shutil.copytree(ROOT / "tests/fixtures/v1/projects", home / "projects", dirs_exist_ok=True)
    if url := shelf.get("database_url"):
        from dd_harness.ledger.postgres.database import Database
        from dd_harness.projects.postgres import move_projects

        assert cli("list").code == 0  # makes the tables
        assert move_projects(home / "projects", Database(SecretStr(url))) == 1
        shutil.rmtree(home / "projects")
    id = "01a2adb2-6bf1-7e42-b270-2d6baf038bdc"
    head = "b8b73a08d2b8f50d3869ed84c2d0e4c52efe106045d33177eba537888550da3b"
    shown = json.loads(cli("show", id, "--json").out)
    assert (shown["title"], shown["head"]) == ("Tide heights at Sainte-Hélène", head)
    assert (shown["fields"]["subject"], shown["repository"]["name"]) == (
        ["tides", "coast"],
        "Zenodo",
    )
    assert shown["ready"] and "geo_location" in [gap["name"] for gap in shown["missing"]]
    files = [json.loads(line) for line in cli("files", id, "--json").out.splitlines()]
    assert [(file["path"], file.get("columns")) for file in files] == [
        ("README.md", None),
        ("raw/heights.csv", ["date", "height_m"]),
    ]
    assert cli("describe", id, "language=en").code == 0
    history = json.loads(cli("events", id, "--head", head, "--json").out)
    assert (history["verified"], len(history["events"])) == (True, 5)


async def test_agents_get_the_summary_and_the_ledger_shows_a_cut_chain(home, shelf):
    without_remote_agents(home)
    projects = open_projects(Settings.from_env())
    id = projects.create(ME, service.NewProject(title="Penguins"))["id"]
    projects.describe(ME, id, service.NewFields(fields={"creator": "Ada", "year": 2020}), None)
    asked = {"schema_class": "DatasetDescription", "description": "word " * 20}
    async with build_conductor(Settings.from_env(), [dd_agents.description_checker]) as harness:
        seen = await harness.invoke(Request("description-checker", asked, project=id))
        assert [gap["field"] for gap in seen.envelope.payload["gaps"]] == ["licence", "keywords"]
        assert ME.id not in json.dumps(await projects.summary_for(ME, id))
        await harness.invoke(Request("description-checker", asked))
        await harness.invoke(Request("description-checker", asked | {"title": 1}, project=id))
        runs = (await projects.show(ME, id, harness.parts.store))["runs"]
        assert [run["status"] for run in runs] == ["failed", "succeeded"]
        with pytest.raises(Refused, match="no project"):
            await harness.invoke(
                Request("description-checker", asked, project=id), Principal("b", "b")
            )

        if url := shelf.get("database_url"):
            from support.postgres import sql

            sql(url, "DELETE FROM dd_project_events WHERE project = %s AND seq > 1", [id])
        else:
            (log,) = (home / "projects").rglob("*.jsonl")
            log.write_bytes(log.read_bytes().splitlines(keepends=True)[0])
        history = await projects.history(ME, id, service.KeptHead(), harness.parts.store)
        assert any(f"run {seen.id} saw" in finding for finding in history["findings"])


async def test_the_depositor_abstains_from_a_project_that_is_not_ready(home, monkeypatch):
    monkeypatch.setenv("DEPOSITS_DIR", str(home / "deposits"))
    without_remote_agents(home)
    profile = "profile_id: p\nversion: 1\nagents: {depositor: deposit}"
    (home / "profiles/default.yaml").write_text(profile)
    id = open_projects(Settings.from_env()).create(ME, service.NewProject(title="T"))["id"]
    async with build_conductor(Settings.from_env(), [dd_agents.depositor]) as harness:
        seen = await harness.invoke(Request("depositor", {"schema_class": "Deposit"}, project=id))
    assert seen.envelope.outcome.statement.endswith("See to: inventory, repository.")
    assert not (home / "deposits").exists()


@pytest.fixture(scope="module")
def served(tmp_path_factory, shelf):
    with issuer() as idp:
        settings = idp.settings | {"oidc_roles_claim": "roles", "oidc_tenant_claim": "org"}
        deployment = Deployment(
            tmp_path_factory.mktemp("served"),
            sources={"re3data:test": [{"id": ZENODO, "name": "Zenodo"}]},
            repositories_dir=str(ROOT / "repositories"),
            **settings | shelf,
        )
        with deployment, httpx.Client(base_url=deployment.url, timeout=60) as client:

            def ask(path, body=None, who="ada", org="a", roles=()):
                headers = idp.headers(who, org=org, roles=list(roles))
                return client.request("POST" if body else "GET", path, json=body, headers=headers)

            deployment.ask, deployment.token = ask, idp.token("ada", org="a")
            yield deployment


def test_a_project_is_its_creators_and_its_tenants(served):
    id = served.ask("/projects", {"title": "T"}).json()["id"]
    files = [{"path": "/etc/hostname", "size": 1}]
    part = served.ask(f"/projects/{id}/parts", {"files": files}).json()["sha256"]
    routes = [
        ("", None),
        ("/events", None),
        (f"/parts/{part}", None),
        ("/fields", {"fields": {"creator": "Ada"}}),
        ("/parts", {"files": files}),
        ("/inventories", {"name": "n", "parts": [part]}),
        ("/repository", {"re3data": ZENODO}),
    ]
    for caller, reads, writes in [
        ({}, 200, 200),
        ({"who": "sam", "roles": ["steward"]}, 200, 403),
        ({"who": "aud", "roles": ["auditor"]}, 200, 403),
        ({"who": "bob", "roles": ["admin"]}, 404, 404),
        ({"who": "sam", "roles": ["steward"], "org": "b"}, 404, 404),
        ({"org": "b"}, 404, 404),
    ]:
        for path, body in routes:
            reply = served.ask(f"/projects/{id}{path}", body, **caller)
            assert reply.status_code == (writes if body else reads), (caller, path, reply.text)
        listed = [row["id"] for row in served.ask("/projects", **caller).json()["items"]]
        assert (id in listed) == (reads == 200)
    service.ProjectState.model_validate(served.ask(f"/projects/{id}").json())
    service.ProjectHistory.model_validate(served.ask(f"/projects/{id}/events").json())
    (kept,) = served.ask(f"/projects/{id}/parts/{part}").json()["files"]
    assert kept == files[0] | {"media_type": "application/octet-stream"}


def test_an_inventory_must_name_parts_that_were_sent_once(served):
    path = "/projects/" + served.ask("/projects", {"title": "T"}).json()["id"]
    other = served.ask(f"{path}/repository", {"re3data": ZENODO}).json()["blobs"][0]
    part = served.ask(f"{path}/parts", {"files": [{"path": "a", "size": 1}]}).json()["sha256"]
    for parts in ([SUM], [other], [part, part], ["../events"], []):
        assert served.ask(f"{path}/inventories", {"name": "n", "parts": parts}).status_code == 400


def test_projects_are_paged_newest_first(served):
    made = [served.ask("/projects", {"title": "T"}, who="pat").json()["id"] for _ in range(3)]
    first = served.ask("/projects?limit=2", who="pat").json()
    second = served.ask(f"/projects?limit=2&cursor={first['next']}", who="pat").json()
    assert [row["id"] for row in first["items"] + second["items"]] == sorted(made)[::-1]
    assert second["next"] is None


def test_the_commands_work_through_a_server_past_its_body_cap(served, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("DD_TOKEN", served.token)
    url = ("--url", served.url)
    id = cli("create", "Large", *url).out.strip()
    rows = "".join(f"{'deep/' * 400}{n},1\n" for n in range(2500))
    (tmp_path / "a.csv").write_text(f"path,size\n{rows}")
    assert len(rows) > Settings().max_body_bytes
    assert "2,500 files" in cli("add-inventory", id, tmp_path / "a.csv", *url).out
    assert "Zenodo" in cli("choose-repository", id, "--re3data", ZENODO, *url).out
    assert "Ada" in cli("describe", id, "creator=Ada", *url).out
    assert "2,500 is over 100" in cli("show", id, *url).out
    for command in (["show", id], ["events", id], ["files", id], ["list"]):
        there, here = cli(*command, *url), cli(*command, "--config", served.config)
        assert (there.code, there.out) == (0, here.out)
    assert cli("show", "", *url).code == 2


def test_a_command_and_a_server_write_at_once(served):
    made = served.ask("/projects", {"title": "T"}).json()
    ada = Principal(made["owner"]["principal_id"], "Ada", tenant="a")
    projects, id = open_projects(Settings.from_env(config=served.config)), made["id"]

    def write(n):
        fields = {"fields": {f"f{n}": "x"}}
        if n % 2:
            served.ask(f"/projects/{id}/fields", fields).raise_for_status()
        else:
            projects.describe(ada, id, service.NewFields(**fields), None)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(60)))
    assert served.ask(f"/projects/{id}/events").json()["verified"]
    assert len(served.ask(f"/projects/{id}").json()["fields"]) == 61
