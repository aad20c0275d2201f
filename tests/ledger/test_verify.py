"""`dd-harness verify`: every kind of damage is found, and the first bad entry is named."""

import asyncio
import json
import random
import re
import shutil
import tracemalloc
from types import SimpleNamespace

import pytest
from support import second_verifier
from support.ledgers import cli, closing, draft, segment_files, store_on, stored  # noqa: F401
from support.stored_runs import asking, conductor_on

from dd_harness.ledger import segments
from dd_harness.ledger.entries import Head, blanked, seal, unseal
from dd_harness.ledger.erasure import Erasure, erase
from dd_harness.ledger.verify import audit
from dd_harness.testing import TEST_PRINCIPAL

# ruff: noqa: F811


async def make(runs):
    async with conductor_on(runs) as conductor:
        store, first_keys = conductor.parts.store, await conductor.parts.store.public_keys()
        gone = await conductor.invoke(asking("careless"))
        await erase(store, runs, Erasure(run=gone.id, reason="asked"), TEST_PRINCIPAL)
        early = await conductor.invoke(asking("honest"))
        old_receipt = early.receipt
        await store.rotate_key({}, {})
        last = await conductor.invoke(asking("plain"))
        return SimpleNamespace(
            runs=runs,
            first_keys=first_keys,
            old_receipt=old_receipt,
            envelope=early.document,
            receipt=last.receipt,
            parts=last.output.parts,
            checkpoint=await store.checkpoint(),
        )


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "SEGMENT_BYTES", 4000)
        return asyncio.run(make(tmp_path_factory.mktemp("made")))


@pytest.fixture
def runs(made, tmp_path):
    """An auditor's copy: the entries and the checkpoint."""
    shutil.copytree(made.runs / "ledger", tmp_path / "runs" / "ledger")
    shutil.copy(made.runs / "checkpoint.jws", tmp_path / "runs")
    return tmp_path / "runs"


def edit(file, change):
    file.write_bytes(b"".join(change(file.read_bytes().splitlines(keepends=True))))


def saved(path, value):
    path.write_text(json.dumps(value))
    return path


def test_an_intact_ledger_verifies_with_no_key_or_index_and_is_left_alone(cli, runs, made):
    before = sorted(runs.rglob("*"))
    kept = "--receipt", made.receipt, "--receipt", made.old_receipt, "--checkpoint", made.checkpoint
    done = cli(runs, "verify", *kept)
    assert (done.code, done.out[:3], done.out.count("\n")) == (0, "ok:", 1)
    report = json.loads(cli(runs, "verify", "--json").out)
    assert (report["ok"], report["runs"], report["erased"]) == (True, 3, 2)
    assert report["entries"] == len(stored(runs))
    assert sorted(runs.rglob("*")) == before


def test_the_documented_format_is_enough_for_a_second_verifier(runs, made):
    ledger, hashes, keys = second_verifier.check_ledger(runs)
    said = second_verifier.check_answer(made.old_receipt, made.envelope, keys)
    assert (said["ledger"], said["hash"]) == (ledger, hashes[said["chain"], said["seq"]])
    assert said["run"] == made.envelope["invocation_id"]


def test_any_changed_byte_is_found_in_its_entry(runs):
    pick = random.Random(1)
    for file in segment_files(runs):
        whole, offset = file.read_bytes(), 0
        for seq, line in enumerate(whole.splitlines(keepends=True), int(file.stem)):
            for at in (0, 9, 75, len(line) - 2, len(line) - 1, *pick.sample(range(len(line)), 6)):
                changed = bytearray(whole)
                changed[offset + at] ^= 1 << pick.randrange(8)
                file.write_bytes(changed)
                assert audit(runs).findings[0].seq == seq, (seq, at)
            offset += len(line)
        file.write_bytes(whole)


def forged(line):
    """Another entry, well formed, for the place of a line."""
    entry = unseal(line)
    return seal(draft("forged"), "main", Head(entry.seq - 1, entry.prev), entry.at)[1]


