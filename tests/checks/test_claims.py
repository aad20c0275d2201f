"""An answer is split into claims, and each is compared with one record at a time."""

import gc
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dd_harness.checks import claims
from dd_harness.checks.claims import Text
from dd_harness.checks.passages import Item, Records
from dd_harness.domain.evidence import Evidence

ZENODO = {"id": "r3d100010468", "name": "Zenodo", "doi": "https://doi.org/10.17616/R3QP53"}
DRYAD = {"id": "r3d100000044", "name": "DRYAD", "doi": "https://doi.org/10.17616/R34S33"}
OSF = {"id": "r3d100011137", "name": "Open Science Framework"}
MIT = {"id": "MIT", "name": "MIT License", "osi_approved": True}
MIT_0 = {"id": "MIT-0", "name": "MIT No Attribution", "osi_approved": False}
POLICY = {
    "id": "retention.md#period",
    "file": "retention.md",
    "heading": "Period",
    "text": "Data must be kept for ten years. Deposit it in Zenodo when the paper is published.",
}


def records(*contents):
    return [Evidence("record", one["id"], one, "witnessed") for one in contents]


def checked(answer, *contents):
    return claims.check([Text("/payload/text", answer)], records(*contents))


def compared(answer, *contents):
    found = checked(answer, *contents)
    forward = (one for claim in found for one in claim.comparisons if not one.reverse)
    return [(one.source_id, one.pair.sentence) for one in forward]


def test_a_claim_says_where_it_is_what_it_was_compared_with_and_why_it_failed():
    [claim] = checked("Hello! Data may be destroyed after 6 months.", MIT, POLICY)
    assert claim.to_json() == {
        "text": "Data may be destroyed after 6 months.",
        "place": "/payload/text",
        "start": 7,
        "end": 44,
        "verdict": "unsupported",
        "by": "exact",
        "source_id": "retention.md#period",
        "passage": f"Period: {POLICY['text']}",
        "cause": "the number 6 months is in neither the evidence nor the question",
    }
    assert claims.pairs([claim]) == {}


