"""What a harness does with a ledger that was changed behind its back."""

import hashlib
import json
import shutil

import httpx
import pytest
from support.accounts import say
from support.ledgers import segment_files
from support.processes import Deployment

from dd_harness import Refused
from dd_harness.ledger.verify import audit
from dd_harness.testing import TEST_PRINCIPAL, ScriptedAgent, make_conductor


async def three_runs(runs):
    async with make_conductor(runs, ScriptedAgent("agent", "PAY 100")) as conductor:
        return [await conductor.invoke(say("how much?")) for _ in range(3)]


def change_first_answer(runs, rehash):
    (file,) = segment_files(runs)
    lines = file.read_bytes().splitlines(keepends=True)
    at = next(n for n, line in enumerate(lines) if b"PAY 100" in line)
    line, old = lines[at].replace(b"PAY 100", b"PAY 999"), json.loads(lines[at])
    if rehash:
        salted = old["salt"].encode() + line.partition(b'","body":')[2][:-2]
        digest = hashlib.sha256(salted).hexdigest()
        line = line.replace(old["header"]["body_digest"].encode(), digest.encode())
        header = line.partition(b'","header":')[2].partition(b',"salt":')[0]
        line = line.replace(old["hash"].encode(), hashlib.sha256(header).hexdigest().encode())
    file.write_bytes(b"".join([*lines[:at], line, *lines[at + 1 :]]))


async def test_no_receipt_is_signed_for_an_entry_forged_without_the_keys(tmp_path):
    forged, honest, _ = await three_runs(tmp_path)
    change_first_answer(tmp_path, rehash=True)
    async with make_conductor(tmp_path) as conductor:
        read = await conductor.read(forged.id)
        assert (read.envelope.payload["message_text"], read.receipt) == ("PAY 999", None)
        assert (await conductor.read(honest.id)).receipt == honest.receipt


async def test_one_damaged_entry_hides_no_other_run(tmp_path):
    deployment = Deployment(tmp_path, principal_id=TEST_PRINCIPAL.id)
    damaged, *_ = await three_runs(deployment.runs)
    change_first_answer(deployment.runs, rehash=False)
    with deployment:
        listed = httpx.get(f"{deployment.url}/runs").json()["items"]
        problem = httpx.get(f"{deployment.url}/runs/{damaged.id}").json()
    assert [run["acting_for"] is None for run in listed] == [False, False, True]
    assert "dd-harness verify" in problem["detail"]


async def test_nothing_is_answered_into_a_file_that_was_replaced(tmp_path):
    async with make_conductor(tmp_path, ScriptedAgent("agent", "ok")) as conductor:
        await conductor.invoke(say("one"))
        (file,) = segment_files(tmp_path)
        shutil.copy(file, tmp_path / "copy")
        (tmp_path / "copy").replace(file)
        with pytest.raises(Refused, match="cannot be written"):
            await conductor.invoke(say("two"))
        later = await conductor.invoke(say("three"))
    assert later.id in file.read_text()
    assert audit(tmp_path).findings == []