@pytest.mark.parametrize(
    ("change", "seq", "cause"),
    [
        (lambda ls: ls[:2] + ls[3:], 3, "entry 4 stands where entry 3 should"),
        (lambda ls: ls[1:], 1, "entry 2 stands where entry 1 should"),
        (lambda ls: ls[:3] + ls[2:], 4, "entry 3 stands where entry 4 should"),
        (lambda ls: [*ls[:2], ls[3], ls[2], *ls[4:]], 3, "entry 4 stands"),
        (lambda ls: [*ls[:2], forged(ls[2]), *ls[2:]], 4, "entry 3 stands"),
        (lambda ls: [*ls[:2], forged(ls[2]), *ls[3:]], 4, "hash of the one before"),
        (lambda ls: [*ls[:2], blanked(ls[2]), *ls[3:]], 3, "no erasure names it"),
        (lambda ls: [*ls[:2], b"\n", *ls[2:]], 3, "not a whole entry"),
        (lambda ls: [line[:-1] + b"\r\n" for line in ls], 1, "not a whole entry"),
    ],
)
def test_the_first_bad_entry_is_named(cli, runs, change, seq, cause):
    edit(segment_files(runs)[0], change)
    done = cli(runs, "verify")
    place = f"FAILED: entry {seq} of chain main (ledger/main/000000000001.jsonl:{seq}): "
    assert done.code == 1
    assert done.out.startswith(place)
    assert cause in done.out.splitlines()[0]


def test_a_tail_cut_anywhere_is_found(runs):
    for last in range(len(stored(runs)), 0, -1):
        file = segment_files(runs)[-1]
        edit(file, lambda lines: lines[:-1])
        if not file.read_bytes():
            file.unlink()
        assert audit(runs).findings[0].seq == last


def test_any_missing_file_is_found(runs):
    assert len(segment_files(runs)) > 2
    for file in segment_files(runs):
        content = file.read_bytes()
        file.unlink()
        assert audit(runs).findings[0].seq == int(file.stem)
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda r: shutil.rmtree(r / "ledger"), "the chain is missing"),
        (lambda r: shutil.rmtree(r / "ledger/main"), "the chain is missing"),
        (lambda r: [f.write_bytes(b"") for f in segment_files(r)], "the chain is missing"),
        (lambda r: (r / "checkpoint.jws").unlink(), "the checkpoint is missing"),
        (lambda r: (r / "checkpoint.jws").write_text(""), "not a whole signed token"),
        (lambda r: edit(r / "checkpoint.jws", lambda t: [t[0][:-9], b"A" * 8]), "does not hold"),
        (lambda r: (r / "ledger/main/more.jsonl").write_text("{}\n"), "no part of the ledger"),
        (lambda r: (r / "ledger/main/000000000002.jsonl").touch(), "no part of the ledger"),
        (lambda r: shutil.copytree(r / "ledger/main", r / "ledger/b"), "no part of the ledger"),
        (lambda r: segment_files(r)[-1].rename(r / "ledger/main/000000000999.jsonl"), "not named"),
    ],
)
def test_missing_and_stray_things_are_findings(cli, runs, harm, said):
    harm(runs)
    done = cli(runs, "verify", "--json")
    assert done.code == 1
    assert said in json.loads(done.out)["findings"][0]["cause"]


def test_no_ledger_is_a_wrong_setting_unless_someone_kept_proof_of_one(cli, tmp_path, made):
    assert (cli(tmp_path, "verify").code, cli(None, "verify").code) == (2, 2)
    assert cli(tmp_path, "verify", "--receipt", made.receipt).code == 1


