"""Filters take what the screens print, and never look beyond what the asker may read."""

from dataclasses import replace

import pytest
from support.parts import make_conductor
from support.stewards import ADA, SAM, Office, person
from support.stored_runs import PROFILE, RECORDS, agents, asking

from dd_harness import Refused
from dd_harness.ledger import listing
from dd_harness.ledger.erasure import Erasure, erase

ZOE = replace(person("Zoe7"), name="Zoë Ng")
TWINS = [replace(person(id), name="Kim Lee") for id in ("k1", "k2")]
FAR = replace(person("far"), name="Zoë Ng", tenant="south")


@pytest.fixture(params=["files", pytest.param("database", marks=pytest.mark.full)])
async def conductor(request, tmp_path):
    stored_in = {}
    if request.param == "database":
        stored_in = {
            "database_url": request.getfixturevalue("database"),
            "keys_dir": tmp_path / "k",
        }
    more = {"profile": PROFILE, "sources": {"licences:1": RECORDS}, **stored_in}
    async with make_conductor(tmp_path, *agents(), **more) as made:
        yield made


async def test_filters_take_names_short_ids_and_other_cases(conductor):
    store = conductor.parts.store
    honest = await conductor.invoke(asking("honest", context_id="Talk".lower()), ZOE)
    careless = await conductor.invoke(asking("careless"), ADA)
    await conductor.invoke(asking("barred"), ADA)
    *_, far = [await conductor.invoke(asking("plain"), who) for who in (*TWINS, FAR)]

    async def found(viewer=SAM, **filters):
        page = await listing.page(store, viewer, listing.Search(**filters))
        return [run["invocation_id"] for run in page["items"]]

    for filters in (
        {"principal": " zoe\u0308  NG "},
        {"principal": ZOE.id.upper() + " "},
        {"agent": "Honest "},
        {"source": RECORDS[1]["id"].swapcase()},
        {"source": " mit", "withheld": False},
        {"conversation": "TALK "},
        {"run": f" {honest.id[-8:].upper()}"},
    ):
        assert await found(**filters) == [honest.id], filters
        assert await found(ADA, **filters) == [], filters
    assert await found(withheld=True) == await found(ADA, withheld=True) == [careless.id]
    assert await found(principal="Zoë") == await found(run=far.id[-8:]) == []
    assert (await listing.find(store, ZOE, honest.id.upper())).id == honest.id
    with pytest.raises(Refused, match="there is no run"):
        await listing.find(store, ADA, honest.id[-8:])

    with pytest.raises(Refused, match=r"could mean .*k2' \(Kim Lee\), .*k1' \(Kim Lee\)"):
        await found(principal="kim lee")
    with pytest.raises(Refused, match="in the tenant 'south'"):
        await found(None, principal="Zoë Ng")
    with pytest.raises(Refused, match=f"could mean .*{careless.id}"):
        await found(run=careless.id[:6])
    south = await listing.page(store, None, listing.Search(), tenant="south")
    assert [run["invocation_id"] for run in south["items"]] == [far.id]

    for chosen, offered in (
        ({"run": honest.id[-8:]}, honest.id),
        ({"principal": ZOE.name}, ZOE.id),
    ):
        with pytest.raises(Refused, match=f"could mean '?{offered}"):
            await erase(store, None, Erasure(reason="Asked", **chosen), SAM)


async def test_a_review_is_found_by_its_short_id_and_shows_the_turns_before(conductor):
    office = Office(conductor)
    await office.call(asking("plain", "Someone else's", context_id="c"), ZOE)
    await office.call(asking("plain", "May I deposit it?", context_id="c"))
    waiting = await office.call(asking("depositor", "Yes", context_id="c"))
    await office.call(asking("plain", "Later", context_id="c"))
    review = await office.desk.describe(await office.desk.referred(waiting.id[-8:], SAM), SAM)
    (turn,) = review["earlier"]
    assert turn["asked"]["message_text"] == "May I deposit it?"
    assert turn["answered"] == [{"text": "Hello."}]
    await office.desk.decide(waiting.id[-8:], SAM, "reject", "No.", review["asked_at"][:19] + "Z")
