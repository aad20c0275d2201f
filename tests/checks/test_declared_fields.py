"""Rule F1: a field that a schema declares with `x-from-record` is that of a cited record."""

from typing import Annotated

import pytest
from pydantic import BaseModel
from support.accounts import ISC, MIT, SOURCES, account, ask, evidence, reference, retrieval, rules
from support.parts import make_conductor

import dd_sdk
from dd_harness.testing import ScriptedAgent


class Licence(BaseModel):
    id: str = dd_sdk.from_record("id")
    name: Annotated[str, dd_sdk.from_record("/name")]
    osi: bool | int | None = dd_sdk.from_record("osi", default=None)
    note: str | None = dd_sdk.from_record("note", default=None)


class Answer(dd_sdk.Grounded):
    licences: tuple[Licence, ...] = ()
    names: tuple[Annotated[str, dd_sdk.from_record("name")], ...] = ()
    older: str = dd_sdk.from_record("name", default="")
    newer: str = dd_sdk.from_record("name", default="")


async def answered(runs, schema=None, **payload):
    both = MIT, ISC
    said = account(map(reference, both), map(evidence, both), map(retrieval, both), **payload)
    emits = {"Answer": schema or Answer.model_json_schema()}
    agent = ScriptedAgent("agent", said, grounding_mode="retrieval", emits=emits)
    async with make_conductor(runs, agent, sources=SOURCES) as conductor:
        return await conductor.invoke(ask())


@pytest.mark.parametrize(
    "payload",
    [
        {"licences": [MIT, ISC]},
        {"licences": [{**ISC, "note": None}]},
        {"licences": [{**ISC, "grounded_on": [reference(ISC)]}]},
        {"names": ["ISC License", "MIT License"]},
        {"older": "MIT License", "newer": "ISC License"},
    ],
)
async def test_true_fields_are_released(tmp_path, payload):
    run = await answered(tmp_path, **payload)
    assert [source.status for source in run.envelope.checks.sources] == ["verified", "verified"]
    assert run.envelope.outcome.status == "succeeded"


@pytest.mark.parametrize(
    ("licence", "field"),
    [
        ({**ISC, "name": "ISC Licence"}, "name"),
        ({**ISC, "name": "MIT License", "note": None}, "name"),
        ({**ISC, "osi": False}, "osi"),
        ({**ISC, "osi": 1}, "osi"),
        ({**ISC, "osi": None}, "osi"),
        ({**ISC, "note": "Free for all"}, "note"),
        ({**ISC, "note": MIT["note"]}, "note"),
    ],
)
async def test_a_difference_withholds_and_its_record_is_not_verified(tmp_path, licence, field):
    run = await answered(tmp_path, licences=[MIT, licence])
    [finding] = run.envelope.checks.grounding
    assert (finding.rule, finding.place) == ("F1", f"/payload/licences/1/{field}")
    assert [source.status for source in run.envelope.checks.sources] == ["verified", "mismatch"]
    assert "ISC" not in str(run.document)


@pytest.mark.parametrize("cited", [[], [reference(MIT)]])
async def test_only_the_nearest_grounded_on_counts(tmp_path, cited):
    assert rules(await answered(tmp_path, licences=[{**ISC, "grounded_on": cited}])) == {"F1"}


async def test_a_pointer_that_is_none_fails_closed(tmp_path):
    schema = {"properties": {"name": {"x-from-record": "name"}}}
    [finding] = (await answered(tmp_path, schema, name="MIT License")).envelope.checks.grounding
    assert finding.cause == "x-from-record is not a JSON Pointer"
