import asyncio
import hashlib
import io
import json
import os
import socket
import threading
import zipfile
from dataclasses import replace
from urllib.parse import unquote

import jwt
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st
from rocrate.rocrate import ROCrate
from support.parts import build_conductor
from support.processes import Deployment, shared_file
from support.stored_runs import RECORDS, SECRET, agents, asking, conductor_on

from dd_harness.base.errors import HarnessError, Refused
from dd_harness.domain.principal import Principal
from dd_harness.ledger import erasure
from dd_harness.ledger.crates import CrateWriter, unpack, zipped
from dd_harness.ledger.record import Record
from dd_harness.ledger.runs_directory import crate_path
from dd_harness.ledger.view import owner_of
from dd_harness.settings import Settings
from dd_harness.testing import TEST_PRINCIPAL

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:rdflib")

ADA = Principal("https://orcid.org/0000-0002-1825-0097", "Ada", assurance="authenticated")
AUDITOR = Principal("urn:test:auditor", "Auditor", roles=frozenset({"auditor"}))
CALLERS = {
    "honest": ADA,
    "careless": ADA,
    "barred": Principal("data steward <desk 3>", 'The "desk"', "accountable_role"),
    "depositor": Principal("envelope.json", "Zoë"),
    "plain": Principal("_:nightly job", "Nightly job", "service"),
}


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    async def run():
        async with conductor_on(tmp_path_factory.mktemp("runs")) as conductor:
            return {a: await conductor.invoke(asking(a), who) for a, who in CALLERS.items()}

    return asyncio.run(run())


