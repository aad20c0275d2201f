"""Writes true and false claims about records, as lines for `dd-harness claims check`.

    python benchmarks/claims.py --records 4 --seed 2 > claims.jsonl
    DD_CLAIMS_MODEL=default dd-harness claims check claims.jsonl

The records are the SPDX licences in data/, or those of `--from`, a file of such lines whose
evidence is a flat record with a `name`. A false claim negates a flag, or has the value that another
record has for the field. With several records, that other record is in the evidence too.
"""

import argparse
import json
import random
from pathlib import Path

SPDX = Path(__file__).parent.parent / "data/spdx.jsonl"
FLAGS = {
    "osi_approved": [
        ("{} is OSI approved.", "{} is not OSI approved."),
        ("{} is an OSI-approved licence.", "{} isn't an OSI-approved licence."),
        ("The OSI has approved {}.", "The OSI has not approved {}."),
        (
            "{} is approved by the Open Source Initiative.",
            "{} is not approved by the Open Source Initiative.",
        ),
    ],
    "fsf_libre": [
        ("{} is FSF libre.", "{} is not FSF libre."),
        ("The FSF lists {} as libre.", "The FSF does not list {} as libre."),
        ("{} is considered free by the FSF.", "{} is not considered free by the FSF."),
    ],
    "deprecated_id": [
        ("{} is deprecated.", "{} is not deprecated."),
        ("The identifier {} has been deprecated.", "The identifier {} has not been deprecated."),
    ],
}
VALUES = ["The {field} of {who} is {value}.", "{who} has the {field} {value}.",
          "{who}'s {field} is {value}."]  # fmt: skip


def claim(record, other, true, rng):
    fields = [k for k in record if k in FLAGS or other.get(k, record[k]) != record[k]]
    field = rng.choice([k for k in fields if "id" in record or k != "name"])
    who = rng.choice([record[k] for k in ("id", "name") if k in record and k != field])
    if field in FLAGS:
        return rng.choice(FLAGS[field])[record[field] != true].format(who)
    value = (record if true else other)[field]
    return rng.choice(VALUES).format(field=field, who=who, value=value)


def comparable(record, other):
    return other["name"] != record["name"] and any(
        key != "name" and other.get(key, value) not in value and value not in other[key]
        for key, value in record.items()
        if isinstance(value, str)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=1, help="in the evidence of each claim")
    parser.add_argument("--claims", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--from", dest="file", type=Path)
    options = parser.parse_args()
    records = [json.loads(line) for line in (options.file or SPDX).read_bytes().splitlines()]
    if options.file:
        firsts = (line["evidence"][0] for line in records)
        flat = ({k: v for k, v in one.items() if isinstance(v, str)} for one in firsts)
        records = list({one["name"]: one for one in flat if "name" in one}.values())
    rng = random.Random(options.seed)
    # Most licences have no flag set, so those that have are drawn more often.
    weights = [1 + 4 * sum(record.get(flag, 0) for flag in FLAGS) for record in records]
    for number in range(options.claims):
        others = []
        while len(others) < options.records:
            [record] = rng.choices(records, weights)
            others = [one for one in rng.choices(records, weights, k=40) if comparable(record, one)]
        true = number % 2 == 0
        evidence = [record, *others[: options.records - 1]]
        text = claim(record, others[0], true, rng)
        rng.shuffle(evidence)
        print(json.dumps({"id": number, "evidence": evidence, "text": text, "supported": true}))


if __name__ == "__main__":
    main()
