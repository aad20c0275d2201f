"""Precision and recall of the privacy gate by kind, and its time on hostile text.

    python benchmarks/privacy.py [--errors] [--speed] [--data FOLDER]

A value counts as caught only if all of it is removed, as its own kind. The detectors are developed
against tests/checks/test_privacy_gate.py, not against these sets; docs/accuracy.md states the
exception. `--data` adds each line of a folder's files as a negative.
"""

import argparse
import hashlib
import random
import string
import time
import uuid
from collections import Counter
from pathlib import Path

import phonenumbers
from faker import Faker
from stdnum import issn
from stdnum.iso7064 import mod_11_2

from dd_harness.checks.detectors import Finder
from dd_harness.checks.privacy import screen
from dd_harness.domain.profile import KINDS, Policy

ROOT = Path(__file__).parents[1]
POLICY = Policy.model_validate("redact")
LOCALES = ["en_GB", "en_US", "de_DE", "fr_FR", "nl_NL", "es_ES", "it_IT", "pl_PL", "pt_PT", "sv_SE"]
FRAMES = ["{}", "It is {}, I think.", "Details: {}.", "a,{},b", "(see {})", "Bitte {} verwenden"]
EACH = 500

# Model-labelled. The value stands between the bars.
SENTENCES = {
    "email": [
        "Corresponding author: |m.okafor@physics.example.ac.za|; data on request.",
        "<a href='mailto:|data-steward@lib.example.edu|?subject=DMP'>write</a>",
        "To avoid spam: |lena.berg [at] example [dot] se|",
        "You can write to |lena at example dot org| any time.",
        "From: Wei Zhang <|w_zhang88@example.com.cn|>",
    ],
    "phone": [
        "Participant 12 asked us to ring her on |07400 123 456| after six.",
        "Kontakt: Tel. |0221/4710-123|, Raum 4",
        "My number is |612 345 678|.",
        "Front desk |+61 2 5550 1234| ext. 12",
        "Joignable au |06.39.98.12.34| le matin",
    ],
    "card": [
        "Charge the fee to |4242 4242 4242 4242| exp 04/29.",
        "amex |371449635398431| was declined",
        "The card is |6011-0009-9013-9424|; do not store it.",
    ],
    "iban": [
        "Reimburse to IBAN:|NL91 ABNA 0417 1643 00| BIC ABNANL2A",
        "RIB |FR14 2004 1010 0505 0001 3M02 606| merci",
    ],
    "api_key": [
        "export ZENODO_TOKEN=|q8Hn2LrT5vXc9BkM4wZp7YdF3sJg6AeU|",
        "curl -H 'X-Dataverse-key: |7c1e5a90-3b2d-4f68-9a47-d05e8b6c2f13|' localhost",
        "I log in with password: |Tr0ub4dor&3x|",
        "here it is |q8Hn2LrT5vXc9BkM4wZp7YdF3sJg6AeU|, keep it safe",
    ],
    None: [
        "Funded under grant 101017536 and EP/T022221/1; see arXiv:2301.01234.",
        "PMID 31452104, PMC6707543, ROR 05dxps055, Funder ID 501100000780.",
        "The call for proposals 2024-2027 closes on 15.03.2025 at 17:00.",
        "Cell count was 12500000 per ml, and cell line CVCL_0030 was used.",
        "Masses in grams: 3750 3800 3250 3450 3650 3625 4675 3475.",
        "Shelf mark QA76.73.P98 2019, pp. 1021-1034, accession GSE123456.",
        "The file has 4 294 967 296 bytes and cost EUR 1.250.000,00.",
        "Each token is counted; the secret of good metadata is consistency.",
    ],
}


def framed(chance, kind, values, frames=FRAMES):
    for value in values:
        before, after = chance.choice(frames).split("{}")
        yield kind, before, value, after


def example_numbers(form):
    kinds = phonenumbers.PhoneNumberType.FIXED_LINE, phonenumbers.PhoneNumberType.MOBILE
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        for number in filter(
            None, (phonenumbers.example_number_for_type(region, k) for k in kinds)
        ):
            yield phonenumbers.format_number(number, form)


