"""`dd-harness source`, as a process."""

import contextlib
import json
import os
import pty
import subprocess

import pytest
from support.issuer import issuer
from support.processes import COMMAND, Deployment, command, environment

from dd_harness.domain.request import Request
from dd_harness.testing import ScriptedAgent, make_conductor
from dd_sdk.hashing import content_hash

OLD = "Code;Name\nkept;Université\nedited;Before\ngone;Old\nalso-gone;\x1b[2JOld\n"
NEW = "code,name\nkept,Université\nedited,After\nfresh,New\n"


def source(folder, *arguments):
    variables = {"DD_SOURCES_CONFIG": "sources.yaml", "DD_RUNS_DIR": "runs"}
    return command("source", *arguments, cwd=folder, **variables)


def as_json(folder, *arguments):
    done = source(folder, *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployment")
    (folder / "old.csv").write_text(OLD)
    (folder / "new.csv").write_text(NEW)
    about = ["--licence", "CC0-1.0", "--date", "2020-01-01", "--max-age-days", "30"]
    added = source(folder, "add", "old.csv", "--ref", "r:1", "--id-field", "code", *about)
    assert "Pinned 4 records as r:1" in added.stdout, added.stderr
    assert as_json(folder, "update", "r:1", "new.csv", "--ref", "r:2")["records"] == 3
    return folder


def test_an_update_stands_beside_the_old_version_with_its_settings(folder):
    old, new = as_json(folder, "list")["items"]
    assert (old["snapshot_ref"], old["records"], old["origin"]) == ("r:1", 4, "old.csv")
    assert (new["id_field"], new["licence"], new["origin"]) == ("code", "CC0-1.0", "new.csv")
    assert "is stale" in old["stale"]
    assert new["stale"] is None


def test_a_hit_has_its_version_and_hash(folder):
    record = {"code": "kept", "name": "Université"}
    cited = {"source_id": "kept", "snapshot_ref": "r:2", "content_hash": content_hash(record)}
    assert as_json(folder, "search", "r:2", "universite") == {
        "results": [cited | {"content": record}]
    }


def test_a_record_cannot_drive_the_terminal(folder):
    assert "\\x1b[2JOld" in source(folder, "search", "r:1", "also-gone").stdout


def test_show_exits_1_for_a_missing_record_and_2_for_a_missing_ref(folder):
    record, ref = source(folder, "show", "r:2", "gone"), source(folder, "show", "r:3")
    assert (record.returncode, ref.returncode) == (1, 2)
    assert "it has r:1, r:2" in ref.stderr


def test_a_server_s_sources_read_as_the_files_do(folder, tmp_path, cli):
    def both(*arguments):
        here = cli("source", *arguments, DD_SOURCES_CONFIG=folder / "sources.yaml")
        there = cli("source", *arguments, "--url", served.url, DD_TOKEN=token)
        assert here.code == there.code, there.err
        return here, there

    with issuer() as provider:
        token = provider.token("audrey", roles=["auditor"])
        served = Deployment(tmp_path, **provider.settings)
        served.start(DD_SOURCES_CONFIG=folder / "sources.yaml")
        try:
            for arguments in (
                ("list",),
                ("show", "r:2", "kept"),
                ("show", "r:2", "universite"),
                ("show", "r:2", ""),
                ("search", "r:1", "old"),
                ("search", "r:1", "old", "--limit", "1", "--json"),
                ("search", "r:1", ""),
            ):
                here, there = both(*arguments)
                assert here == there
            here, there = (json.loads(done.out) for done in both("show", "r:1", "--json"))
            assert there["records"] == 4 and there.items() <= here.items()
            for limit in ("1", "9"):
                here, there = both("diff", "r:1", "r:2", "--limit", limit)
                assert here.out.splitlines()[:-1] == there.out.splitlines()[:-1]
                assert "names no runs" in there.out
            for arguments in (("show", "r/3"), ("search", "r/3", "x"), ("diff", "r:1", "r/3")):
                assert "no source is pinned as 'r/3'" in both(*arguments)[1].err
            assert cli("source", "search", "r:1", "\udcff", "--url", served.url).code == 2
            outsider = cli("source", "list", "--url", served.url, DD_TOKEN=provider.token("rita"))
            assert (outsider.code, "403" in outsider.err) == (2, True)
        finally:
            served.stop()


def citing(ref, code, name):
    record = {"code": code, "name": name}
    cited = {"source_id": code, "content_hash": content_hash(record)}
    moment = "2024-05-21T12:00:00Z"
    result = {
        "outcome": {"status": "succeeded"},
        "payload": {"schema_class": "Answer", "grounded_on": [cited]},
        "evidence": [cited | {"snapshot_ref": ref, "content": record}],
    }
    span = {"name": "retrieval", "start": moment, "end": moment, "attributes": cited}
    return {"result": result, "spans": [span]}


async def test_diff_names_the_runs_that_cited_the_old_records_while_the_ledger_is_locked(folder):
    answers = [
        citing("r:1", "edited", "Before"),
        citing("r:2", "edited", "After"),
        citing("r:1", "gone", "Old"),
        citing("r:1", "kept", "Université"),
    ]
    agent = ScriptedAgent("advisor", *answers, grounding_mode="retrieval")
    async with make_conductor(folder / "runs", agent, sources=folder / "sources.yaml") as conductor:
        request = Request("advisor", {"schema_class": "Question"})
        runs = [await conductor.invoke(request) for _ in answers]
        assert {run.envelope.outcome.status for run in runs} == {"succeeded"}
        report = as_json(folder, "diff", "r:1", "r:2")
        text = source(folder, "diff", "r:1", "r:2", "--limit", "0").stdout
    assert report["counts"] == {"added": 1, "removed": 2, "changed": 1, "unchanged": 1}
    cited = {
        (kind, entry["source_id"]): [run["invocation_id"] for run in entry["runs"]]
        for kind in ("added", "removed", "changed")
        for entry in report[kind]
    }
    assert cited == {
        ("added", "fresh"): [],
        ("removed", "also-gone"): [],
        ("removed", "gone"): [runs[2].id],
        ("changed", "edited"): [runs[0].id],
    }
    assert report["changed"][0]["fields"] == ["name"]
    assert [run.id in text for run in runs] == [True, False, True, False]
    assert "also-gone" not in text


def test_a_terminal_shows_progress_and_a_pipe_can_be_imported(tmp_path):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "source", "add", "/dev/stdin", "--ref", "piped", "--id-field", "code"],
        env=environment(DD_SOURCES_CONFIG=tmp_path / "sources.yaml", TERM="xterm"),
        stdin=subprocess.PIPE,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    with process.stdin:
        process.stdin.write(NEW.encode())
    shown = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while block := terminal.read(4096):
            shown += block
    assert process.wait() == 0, shown
    assert b"Reading" in shown
    assert b"Pinned 3 records" in shown
