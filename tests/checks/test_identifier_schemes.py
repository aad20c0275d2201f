"""Identifiers that need no pattern, and patterns in other capitals."""

import pytest
from support.accounts import rules, say
from support.processes import shared_file

from checks.test_identifiers import Speaking, artifact
from dd_harness.base.errors import HarnessError
from dd_harness.sources.importing import import_source
from dd_harness.sources.table import Source
from dd_harness.testing import make_conductor

RECORDS = [
    {"id": "r3d100010468", "doi": "https://doi.org/10.17616/R3QP53", "ror": "01ggx4157"},
    {"id": "DOC-1", "by": [{"orcid": "0000-0002-1694-233X"}], "isbn": "0306406152"},
    {"id": "c", "text": "See http://www.example.org/a%20b/ and 10.1016/S0140-6736(20)30183-5."},
]
PIN = {
    "records": RECORDS,
    "id_pattern": r"r3d\d{9}|[A-Z]+-\d{1,2}\b",
    "identifiers": ["doi", "orcid=by.orcid", "ror", "isbn", "url"],
}
TRUE = [
    *("10.17616/r3qp53.", "(doi:10.17616/R3QP53)", "http://dx.doi.org/10.17616%2FR3QP53?a=1"),
    *("[10.17616/R3QP53](https://doi.org/10.17616/R3QP53)", "**10.17616/R3QP53**,"),
    *("(10.1016/s0140-6736(20)30183-5)", "https://orcid.org/0000-0002-1694-233x"),
    *("0000 0002 1694 233X", "000000021694233X", "https://ror.org/01GGX4157", "ROR 01ggx4157"),
    *("ISBN 978-0-306-40615-7", "0-306-40615-2", "isbn:0306406152", "9780306406157"),
    *("<HTTPS://Example.org/a%20b#top>", "R3D100010468", "doc-1"),
    *("the top-10", "call 0123456789 or 012345678", "on 2024-05-21"),
]
INVENTED = [
    *("10.17616/R3QP54", "https://doi.org/10.17616/r3qp53x", "10.17616/R3QP53,10.17616/R3X"),
    *("0000-0002-1694-2339", "0000\u20110002\u20111825\u20110097", "ror.org/05dxps055"),
    *("05dxps055", "ISBN 0-306-40615-3", "978 0 306 40615 8", "https://example.org/a"),
    *("R3D100099999", "doc-7"),
]


async def test_every_spelling_passes_and_every_invention_is_withheld(tmp_path):
    said = []
    async with make_conductor(tmp_path, Speaking(*[said] * 99), sources={"s:1": PIN}) as conductor:
        for text in TRUE + INVENTED:
            said[:] = artifact({"text": f"See {text} now"}, extensions=["https://a.example/v1"])
            found = rules(await conductor.invoke(say("x"))) & {"T1"}
            assert found == ({"T1"} if text in INVENTED else set()), text
        said[:] = artifact({"text": "Neither https://doi.org/10.1234/ABC nor r3d100099999."})
        assert not rules(await conductor.invoke(say("Is 10.1234/abc R3D100099999?")))


def test_dois_come_from_a_field_that_some_records_lack(tmp_path):
    def pinned(identifiers):
        keys = {"snapshot_refs": ["r:1"], "id_field": "id", "identifiers": [identifiers]}
        given = str(shared_file("re3data/repositories.xml"))
        return Source(import_source(given, keys, tmp_path / "s.yaml", tmp_path).pin, tmp_path)

    with pytest.raises(HarnessError, match="no record of r:1 has a doi in 'dio'"):
        pinned("doi=dio")
    source = pinned("DOI=doi")
    assert source.size == 3214
    assert source.search("doi:10.17616/r3p594", 3)[0].source_id == "r3d100010371"
    assert source.named("10.17616/R3ZZZZZ") is None