def sets(data):
    """Each set's name, and its cases: kind (or None), text before, value, text after."""
    chance, form = random.Random(2), phonenumbers.PhoneNumberFormat
    Faker.seed(2)
    fakers = [Faker(locale) for locale in LOCALES]

    def made(make):
        return [str(make(fakers[i % len(fakers)])) for i in range(EACH)]

    def noise(length, letters=string.ascii_letters + string.digits):
        return "".join(chance.choices(letters, k=length))

    def orcid(_):
        digits = "0000000" + chance.choice("123") + noise(7, string.digits)
        digits += mod_11_2.calc_check_digit(digits)
        return "-".join(digits[i : i + 4] for i in range(0, 16, 4))

    def serial(_):
        digits = noise(7, string.digits)
        return issn.format(digits + issn.calc_check_digit(digits))

    keys = [("sk-ant-api03-", 95), ("ghp_", 36), ("glpat-", 20), ("hf_", 34), ("sk_live_", 24)]
    national = list(example_numbers(form.NATIONAL))
    positives = {
        "Faker": ("email", made(lambda fake: fake.free_email())),
        "libphonenumber, international": ("phone", example_numbers(form.INTERNATIONAL)),
        "libphonenumber, E.164": ("phone", example_numbers(form.E164)),
        "libphonenumber, national, no label": ("phone", national),
        "Faker, card": ("card", made(lambda fake: fake.credit_card_number())),
        "Faker, IBAN": ("iban", made(lambda fake: fake.iban())),
        "issuers' forms": ("api_key", [start + noise(length) for start, length in keys * 100]),
    }
    for name, (kind, values) in positives.items():
        yield name, framed(chance, kind, values)
    labels = ["Phone: {}", "Please call {} today."]
    yield "libphonenumber, national, labelled", framed(chance, "phone", national, labels)
    negatives = {
        "ORCID iDs": orcid,
        "ISSNs": serial,
        "DOIs": lambda fake: fake.doi(),
        "ISBNs": lambda fake: chance.choice([fake.isbn10, fake.isbn13])(chance.choice(["-", ""])),
        "dates": lambda fake: fake.date(chance.choice(["%F", "%d.%m.%Y", "%m/%d/%y %T", "%Y%m%d"])),
        "timestamps": lambda _: chance.randrange(10**9, 2 * 10**9) * chance.choice([1, 1001]),
        "hashes": lambda _: hashlib.sha256(chance.randbytes(8)).hexdigest(),
        "UUIDs": lambda _: uuid.UUID(bytes=chance.randbytes(16)),
        "coordinates": lambda fake: f"{fake.latitude():+}, {fake.longitude():+}",
        "versions and addresses": lambda fake: chance.choice([fake.ipv4, fake.user_agent])(),
    }
    for name, make in negatives.items():
        yield name, framed(chance, None, made(make))
    for kind, sentences in SENTENCES.items():
        cases = [(kind, *(s.split("|") if kind else ("", s, ""))) for s in sentences]
        yield "model-labelled sentences", cases
    yield "SPDX table, lines", lines([ROOT / "data" / "spdx.jsonl"])
    if data.is_dir():
        # The claims sets quote real contact details, so they are no negatives.
        files = (p for p in sorted(data.rglob("*")) if data / "claims" not in p.parents)
        yield "research-data files, lines", lines(p for p in files if p.is_file())


def lines(paths):
    for path in paths:
        for line in filter(str.strip, path.read_text("utf-8", "replace").splitlines()):
            yield None, "", line, ""


def accuracy(data, errors):
    caught, given, false = Counter(), Counter(), Counter()
    print("| Set | Kind | Cases | Caught | False alarms |\n|---|---|---|---|---|")
    for name, cases in sets(data):
        count = right = alarms = 0
        for kind, before, value, after in cases:
            text, start, end = before + value + after, len(before), len(before + value)
            hits = Finder(POLICY).find(text)
            own = [hit for hit in hits if hit[2] == kind and hit[0] < end and hit[1] > start]
            whole = any(hit[0] <= start and hit[1] >= end for hit in own)
            false.update(hit[2] for hit in hits if hit not in own)
            count, right, alarms = count + 1, right + whole, alarms + len(hits) - len(own)
            if errors and (hits != own or (kind and not whole)):
                print("   ", repr(text[:120]), [(text[a:b], k) for a, b, k in hits])
        caught[kind] += right
        given[kind] += count
        print(f"| {name} | {kind or 'none'} | {count} | {right if kind else ''} | {alarms} |")
    print("\n| Kind | Values | Precision | Recall |\n|---|---|---|---|")
    for kind in KINDS:
        precision, recall = caught[kind] / (caught[kind] + false[kind]), caught[kind] / given[kind]
        print(f"| {kind} | {given[kind]} | {precision:.3f} | {recall:.3f} |")


def speed():
    chance = random.Random(3)
    units = [
        "Open data, 2024. ",
        "1",
        "0 ",
        "+1 ",
        "a@",
        "a@b.",
        "a@b.co ",
        "eyJ",
        "token=",
        "://a:",
    ]
    units += ["4111 ", "DE89 ", "10.1000/", "password:", "0-"]
    texts = {repr(unit): unit * (2**22 // len(unit)) for unit in units}
    numbers = (f"0{chance.randrange(99)} {chance.randrange(10**8)}, " for _ in range(350_000))
    texts["distinct phone-like numbers"] = "".join(numbers)
    print("| Text, repeated | CPU s, 1 MiB | CPU s, 4 MiB |\n|---|---|---|")
    for name, text in texts.items():
        times = []
        for size in (2**20, 2**22):
            start = time.process_time()
            screen(POLICY, text[:size])
            times.append(f"{time.process_time() - start:.2f}")
        print(f"| {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--errors", action="store_true", help="print each case that goes wrong")
    parser.add_argument("--speed", action="store_true", help="measure time instead")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    arguments = parser.parse_args()
    speed() if arguments.speed else accuracy(arguments.data, arguments.errors)