@pytest.mark.parametrize("written_on", [0, 3])
def test_only_what_others_kept_shows_a_rewrite_by_the_key_s_holder(cli, runs, made, written_on):
    async def rewrite():
        async with closing(store_on(runs)) as store:
            for n in range(written_on):
                await store.append(draft(f"r{n}"))

    shutil.copytree(made.runs / "keys", runs / "keys")
    for _ in range(2):
        edit([f for f in segment_files(runs) if f.read_bytes()][-1], lambda lines: lines[:-1])
    for empty in (file for file in segment_files(runs) if not file.read_bytes()):
        empty.unlink()
    (runs / "checkpoint.jws").unlink()
    asyncio.run(rewrite())
    assert cli(runs, "verify", "--receipt", made.old_receipt).code == 0
    for kept in (("--receipt", made.receipt), ("--checkpoint", made.checkpoint)):
        done = cli(runs, "verify", *kept)
        assert done.code == 1
        assert ("was rewritten" if written_on else "it is missing") in done.out


def test_trust_passes_from_a_kept_key_only_to_keys_that_it_vouches_for(cli, runs, made, tmp_path):
    jwks = saved(tmp_path / "jwks.json", {"keys": made.first_keys})
    assert cli(runs, "verify", "--jwks", jwks).code == 0
    (runs / "keys").mkdir()
    shutil.copy(made.runs / "keys" / "pseudonym.key", runs / "keys")
    asyncio.run(store_on(runs).close())  # the signing key was lost, so it makes another
    done = cli(runs, "verify")
    assert (done.code, "no earlier key vouches" in done.out) == (0, True)
    done = cli(runs, "verify", "--jwks", jwks)
    assert (done.code, "unknown key" in done.out) == (1, True)


def test_an_answer_verifies_with_the_public_key_alone(cli, made, tmp_path):
    jwks = tmp_path / "jwks.json"
    jwks.write_text(cli(made.runs, "store", "keys").out)

    def check(receipt, option, answer):
        file = saved(tmp_path / "answer.json", answer)
        return cli(None, "verify", "--receipt", receipt, "--jwks", jwks, option, file).code

    assert check(made.old_receipt, "--envelope", made.envelope) == 0
    assert check(made.old_receipt, "--envelope", made.envelope | {"agent_id": "other"}) == 1
    assert check(made.receipt, "--envelope", made.envelope) == 1
    assert check(made.checkpoint, "--envelope", made.envelope) == 1
    assert check(made.old_receipt[:-8] + "A" * 8, "--envelope", made.envelope) == 1
    assert check(made.receipt, "--parts", made.parts) == 0
    assert check(made.receipt, "--parts", [{"text": "Goodbye."}]) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}\r\n", '"{}"', '{{"metadata": {{"dd.receipt": "{}"}}}}'])
def test_a_receipt_reads_however_it_was_saved(cli, runs, made, tmp_path, encoding, form):
    token = made.receipt if "metadata" in form else re.sub("(.{72})", "\\1\r\n", made.receipt)
    (tmp_path / "kept").write_bytes(form.format(token).encode(encoding))
    assert cli(runs, "verify", "--receipt", tmp_path / "kept").code == 0


@pytest.mark.parametrize("option", ["--receipt", "--checkpoint", "--jwks", "--envelope"])
@pytest.mark.parametrize("content", [None, b"", b"\xff\x00\x81", b'{"keys": [1]}'])
def test_a_file_that_is_not_what_it_should_be_is_one_line(cli, runs, tmp_path, option, content):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    done = cli(runs, "verify", option, tmp_path / "file")
    assert (done.code, done.err.count("\n")) == (2, 1)


async def test_it_holds_while_entries_are_written_erased_and_rolled_over(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 20_000)
    async with closing(store_on(tmp_path)) as store:

        async def write():
            for n in range(60):
                await store.append(draft(f"r{n}", "long " * 2000))
                await store.erase([f"r{n // 2}"], [], {}, {})

        writing = asyncio.create_task(write())
        while not writing.done():
            assert (await asyncio.to_thread(audit, tmp_path)).findings == []
        await writing


async def test_its_memory_does_not_grow_with_the_ledger(tmp_path):
    peaks = []
    for size in (200, 2000):
        async with closing(store_on(tmp_path / str(size))) as store:
            await asyncio.gather(*(store.append(draft(f"r{n}")) for n in range(size)))
        tracemalloc.start()
        assert audit(tmp_path / str(size)).runs == size
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 50_000
