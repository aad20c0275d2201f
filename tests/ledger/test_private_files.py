"""Nothing under the runs directory, and no project, is open to group or others."""

import os
import shutil
from pathlib import Path

import pytest
from support.issuer import issuer
from support.ledgers import segment_files, store_on
from support.releasing import Releasing, atlas, records

from dd_harness.projects.storage import DirectoryShelf

V1 = Path(__file__).parents[1] / "fixtures" / "v1"


@pytest.fixture(autouse=True)
def no_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(*paths):
    inside = (inner for path in paths for inner in (path, *path.rglob("*")))
    return [path for path in inside if path.stat().st_mode & 0o077]


def opened_copy(folder, to):
    shutil.copytree(folder, to)
    for path in (to, *to.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return to


async def test_what_a_harness_writes_is_private_whatever_the_umask(tmp_path):
    with issuer() as provider:
        tenants = {"oidc_tenant_claim": "org", "release_tenant": "north"}
        deployment = Releasing(tmp_path, provider, write_crate=True, **tenants)
        runs = deployment.runs
        await store_on(runs).close()
        with segment_files(runs)[-1].open("ab") as file:
            file.write(b'{"hash":"12')
        (runs / "index.sqlite").write_bytes(b"rubbish" * 999)
        async with deployment.running(atlas) as people:
            deployment.pin(records("Canberra"))
            await people.release()
            await people.ask("Australia")
            assert open_to_others(*runs.glob("index.sqlite-wal"), runs / "index.sqlite-shm") == []
    made = {"cache", "crates", "released", "torn", "ledger", "lock", "keys", "checkpoint.jws"}
    assert made <= {path.name for path in runs.iterdir()}
    assert open_to_others(runs) == []


async def test_a_directory_of_an_earlier_release_is_closed_on_start(tmp_path):
    runs = opened_copy(V1 / "deployment" / "runs", tmp_path / "runs")
    (crate := runs / "crates/2026-01-01/0000/a.zip").parent.mkdir(parents=True)
    crate.touch()
    (runs / "index.sqlite").touch()
    runs.chmod(0o700)
    await store_on(runs).close()
    assert open_to_others(runs) == []


async def test_files_of_other_uses_keep_their_rights(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (notes := shared / "notes.txt").touch()
    (shared / "cache").mkdir()
    (shared / "cache/link").symlink_to(notes)
    await store_on(shared).close()
    assert set(open_to_others(shared)) == {shared, notes, shared / "cache/link"}


def test_projects_old_and_new_are_private(tmp_path):
    (old,) = {path.parent.parent for path in (V1 / "projects").rglob("events")}
    shelf = DirectoryShelf(opened_copy(old, tmp_path / "old"))
    assert open_to_others(*(shelf.directory / name for name in shelf.ids())) == []
    shelf = DirectoryShelf(tmp_path / "new/projects")
    shelf.append("p", lambda _: b"torn")
    shelf.append("p", lambda _: b"line\n")
    shelf.put("p", "0" * 64, b"blob")
    assert open_to_others(tmp_path / "new") == []