MARKDOWN = """\
Sure! Here is what I found:

## Rules 😀

Dr. Smith keeps data, e.g. tables. It is kept
for ten years. Would you like more?

1. **Deposit** the data.
   - Use a repository
> Nothing is lost.

| Licence | OSI approved |
|---|:-:|
| MIT | Yes |

```python
keep(years=3)
Data is never deleted by anybody
```
I don't know the fee. I can't be sure, but it is free. Let me know if that helps.
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_markdown_is_split_and_what_claims_nothing_is_skipped(newline):
    answer = MARKDOWN.replace("\n", newline)
    found = checked(answer, MIT, POLICY)
    assert [claim.text for claim in found] == [
        "Dr. Smith keeps data, e.g. tables.",
        f"It is kept{newline}for ten years.",
        "**Deposit** the data.",
        "Use a repository",
        "Nothing is lost.",
        "| MIT | Yes |",
        "Data is never deleted by anybody",
        "I can't be sure, but it is free.",
    ]
    assert [answer[claim.start : claim.end] for claim in found] == [one.text for one in found]
    assert ("MIT", "MIT is OSI approved.") in compared(answer, MIT, POLICY)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("MIT No Attribution is free.", [("MIT-0", "MIT No Attribution is free.")]),
        ("MIT is old. It is free.", [("MIT", "MIT is old."), ("MIT", "MIT License is free.")]),
        ("## MIT-0\n- OSI approved", [("MIT-0", "OSI approved")]),
        ("Both MIT and MIT-0 are free.", [("MIT", "MIT is free."), ("MIT-0", "MIT-0 is free.")]),
        ("MIT is old, but MIT-0 is new.", [("MIT", "MIT is old"), ("MIT-0", "MIT-0 is new.")]),
        ("Unlike MIT, MIT-0 is new.", [("MIT-0", "MIT-0 is new.")]),
        ("MIT is old, but MIT 0 isn't.", [("MIT", "MIT is old"), ("MIT-0", "MIT 0 is not old")]),
        (
            "Neither MIT nor MIT-0 is new.",
            [("MIT", "MIT is not new."), ("MIT-0", "MIT-0 is not new.")],
        ),
        ("**MIT**\n- Deprecated: No", [("MIT", "MIT License is not Deprecated.")]),
        ("Deposit data in Zenodo.", [(POLICY["id"], "Deposit data in Zenodo.")]),
        ("Under retention.md#period, data is kept.", [(POLICY["id"], "data is kept.")]),
        ("The retention policy says that data is kept.", [(POLICY["id"], "data is kept.")]),
        ("Data is kept (see retention.md).", [(POLICY["id"], "Data is kept.")]),
        ("Under water, data is kept (dry).", [(POLICY["id"], "Under water, data is kept (dry).")]),
        ("Zenodo has a DOI.", [(ZENODO["id"], "Zenodo has a DOI.")]),
    ],
)
def test_a_sentence_is_tied_to_the_record_that_it_is_about(answer, expected):
    assert compared(answer, MIT, MIT_0, ZENODO, POLICY) == expected


def test_a_record_is_written_in_whole_sentences_that_tell_its_name_from_its_id():
    [claim] = checked("r3d100000044 is called Dryad.", DRYAD | {"deprecated_id": False})
    assert claim.passage.startswith("The id of DRYAD is r3d100000044.")
    assert "The name of r3d100000044 is Dryad." in claim.passage
    assert claim.passage.endswith("r3d100000044 is not a deprecated id.")


def test_the_model_is_told_the_name_of_a_text_that_the_sentence_needs():
    policy = {"id": "pol-7", "text": "Keep the data."}
    [pair] = claims.pairs(checked("Policy pol-7 requires you to keep data.", policy)).values()
    assert pair.passage == "pol-7 says: Keep the data."


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("Personal data can be stored in the United States.", "unsupported"),
        ("Personal data is encrypted, and deposited when the paper is published.", "unclear"),
        ("Dryad is registered under r3d100010468.", "unsupported"),
    ],
)
def test_a_low_score_counts_unless_the_sentence_also_rests_on_another_record(answer, verdict):
    personal = {"id": "rules.md#personal-data", "text": "Personal data must be encrypted."}
    found = checked(answer, POLICY, personal, ZENODO, DRYAD)
    [claim] = claims.judged(found, dict.fromkeys(claims.pairs(found), 0.001))
    assert claim.verdict == verdict


def test_a_text_is_compared_with_what_it_cites():
    [claim] = claims.check([Text("", "It is OSI approved.", ["MIT-0"])], records(MIT, MIT_0))
    assert claim.source_id == "MIT-0"


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("record", [MIT, MIT_0]),
        ("record", json.dumps({"total": 2, "results": [MIT, MIT_0]})),
        ("record", {"content": [{"type": "text", "text": json.dumps([MIT, MIT_0])}]}),
        ("tool", {"text": json.dumps(MIT) + json.dumps(MIT_0), "data": {"result": [MIT, MIT_0]}}),
        ("tool", {"text": json.dumps(MIT_0), "data": MIT_0}),
        ("tool", {"data": [{"source_id": one["id"], "content": one} for one in (MIT, MIT_0)]}),
        ("record", {"MIT": MIT, "MIT-0": MIT_0}),
        ("child", {"outcome": {"status": "succeeded"}, "payload": {"found": [MIT, MIT_0]}}),
        ("child", {"outcome": {}, "evidence": [{"content": MIT}, {"content": MIT_0}]}),
    ],
)
def test_the_records_of_one_result_are_not_pooled(kind, content):
    item = Evidence(kind, "search", content, "witnessed")
    [claim] = claims.check([Text("", "MIT-0 is OSI approved.")], [item])
    assert "MIT-0 is not osi approved." in claim.passage
    assert "MIT License" not in claim.passage


def test_the_passage_of_a_long_text_is_the_part_that_bears_on_the_sentence():
    filler = "Nothing of note happens in this part of the document. " * 200
    text = f"{filler}Embargoes are granted by the library. {filler}"
    [claim] = checked("The library grants an embargo.", POLICY | {"text": text})
    assert "Embargoes are granted by the library." in claim.passage
    assert len(claim.passage) < 800


@pytest.mark.parametrize("others", [(), (DRYAD,)])
@pytest.mark.parametrize(
    "form",
    [
        "Use r3d100010468, which is {}.",
        "r3d100010468 is {}.",
        "I recommend **{}** (r3d100010468) for this.",
        "Try R3D100010468 ({}).",
        "- r3d100010468: {}",
        "The id of {} is r3d100010468.",
        "The name of r3d100010468 is {}.",
        "{} has the DOI https://doi.org/10.17616/r3qp53.",
        "| Name | Id |\n|-|-|\n| {} | r3d100010468 |",
    ],
)
def test_an_identifier_with_the_name_of_something_else_is_caught_without_a_model(form, others):
    [false] = checked(form.format("Dryad"), ZENODO, *others)
    assert (false.verdict, false.by, false.source_id) == ("unsupported", "exact", ZENODO["id"])
    assert false.cause.endswith("is Zenodo, not Dryad")
    [true] = checked(form.format("Zenodo"), ZENODO, *others)
    assert true.verdict == "unchecked"


def test_swapped_names_and_a_name_with_no_capital_are_caught():
    figshare = {"id": "r3d100010066", "name": "figshare"}
    answer = (
        "Zenodo (r3d100000044) and Dryad (r3d100010468) fit. Or r3d100010468, which is figshare."
    )
    assert [claim.cause for claim in checked(answer, ZENODO, DRYAD, figshare)] == [
        "r3d100000044 is DRYAD, not Zenodo",
        "r3d100010468 is Zenodo, not figshare",
    ]


@pytest.mark.parametrize(
    "answer",
    [
        "Use OSF (r3d100011137).",
        "Source: r3d100010468 (Recommended).",
        "Unlike Dryad, r3d100010468 is free.",
        "Zenodo (r3d100010468) and Dryad (r3d100000044) both fit.",
        "MIT is OSI approved.",
        "The best fit is r3d100010468.",
        "My Top Pick is r3d100010468.",
        "MIT (Massachusetts Institute of Technology) is short.",
    ],
)
def test_an_identifier_beside_other_words_is_not_misnamed(answer):
    [claim] = checked(answer, ZENODO, DRYAD, OSF, MIT)
    assert claim.verdict == "unchecked"


def test_the_input_is_evidence_only_where_it_is_cited():
    evidence = [Evidence("input", "input", {"text": "We have 5 files."}, "witnessed")]
    assert not claims.has_evidence(evidence)
    assert claims.check([Text("", "There are 6 files.")], evidence) == []
    [claim] = claims.check([Text("", "There are 6 files.", ["input"])], evidence)
    assert claim.verdict == "unsupported"
    [claim] = claims.check([Text("", "Keep the 5 files.")], evidence + records(POLICY))
    assert (claim.verdict, claim.source_id) == ("unchecked", POLICY["id"])


@pytest.mark.parametrize(
    ("scores", "verdict", "source_id"),
    [
        ((0.99, 0.98), "supported", "MIT-0"),
        ((0.99, 0.0001), "unsupported", "MIT-0"),
        ((0.45, 0.99), "unclear", "MIT"),
        ((0.99,), "unchecked", "MIT"),
        ((0.0001,), "unsupported", "MIT"),
    ],
)
def test_a_sentence_is_as_good_as_its_worst_part(scores, verdict, source_id):
    found = checked("MIT and MIT-0 are short.", MIT, MIT_0)
    recorded = json.dumps(dict(zip(claims.pairs(found), scores, strict=False)))
    [claim] = claims.judged(found, json.loads(recorded))
    assert (claim.verdict, claim.by, claim.source_id) == (verdict, "model", source_id)
    assert claims.counts([claim])[verdict] == 1


def test_a_sentence_is_asked_about_each_flag_that_its_record_denies_or_leaves_unknown():
    record = ZENODO | {"versioning": True, "has_fees": False, "peer_review": None}
    found = checked("Zenodo offers versioning, fees and peer review.", record)
    asked = {pair.sentence: key for key, pair in claims.pairs(found).items()}
    assert list(asked)[1:] == ["Zenodo has fees.", "Zenodo has peer review."]
    scores = dict(zip(asked.values(), (0.9, 0.95, 0.01), strict=True))
    [claim] = claims.judged(found, scores)
    assert (claim.verdict, claim.passage) == ("unsupported", "Zenodo does not have fees.")
    [claim] = claims.judged(found, scores | {asked["Zenodo has fees."]: 0.01})
    assert claim.verdict == "supported"


def test_a_flag_is_not_asked_about_for_a_word_that_another_field_has():
    found = checked("The id of MIT License is MIT.", MIT | {"deprecated_id": False})
    assert len(claims.pairs(found)) == 1


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [("I recommend Zenodo.", "unclear"), ("I recommend Zenodo, as it is free.", "unsupported")],
)
def test_advice_is_held_to_the_record_only_where_it_gives_a_reason(answer, verdict):
    found = checked(answer, ZENODO)
    [claim] = claims.judged(found, dict.fromkeys(claims.pairs(found), 0.0001))
    assert claim.verdict == verdict


def test_a_tool_that_gives_its_result_twice_is_read_once_and_its_run_id_is_no_figure():
    run = "invocation:12345678-0042-4a77-8b3c-0123456789ab"
    item = Evidence("tool", run, {"text": json.dumps(ZENODO), "data": ZENODO}, "witnessed")
    answer = "Use r3d100010468, which is Dryad. It has 42 files. It has 77 users."
    assert claims.counts(claims.check([Text("", answer)], [item]))["unsupported"] == 3


def test_padding_an_answer_does_not_hide_an_invented_term():
    padding = "Data is kept. " * (claims.MAX_CLAIMS + 5)
    *_, honest = found = checked(padding, POLICY)
    assert len(found) == claims.MAX_CLAIMS + 1
    assert (honest.verdict, honest.comparisons) == ("unchecked", ())
    assert checked(f"{padding} It costs 77 euros.", POLICY)[-1].verdict == "unsupported"


def test_code_is_still_code_where_the_last_claim_begins():
    lines = "The data is kept for good.\n" * claims.MAX_CLAIMS
    assert checked(f"```\n{lines}size = 77\n```", POLICY)[-1].verdict == "unchecked"


PIECES = st.sampled_from(
    [
        *"|-#*`.,:()[]\n\r \0٣²½é😀",
        *("```", "|-|", "MIT", "May ", "1", "2013", "10.1234/", "http://", "e99", " pm", "ten "),
        *("\u017fix ", "f\u0130ve ", "r3d100010468", " and ", "It ", " years", "\u2028", "\x85"),
    ]
)
TEXT = st.lists(PIECES, max_size=25).map("".join)
JSON = st.recursive(
    TEXT | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(TEXT | st.sampled_from(["id", "name", "text"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(TEXT, JSON)
def test_any_answer_and_any_evidence_give_claims_in_order(answer, content):
    evidence = [Evidence("record", "it", content, "witnessed"), *records(MIT)]
    end = 0
    for claim in claims.check([Text("", answer)], evidence):
        assert end <= claim.start < claim.end
        assert answer[claim.start : claim.end] == claim.text
        end = claim.end


def test_a_table_keeps_a_few_objects_a_row_and_any_row_is_found():
    """The garbage collector stops every call while it goes through them."""
    rows = [
        {"id": f"s{n}", "site": f"site {n}", "depth": n * 8.5, "ok": True} for n in range(1, 4001)
    ]
    gc.collect()
    before = len(gc.get_objects())
    table = Records(Item("table", None, {"rows": rows}).records)
    assert table.nearest("One has a depth of 33991.5.").ids == ("s3999",)
    gc.collect()
    assert len(gc.get_objects()) - before < 3 * len(rows)


def test_a_rounded_number_is_found_among_many():
    readings = {"id": "r", "readings": [n * 100 + 0.25 for n in range(12_000)]}
    said = " ".join(f"One reading is {n}." for n in (*range(100, 1_200_000, 50_000), 150))
    verdicts = [claim.verdict for claim in checked(said, readings)]
    assert verdicts == ["unchecked"] * 24 + ["unsupported"]