def opened(crate):
    with zipfile.ZipFile(io.BytesIO(crate)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def graph(crate):
    return json.loads(opened(crate)["ro-crate-metadata.json"])["@graph"]


def action_of(crate):
    return next(entity for entity in graph(crate) if entity["@type"] == "CreateAction")


@pytest.fixture
def validate(monkeypatch, tmp_path):
    """roc-validator, with its two contexts answered from files and no network at all."""
    from rocrate_validator import models, services

    contexts = {
        "https://w3id.org/ro/crate/1.1/context": shared_file("ro-crate/ro-crate-1.1.jsonld"),
        "https://w3id.org/ro/terms/workflow-run/context": shared_file(
            "ro-crate/workflow-run.jsonld"
        ),
    }

    def send(adapter, request, **options):
        response = requests.Response()
        response.url, response.request = request.url, request
        response.status_code = 200 if request.url in contexts else 404
        response.headers["Content-Type"] = "application/ld+json"
        response.raw = io.BytesIO(contexts[request.url].read_bytes() if response.ok else b"")
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_: pytest.fail(f"looked up {host}"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def issues(folder):
        wanted = models.ValidationSettings(
            rocrate_uri=folder, profile_identifier="process-run-crate-0.5", no_cache=True
        )
        result = services.validate(wanted)
        found = [issue.message for issue in result.get_issues()]
        assert result.passed() == (not found)
        return found

    return issues


@pytest.mark.parametrize("agent", CALLERS)
def test_the_validator_accepts_the_crate(views, validate, tmp_path, agent):
    unpack(zipped(views[agent]), tmp_path / "crate")
    assert validate(tmp_path / "crate") == []


def test_the_validator_refuses_a_crate_that_names_no_agent(views, validate, tmp_path):
    unpack(zipped(views["honest"]), tmp_path / "crate")
    metadata = tmp_path / "crate" / "ro-crate-metadata.json"
    metadata.write_text(metadata.read_text().replace('"instrument"', '"location"'))
    assert any("instrument" in issue for issue in validate(tmp_path / "crate"))


@pytest.mark.parametrize(
    ("agent", "status", "error"),
    [
        ("honest", "Completed", ""),
        ("plain", "Completed", ""),
        ("careless", "Failed", "grounding-violation"),
        ("barred", "Failed", "agent-not-permitted"),
        ("depositor", "Potential", ""),
    ],
)
def test_rocrate_reads_who_asked_and_how_it_ended(views, tmp_path, agent, status, error):
    unpack(zipped(views[agent]), tmp_path)
    (action,) = ROCrate(tmp_path).get_by_type("CreateAction")
    assert action["actionStatus"] == f"http://schema.org/{status}ActionStatus"
    assert action.get("error", "").partition(":")[0] == error
    assert ("endTime" in action) == (status != "Potential")
    assert action["agent"]["identifier"] == CALLERS[agent].id
    assert action["agent"]["name"] == CALLERS[agent].name
    assert action["instrument"]["name"] == agent
    for file in (action["object"][0], *action["result"], action["subjectOf"]):
        assert file["sha256"] == hashlib.sha256(file.source.read_bytes()).hexdigest()


def test_a_crate_names_version_profile_input_output_sources_and_trace(views, tmp_path):
    seen = views["honest"]
    unpack(zipped(seen), tmp_path)
    (action,) = ROCrate(tmp_path).get_by_type("CreateAction")
    request, profile, *cited = action["object"]
    assert action["agent"].id == ADA.id
    assert action["instrument"]["softwareVersion"] == "1.0.0"
    assert (profile["name"], profile["sha256"]) == ("profile:test@v1", seen.envelope.policy_digest)
    assert json.loads(request.source.read_bytes())["input"] == asking("honest").input
    assert json.loads(action["result"][0].source.read_bytes()) == seen.document
    assert [(c["identifier"], c["version"], c["sha256"]) for c in cited] == [
        (record["id"], "licences:1", item.content_hash)
        for record, item in zip(RECORDS, seen.envelope.evidence, strict=True)
    ]
    trace = json.loads((tmp_path / "trace.json").read_bytes())
    assert trace["trace_id"] == seen.envelope.telemetry.trace_id
    assert {"admit", "call", "check", "retrieval"} <= {span["name"] for span in trace["spans"]}


def test_a_plain_agents_crate_holds_its_own_artifacts(views):
    reply = json.loads(opened(zipped(views["plain"]))["reply.json"])
    assert reply["artifacts"][0]["parts"] == [{"text": "Hello."}]


def test_the_zip_is_byte_for_byte_what_the_standard_library_would_write(views):
    crate = zipped(views["plain"])
    with zipfile.ZipFile(expected := io.BytesIO(), "w") as archive:
        for name, content in opened(crate).items():
            member = zipfile.ZipInfo(name, (1980, 1, 1, 0, 0, 0))
            member.create_system, member.external_attr = 3, 0o100644 << 16
            archive.writestr(member, content)
    assert crate == expected.getvalue()


def test_the_receipt_signs_the_crates_envelope_file(views):
    claims = jwt.decode(views["honest"].receipt, options={"verify_signature": False})
    digest = hashlib.sha256(opened(zipped(views["honest"]))["envelope.json"]).hexdigest()
    assert digest in json.dumps(claims)


async def test_withheld_content_is_in_no_ones_crate(tmp_path):
    async with conductor_on(tmp_path) as conductor:
        own = await conductor.invoke(asking("careless"))
        overseen = await conductor.read(own.id, AUDITOR)
    assert SECRET in json.dumps(overseen.spans)
    assert zipped(overseen) == zipped(own)
    assert SECRET.encode() not in zipped(own)
    assert b"MIT" not in zipped(own)


async def test_the_bytes_outlast_a_restart_a_new_key_and_later_entries(tmp_path):
    async with conductor_on(tmp_path) as conductor:
        first = [await conductor.invoke(asking(agent)) for agent in (*CALLERS, "asking")]
        crates, receipt = [zipped(seen) for seen in first], first[0].receipt
    (tmp_path / "keys" / "signing.pem").unlink()
    async with conductor_on(tmp_path) as conductor:
        owner = owner_of(conductor.parts.store.keys, TEST_PRINCIPAL)
        await conductor.parts.recovery.cancel(owner, first[-1].task_id, None)
        again = [await conductor.read(seen.id) for seen in first]
        assert (again[0].receipt != receipt, again[-1].state) == (True, "canceled")
    assert [zipped(seen) for seen in again] == crates


@settings(max_examples=60)
@given(st.sampled_from(["", "https://example.org/", "#", "./", "@", "name:"]), st.text(min_size=1))
def test_any_principal_id_gives_a_distinct_and_valid_entity_id(views, prefix, rest):
    seen, named = views["honest"], prefix + rest
    before = seen.document
    seen.document = before | {"acting_for": replace(ADA, id=named).acting_for()}
    try:
        crate = zipped(seen)
    finally:
        seen.document = before
    ids, own = [entity["@id"] for entity in graph(crate)], action_of(crate)["agent"]["@id"]
    assert len(ids) == len(set(ids))
    assert requests.utils.requote_uri(own).isascii() and not set(own) & set(' <>"{}|\\^`\n')
    assert named in (own, unquote(own.removeprefix("#principal/")))


async def test_a_run_under_way_has_no_crate_yet(tmp_path):
    conductor, began = conductor_on(tmp_path), asyncio.Queue()
    call = asyncio.create_task(conductor.invoke(asking("slow"), watch=began.put_nowait))
    seen = await conductor.read((await began.get()).record.id)
    with pytest.raises(Refused, match="under way"):
        zipped(seen)
    await conductor.close(0)
    assert action_of(zipped(await call))["error"].startswith("run-interrupted")


@pytest.mark.parametrize("write", [{"write_crate": True}, {}], ids=["asked for", "by default"])
async def test_each_ended_run_is_stored_as_one_zip_only_if_that_is_asked_for(tmp_path, write):
    profile = {"agents": {"plain": "advise", "depositor": "deposit"}}
    deployment = Deployment(
        tmp_path, profile=profile | {"actions_requiring_approval": ["deposit"]}, **write
    )
    async with build_conductor(Settings.from_env(config=deployment.config), agents()) as conductor:
        ended = await asyncio.gather(
            *(conductor.invoke(asking(a)) for a in ["plain", "barred"] * 9)
        )
        assert (await conductor.invoke(asking("depositor"))).state == "waiting"
    expected = {crate_path(deployment.runs, seen.id): zipped(seen) for seen in ended if write}
    stored = [path for path in deployment.runs.glob("crates/**/*") if path.is_file()]
    assert {path: path.read_bytes() for path in stored} == expected


def test_crates_are_filed_by_minute_and_no_id_leaves_the_folder(tmp_path):
    rfc_9562_example = "017f22e2-79b0-7cc3-98c4-dc0c0c07398f"
    assert crate_path(tmp_path, rfc_9562_example).parent == tmp_path / "crates/2022-02-22/1922"
    assert crate_path(tmp_path, "../../../x").resolve().is_relative_to(tmp_path / "crates")


async def queued(conductor, runs_dir, count=1, **options):
    """A writer that has just heard of some runs, and where their crates go."""
    ids = [(await conductor.invoke(asking("plain"))).id for _ in range(count)]
    records = [await Record.load(conductor.parts.store, one) for one in ids]
    writer = CrateWriter(conductor.parts.store, runs_dir, **options)
    for record in records:
        writer.hear(record)
    return writer, [crate_path(runs_dir, one) for one in ids]


async def test_a_backlog_is_written_from_the_ledger_with_the_same_bytes(tmp_path):
    async with conductor_on(tmp_path) as conductor:
        writer, paths = await queued(conductor, tmp_path, 70)
        await writer.close()
        for path in paths:
            assert path.read_bytes() == zipped(await conductor.read(path.stem))


async def test_a_full_queue_skips_crates_and_says_so(tmp_path, caplog):
    async with conductor_on(tmp_path) as conductor:
        writer, paths = await queued(conductor, tmp_path, 5, max_queued=2)
        await writer.close()
    assert [path.exists() for path in paths] == [True, True, False, False, False]
    assert "3 crates were not stored" in caplog.text


async def test_a_folder_that_cannot_be_written_is_logged_and_the_writer_recovers(tmp_path, caplog):
    (tmp_path / "crates").write_text("in the way")
    async with conductor_on(tmp_path) as conductor:
        writer, (path,) = await queued(conductor, tmp_path)
        await writer.close()
        assert "a crate was not stored" in caplog.text
        (tmp_path / "crates").unlink()
        writer.hear(await Record.load(conductor.parts.store, path.stem))
        await writer.close()
    assert path.exists()


async def erase(conductor, path):
    wanted = erasure.Erasure(run=path.stem, reason="Asked.")
    await erasure.erase(conductor.parts.store, path.parents[3], wanted, TEST_PRINCIPAL)


async def test_a_run_erased_while_queued_has_no_crate(tmp_path):
    async with conductor_on(tmp_path) as conductor:
        seen = await conductor.invoke(asking("plain"))
        record, path = (
            await Record.load(conductor.parts.store, seen.id),
            crate_path(tmp_path, seen.id),
        )
        await erase(conductor, path)
        writer = CrateWriter(conductor.parts.store, tmp_path)
        writer.hear(record)
        await writer.close()
        with pytest.raises(Refused, match="erased"):
            zipped(await conductor.read(seen.id))
    assert not path.parent.exists()


async def test_a_write_under_way_does_not_bring_an_erased_crate_back(tmp_path, monkeypatch):
    stalled, go_on, os_open = threading.Event(), threading.Event(), os.open

    def slow_disk(path, *how, **more):
        if str(path).endswith(".zip"):
            stalled.set()
            go_on.wait(60)
        return os_open(path, *how, **more)

    monkeypatch.setattr(os, "open", slow_disk)
    async with conductor_on(tmp_path) as conductor:
        writer, (erased, kept) = await queued(conductor, tmp_path, 2)
        assert await asyncio.to_thread(stalled.wait, 60)
        erasing = asyncio.create_task(erase(conductor, erased))
        # Were it recorded now, a kill after the write would leave the crate for good.
        recorded, _ = await asyncio.wait([erasing], timeout=0.1)
        go_on.set()
        await erasing
        assert (recorded, erased.exists(), kept.exists()) == (set(), False, True)
        await writer.close()


def test_unpacking_keeps_a_users_files(views, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    unpack(zipped(views["honest"]), tmp_path)
    unpack(zipped(views["honest"]), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(HarnessError, match="exists and is not this crate's"):
        unpack(zipped(views["plain"]), tmp_path)
    with pytest.raises(HarnessError, match="cannot be written as a folder"):
        unpack(zipped(views["plain"]), tmp_path / "notes.txt")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert before[tmp_path / "notes.txt"] == b"mine"


@pytest.mark.parametrize(("name", "size"), [("../outside", 1), (".profile", 1), ("big", 10**6)])
def test_a_zip_that_is_not_a_crate_is_not_unpacked(tmp_path, name, size):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ro-crate-metadata.json", "{}")
        archive.writestr(name, "x" * size)
    for answer in (buffer.getvalue(), b"<html>Sign in</html>"):
        with pytest.raises(HarnessError, match="not a crate"):
            unpack(answer, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
