"""How well goals that are not among the examples find their workflow.

    python benchmarks/routing.py [--misses]

The examples and the goals are model-written and model-labelled. The router's constants were fixed
before any goal was written.
"""

import sys
from collections import Counter

from dd_harness.workflows import routing

EXAMPLES = {
    "deposit-readiness": [
        "Is my dataset ready to deposit?",
        "Check the description of my data before I submit it",
        "What is missing before this can go into the repository?",
        "Review my metadata for gaps",
        "Can I upload these files as they are?",
    ],
    "licence-choice": [
        "Which licence should I use for my data?",
        "Can others reuse this commercially?",
        "Is the GPL compatible with MIT?",
        "What does CC BY allow?",
        "I want people to credit me when they share my work",
    ],
    "repository-search": [
        "Where should I publish my dataset?",
        "Find a repository for genomic data",
        "Which archive takes very large files?",
        "Recommend a certified repository in Europe",
        "I need a place that gives my data a DOI",
    ],
    "management-plan": [
        "Help me write a data management plan",
        "What does my funder require in a DMP?",
        "Draft the data section of my grant proposal",
        "How much should I budget for storage during the project?",
        "Update our plan for the mid-term report",
    ],
    "anonymisation": [
        "Remove personal data from my interviews",
        "Can participants be identified from this table?",
        "How do I anonymise survey responses?",
        "Does the GDPR apply to my recordings?",
        "Pseudonymise patient records",
    ],
    "withdrawal": [
        "Delete my deposit",
        "Withdraw a dataset that was published by mistake",
        "Take down a record with errors",
        "Retract version 2 of my data",
        "I uploaded the wrong file and want it removed",
    ],
}
GOALS = {
    "deposit-readiness": """is everything in order for submission | check my metadata please |
        anything missing from this dataset description? | am I ready to upload |
        review this before I deposit it | does my record have gaps | are the files fit to submit |
        look over my title, creators and keywords | is the documentaton complete enough |
        will the curator accept this""",
    "licence-choice": """pick a license for my software | may a company reuse my measurements |
        difference between CC0 and CC BY | are Apache and GPL compatible | which licence is best |
        I want to forbid commercial use | how do I make sure I get credit | what does MIT allow |
        terms for sharing my code | who owns the copyright in my photographs""",
    "repository-search": """where can I put 2 TB of climate simulations |
        find an archive for audio |
        which repository suits archaeology | how do I get a DOI |
        recommend somewhere to publish data |
        is there a certified archive in Canada | best place for genome sequences |
        Zenodo or Dryad? | I need a home for my microscopy images |
        repositories for social science""",
    "management-plan": """write a DMP for Horizon Europe | my funder wants a data plan |
        what goes in the grant's data management section | estimate storage costs for the budget |
        revise the plan for our final report | template for a management plan |
        NSF requirements for proposals | draft a plan for my PhD project |
        how will we back up during fieldwork | what do funders expect about data""",
    "anonymisation": """strip names from these transcripts | anonymize my questionnaire |
        could someone identify a patient here | is this personal data under GDPR |
        pseudonyms for interview participants | de-identify the survey |
        blur faces in my recordings |
        are postcodes identifying | make the responses anonymous | protect my subjects' privacy""",
    "withdrawal": """please delete the record I made yesterday | withdraw my submission |
        take my dataset down | retract the published files |
        I published the wrong version, remove it |
        the deposit was a mistake | unpublish this | get rid of deposit 9f2c |
        our data has errors and must be withdrawn | undo my upload""",
    None: """what is the weather in Leeds | book a room for Tuesday | translate this into French |
        reset my password | how do I fit a mixed model in R | tell me a joke |
        who won the match | order more pipette tips | my laptop will not start |
        summarise this paper | plot my data as a histogram | when is the library open |
        write a cover letter for my job application | how much annual leave do I have |
        find a restaurant near campus | convert these files to PDF | hello |
        can I park here | which journal should I submit my article to | delete my email account""",
}


def main():
    router, counts = routing.Router(EXAMPLES), Counter()
    thresholds = 0.3, routing.THRESHOLD, 0.7, 0.9
    for wanted, listed in GOALS.items():
        for goal in (" ".join(goal.split()) for goal in listed.split("|")):
            assert all(goal not in examples for examples in EXAMPLES.values())
            shares = router.shares(goal)
            counts["in scope" if wanted else "outside"] += 1
            counts["first"] += routing.ranked(shares)[0][0] == wanted
            for threshold in thresholds:
                got = routing.chosen(shares, threshold)
                how = "right" if got == wanted else "wrong" if got else "abstained"
                counts[threshold, bool(wanted), how] += 1
                if "--misses" in sys.argv and threshold == routing.THRESHOLD and got != wanted:
                    print(f"{goal!r}: wanted {wanted}; {routing.candidates(shares)}")
    inside, outside = counts["in scope"], counts["outside"]
    print(f"The right workflow ranks first for {counts['first']} of {inside} goals.\n")
    print(
        f"| Threshold | Right, of {inside} | Wrong | Abstained | Abstained, of {outside} others |"
    )
    print("|---|---|---|---|---|")
    for threshold in thresholds:
        cells = [counts[threshold, True, how] for how in ("right", "wrong", "abstained")]
        print(
            "|", " | ".join(map(str, [threshold, *cells, counts[threshold, False, "right"]])), "|"
        )


if __name__ == "__main__":
    main()
