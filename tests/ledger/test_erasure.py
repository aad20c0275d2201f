"""Erasing leaves no copy and a valid chain, and takes along what holds the same words."""

import asyncio
import json
from dataclasses import replace

import pytest
from support.ledgers import closing, draft, files_holding, segment_files, store_on, stored
from support.parts import make_conductor
from support.stored_runs import SECRET, asking, conductor_on

from dd_harness.base.clock import stamp
from dd_harness.base.errors import Refused
from dd_harness.domain.events import Status
from dd_harness.domain.request import Request
from dd_harness.ledger import erasure
from dd_harness.ledger.entries import Draft, Head, blanked, seal
from dd_harness.ledger.erasure import Erasure, erase
from dd_harness.ledger.runs_directory import crate_path
from dd_harness.ledger.store import Query
from dd_harness.ledger.verify import audit
from dd_harness.testing import TEST_PRINCIPAL, ScriptedAgent

PRIVATE = "my-private-words"
ADA = replace(TEST_PRINCIPAL, id="urn:test:ada", name="Ada Lovelace")
ABROAD = replace(ADA, tenant="elsewhere")


def erasing(conductor, runs, **chosen):
    return erase(
        conductor.parts.store, runs, Erasure(reason="on request", **chosen), TEST_PRINCIPAL
    )


def saying(agent, text, **more):
    return Request(agent, {"schema_class": "Message", "message_text": text}, **more)


async def test_nothing_of_an_erased_principal_is_left_in_any_file(tmp_path, monkeypatch):
    monkeypatch.setattr(erasure, "RUNS_PER_ENTRY", 2)
    async with conductor_on(tmp_path) as conductor:
        kept = await conductor.invoke(asking("honest", "public words"))
        for agent in ("honest", "careless", "plain", "barred", "honest"):
            request = asking(agent, PRIVATE, context_id=PRIVATE, idempotency_key=None)
            run = await conductor.invoke(request, ADA)
        push = Draft("push", None, {"keys": [f"push:{run.task_id}:0"]}, {"url": PRIVATE})
        await conductor.parts.store.append(push)
    crate = crate_path(tmp_path, run.id)
    crate.parent.mkdir(parents=True)
    for copy in (crate, crate.with_name(f".{crate.name}.00ff00ff.partial")):
        copy.write_text(PRIVATE)
    # Two calls were cut off as they were written: one of hers, and one of someone else's.
    for owner, text in (
        (stored(tmp_path)[-3]["header"]["facts"]["owner"], PRIVATE),
        ("o", "spare"),
    ):
        with segment_files(tmp_path)[-1].open("ab") as file:
            file.write(
                seal(draft("unanswered", text, owner=owner), "main", Head(), stamp())[1][:-2]
            )
        await store_on(tmp_path).close()
    assert len(files_holding(tmp_path, PRIVATE)) == 4

    async with conductor_on(tmp_path) as conductor:
        assert (await erasing(conductor, tmp_path, principal=ADA.id, dry_run=True)).erased == 5
        assert len(files_holding(tmp_path, PRIVATE)) == 4
        assert (await erasing(conductor, tmp_path, principal=ADA.id)).erased == 5
        for text in (PRIVATE, SECRET, ADA.id, ADA.name):
            assert files_holding(tmp_path, text) == []
        assert (await erasing(conductor, tmp_path, principal=ADA.id)).erased == 0
        assert (await conductor.read(run.id, ADA)).erased
        assert (await conductor.read(kept.id)).document == kept.document
    assert files_holding(tmp_path / "torn", "spare")
    assert (audit(tmp_path).findings, audit(tmp_path).notes) == ([], [])
    said = [line["body"] for line in stored(tmp_path) if line["header"]["kind"] == "erasure"]
    assert [(body["by"]["principal_id"], body["reason"]) for body in said] == [
        (TEST_PRINCIPAL.id, "on request")
    ] * 3


