"""A number, date, URL or identifier must be in the evidence or the question, in any spelling."""

import json

import pytest
from support.processes import shared_file

from dd_harness.checks.claims import Text, check
from dd_harness.domain.evidence import Evidence

FILLER = Evidence("record", "more", "Nothing is here. " * 400, "witnessed")


def causes(answer, content, question=""):
    """Long evidence is first searched for a term as it is written, which must change nothing."""
    evidence = [Evidence("record", "it", content, "witnessed")]
    short, long = (
        check([Text("", answer)], one, question) for one in (evidence, [*evidence, FILLER])
    )
    assert short and [claim.cause for claim in short] == [claim.cause for claim in long]
    return [claim.cause for claim in short if claim.verdict == "unsupported"]


@pytest.mark.parametrize(
    ("held", "same", "other"),
    [
        ("ten years", "10 years", "11 years"),
        ("10 years", "ten years", "six years"),
        (10, "10.0", "10.5"),
        (10.0, "10", "100"),
        ("ten years", "120 months", "ten months"),
        ("a year", "12 months", "18 months"),
        ("twenty-five", "25", "20"),
        ("one hundred and five", "105", "150"),
        (1500, "1,500", "1,050"),
        (1500, "fifteen hundred", "sixteen hundred"),
        ("1 500", "1500", "2500"),
        ("3,5", "3.5", "3.6"),
        ("2.916.709 results", "2,916,709", "2,916,790"),
        (2916709, "2.9 million", "3.9 million"),
        (2916709, "about 3,000,000", "about 5,000,000"),
        (3.14159, "3.14", "3.15"),
        (0.25, "25%", "35%"),
        ("50 GB", "50GB", "50 TB"),
        ("2013-05-08", "8 May 2013", "5 August 2013"),
        ("2013-05-08T10:00:00Z", "May 8th, 2013", "May 9th, 2013"),
        ("2013-05-08", "May 2013", "June 2013"),
        ("2013-05-08", "2013", "2014"),
        ("the 8th of May 2013", "2013-05-08", "2013-08-05"),
        ("Sept. 3, 2020", "03/09/2020", "04/09/2020"),
        ("17:0-21:0", "9 PM", "9 AM"),
        ("2023-11-28T18:30:00", "6:30 p.m.", "6:00 p.m."),
        ("https://doi.org/10.17616/R3QP53", "doi:10.17616/r3qp53", "doi:10.17616/R3QP54"),
        ("10.5281/zenodo.123", "https://dx.doi.org/10.5281/ZENODO.123", "10.5281/zenodo.12"),
        ("https://www.zenodo.org/", "[it](http://zenodo.org)", "https://zenodo.org/made-up"),
        ("https://zenodo.org/contact", "zenodo.org", "zenodo.com"),
        ("https://a.org/x_(y)", "(https://a.org/x_(y))", "https://a.org/x_(z)"),
        ("info@zenodo.org", "INFO@zenodo.org", "help@zenodo.org"),
        ("r3d100010468", "R3D100010468", "r3d100010469"),
        ("https://re3data.org/repository/r3d100010468", "`r3d100010468`", "r3d100099999"),
        ("https://orcid.org/0000-0002-1825-0097", "0000-0002-1825-0097", "0000-0002-1825-0098"),
        ("https://ror.org/01ggx4157", "01ggx4157", "01ggx4158"),
        ("978-0-306-40615-7", "9780306406157", "9780306406164"),
        ("0-306-40615-2", "978-0-306-40615-7", "0-19-852663-6"),
        ("sha256:eaa6ab6f9ecdeb5b", "EAA6AB6F9ECDEB5B", "6 or 256"),
        ("https://a.org/x_y", "https://a.org/x\\_y", "https://a.org/xy"),
        ("Apache License, version 2.0", "Apache-2.0", "Apache-1.1"),
        ("v1.2.3", "1.2.3", "1.2.4"),
        ("ten years, from 2021-03-01", "10 yrs", "three years"),
        ("ten years", "ten full years", "10 more days"),
        (["ten years", "on paper", "locked"], "10 years", "3 years"),
        ("12 months", "kept for a year", "kept for a month"),
        (["GPL-2.0", "CC-BY-3.0"], "gpl-2.0", "GPL-3.0"),
        ("https://www.unibe.ch/rdm", "unibe.ch/rdm", "unibe.ch/data"),
        ("https://www.univie.ac.at/rdm", "univie.ac.at/rdm", "univie.ac.at/data"),
    ],
)
def test_equal_values_match_and_others_do_not(held, same, other):
    assert causes(f"It is {same}.", {"value": held}) == []
    [cause] = causes(f"It is {other}.", {"value": held})
    assert cause.endswith("is in neither the evidence nor the question")


def test_a_term_may_come_from_the_question():
    assert causes("Your 40 GB will fit.", "Up to 50 GB.", "Will 40 GB fit?") == []
    assert causes("Your 40 GB will fit.", "Up to 50 GB.") == [
        "the number 40 GB is in neither the evidence nor the question"
    ]


@pytest.mark.parametrize(
    "answer",
    [
        "7. Keep it safe [4].",
        "Step 9: Keep it safe (Passage 8).",
        "One way is to keep it safe, and there are two more.",
        "It has 3 formats.",
        "It is checked twice a year.",
        "It is in re3data and B2SHARE.",
    ],
)
def test_numbering_references_and_counts_are_not_figures(answer):
    assert causes(answer, {"formats": ["csv", "tsv", "json"]}) == []


@pytest.mark.parametrize(
    "answer", ["Have you seen https://made.up/x?", "```sh\ncurl -m 5 https://made.up/x\n```"]
)
def test_an_invented_address_is_found_where_nothing_else_is_claimed(answer):
    [cause] = causes(answer, "Nothing here.")
    assert "https://made.up/x" in cause


def test_few_sentences_that_people_found_supported_are_flagged():
    flagged = []
    for line in shared_file("claims/ragtruth_qa.jsonl").read_bytes().splitlines()[::3]:
        row = json.loads(line)
        if row["supported"]:
            evidence = [Evidence("record", "it", one, "witnessed") for one in row["evidence"]]
            claims = check([Text("", row["text"])], evidence, row["question"])
            flagged += [claim.verdict == "unsupported" for claim in claims]
    assert len(flagged) > 300
    assert sum(flagged) <= len(flagged) / 100


@pytest.mark.parametrize(
    ("said", "held"),
    [
        ("10", "It has 2010 files, 110 users and 10.5 points"),
        ("500", "It has 1,500 files"),
        ("10 months", "It is kept for 110 months, or 10 years"),
        ("twenty", "It has twenty-five files"),
        ("zenodo.org/x", "It is at https://zenodo.org/xy"),
    ],
)
def test_a_term_is_not_found_inside_another(said, held):
    assert causes(f"The figure is {said}.", held)


@pytest.mark.parametrize("space", "\xa0\u202f\u2003\u2028\u3000\x85\t")
def test_any_space_reads_as_a_plain_one_in_an_answer_and_in_its_evidence(space):
    said = "The fee is in Annex A{0}. It is 12 francs in the U.S{0}. It is 13 francs here."
    held = "See Annex B{0}. The fee is 12 francs."
    found = causes(said.format(space), held.format(space))
    assert len(found) == 1 and found == causes(said.format(" "), held.format(" "))