async def test_a_task_goes_whole_and_only_once_it_has_ended(tmp_path):
    agent = ScriptedAgent("agent", Status("input-required"), "Done.")
    async with make_conductor(tmp_path, agent) as conductor:
        first = await conductor.invoke(saying("agent", PRIVATE))
        done = await erasing(conductor, tmp_path, run=first.id)
        assert (done.erased, "has not ended" in done.spared_runs[0].why) == (0, True)
        between = stamp()
        second = await conductor.invoke(saying("agent", "yes", task_id=first.task_id))
        done = await erasing(conductor, tmp_path, before=between)
        assert (done.erased, "not old enough" in done.spared_runs[0].why) == (0, True)
        assert (await erasing(conductor, tmp_path, run=first.id)).runs == [first.id, second.id]
    assert files_holding(tmp_path, PRIVATE) == []


async def test_a_run_that_waits_for_a_steward_is_spared(tmp_path):
    async with conductor_on(tmp_path) as conductor:
        await conductor.invoke(asking("depositor"))
        done = await erasing(conductor, tmp_path, before=stamp())
    assert (done.erased, done.spared) == (0, 1)


async def test_a_child_takes_its_parent_and_siblings_along(tmp_path):
    async def delegate(call):
        for _ in range(2):
            child = await call.grant.delegate("leaf", {"schema_class": "Question"})
        return {"result": {"outcome": child["outcome"] | {"status": "abstained"}}}

    reply = {"result": {"outcome": {"status": "abstained", "statement": PRIVATE}}}
    leaf = ScriptedAgent("leaf", reply, grounding_mode="none")
    top = ScriptedAgent("top", delegate, grounding_mode="delegation")
    async with make_conductor(tmp_path, top, leaf) as conductor:
        parent = await conductor.invoke(Request("top", {"schema_class": "Question"}))
        child, _ = await conductor.parts.store.runs(Query(parent=parent.id))
        assert (await erasing(conductor, tmp_path, run=child.id)).erased == 3
    assert files_holding(tmp_path, PRIVATE) == []


async def test_an_admin_reaches_no_other_tenant_and_no_newer_run(tmp_path):
    async with conductor_on(tmp_path) as conductor:
        theirs = await conductor.invoke(asking("plain"), ABROAD)
        old = await conductor.invoke(asking("plain"), ADA)
        between = stamp()
        new = await conductor.invoke(asking("plain"), ADA)
        with pytest.raises(Refused, match="there is no run"):
            await erasing(conductor, tmp_path, run=theirs.id)
        assert (await erasing(conductor, tmp_path, before=between)).runs == [old.id]
        assert (await erasing(conductor, tmp_path, principal=ADA.id)).runs == [new.id]
        assert not (await conductor.read(theirs.id, ABROAD)).erased


async def test_an_answer_that_comes_after_the_erasure_is_not_kept(tmp_path):
    async with closing(store_on(tmp_path)) as store:
        await store.append(draft("r"))
        late = Draft("late", "r", {}, {"reply": PRIVATE})
        await asyncio.gather(store.append(late), store.erase(["r"], [], {}, {}), store.append(late))
        await store.append(late)
    assert files_holding(tmp_path, PRIVATE) == []


@pytest.mark.parametrize("index", ["kept", "deleted"])
@pytest.mark.parametrize("blanked_bytes", [0, 60], ids=["not begun", "half done"])
async def test_an_erasure_that_a_crash_cut_short_is_finished(tmp_path, blanked_bytes, index):
    async with closing(store_on(tmp_path)) as store:
        await store.append(draft("r", "padding " * 9 + PRIVATE))
        (file,) = segment_files(tmp_path)
        line = file.read_bytes().splitlines(keepends=True)[-1]
        await store.erase(["r"], [], {}, {})
    cut = line.index(b',"salt"') + blanked_bytes
    file.write_bytes(file.read_bytes().replace(blanked(line), blanked(line)[:cut] + line[cut:]))
    assert files_holding(tmp_path, PRIVATE)
    assert audit(tmp_path).findings if blanked_bytes else "still there" in audit(tmp_path).notes[0]
    if index == "deleted":
        (tmp_path / "index.sqlite").unlink()
    await store_on(tmp_path).close()
    assert files_holding(tmp_path, PRIVATE) == []
    assert (audit(tmp_path).findings, audit(tmp_path).notes) == ([], [])
    assert json.loads(file.read_bytes().splitlines()[2]).keys() == {"hash", "header"}
