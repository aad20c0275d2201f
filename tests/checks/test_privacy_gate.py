"""The privacy gate's pure part: what it finds, what it leaves, and how it rewrites."""

import base64
import hashlib
import random
import subprocess
import sys
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dd_harness.base.config import ConfigFile
from dd_harness.base.errors import ConfigError
from dd_harness.checks.privacy import screen, screen_parts
from dd_harness.domain.profile import Policy, Privacy

REDACT = Policy.model_validate("redact")
MAIL, CARD, IBAN = "ada@example.org", "4111111111111111", "GB82 WEST 1234 5698 7654 32"
NOISE = "Zx81Qw7Lm3" * 10  # keys are put together here, so that no scanner takes them for real
FOUND = {
    "email": [MAIL, "j.o'neil+x@mail.uni.ac.uk", "zoë@müller.de", "ada%40example.org"],
    "phone": [
        *("+44 20 7946 0958", "+442079460958", "+44 (0)20 7946 0958", "+33 1 99 00 12 34"),
        *("(415) 555-2671", "415-555-2671", "1-800-555-0199", "020 7946 0958", "030 23125 123"),
        *("0044 20 7946 0958", "+44\u00a020\u00a07946\u00a00958", "+1\u2011415\u2011555\u20112671"),
        *("+1 (415) 555-2671", "07400 123456", "01 99 00 12 34", "+49 30 / 23125123"),
    ],
    "card": [CARD, "4111 1111 1111 1111", "5555-5555-5555-4444", "3782 822463 10005"],
    "iban": [IBAN, IBAN.lower(), "DE89370400440532013000", "BE68 5390 0754 7034"],
    "api_key": [
        *("sk-proj-" + NOISE, "ghp_" + NOISE[:36], "AKIA" + NOISE[:16].upper(), "hf_" + NOISE[:34]),
        *("AIza" + NOISE[:35], f"eyJ{NOISE}.{NOISE}.{NOISE}"),
        "-----BEGIN {0}-----\n{1}\n-----END {0}-----".format("RSA PRIVATE KEY", NOISE),
    ],
}
KEPT = [
    *("0000-0002-1825-0097", "https://orcid.org/0009-0002-1694-233X", "0000 0001 2281 955X"),
    *("10.5281/zenodo.4111111111111111", "doi:10.1002/0470841559.ch1", "10.1016/0022-2836(81)9"),
    *("ISSN 0317-8471", "2049-3630", "978-3-16-148410-0", "0-306-40615-2", "ISBN 0 306 40615 2"),
    *("2024-05-21", "01.02.2024", "01/02/2024 10:30", "2024-05-21T10:00:00+01:00", "1990-2020"),
    *("1716285600000", "20240521103000", "r3d100010468", "v1.20.3", "pkg@1.2.3", "logo@2x.png"),
    *("+51.5073509, -0.1277583", "+44.2079460958", "192.168.100.200", "git@github.com:a/b.git"),
    *("0.4111111111111111", "4111111111111112", "GB83 WEST 1234 5698 7654 32", "+1 234 567"),
    *("api_key=YOUR_API_KEY_GOES_HERE", "the password is required", "nextPageToken=" + NOISE),
    *("41111111-1111-1111-8111-020794609580", "profile:example@v1", "call number 2019-05-21"),
]


@pytest.mark.parametrize(("kind", "value"), [(k, v) for k, values in FOUND.items() for v in values])
def test_a_value_goes_and_its_sentence_stays(kind, value):
    for sentence in ("{}", "Use {}.", "({}) and more", "请联系{}谢谢", r'{{"a": "b\n{}"}}'):
        screened = screen(REDACT, sentence.format(value))
        assert (screened.value, screened.counts) == (
            sentence.format(f"[{kind} removed]"),
            {kind: 1},
        )


@pytest.mark.parametrize("value", KEPT)
def test_identifiers_and_figures_stay(value):
    for text in (value, f"See {value}, please."):
        assert screen(REDACT, text).value is text


def test_hashes_and_uuids_stay():
    chance = random.Random(1)
    ids = [str(uuid.UUID(bytes=chance.randbytes(16))) for _ in range(1000)]
    hashes = [hashlib.new(h, i.encode()).hexdigest() for i in ids for h in ("md5", "sha256")]
    assert screen(REDACT, ids + hashes).counts == {}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Tel. 5550 1234", "Tel. [phone removed]"),
        ({"phoneNumber": 4155552671}, {"phoneNumber": "[phone removed]"}),
        ({"size": 4155552671}, {"size": 4155552671}),
        ({"n": [int(CARD), float(CARD), True]}, {"n": ["[card removed]"] * 2 + [True]}),
        ({"password": "open sesame"}, {"password": "[api_key removed]"}),
        ({"client_secret": NOISE}, {"client_secret": "[api_key removed]"}),
        (f"Authorization: Bearer {NOISE}", "Authorization: Bearer [api_key removed]"),
        ("pg://ada:s3cret@db.example.org/x", "pg://ada:[api_key removed]@db.example.org/x"),
        ("4111 1111 1111 1111 5555 5555 5555 4444 123", "[card removed] [card removed] 123"),
        ("password: Tr0ub4&3x", "password: [api_key removed]"),
        ("?password=Tr0ub4&page=2", "?password=[api_key removed]&page=2"),
        (f"X-Dataverse-key: {NOISE}", "X-Dataverse-key: [api_key removed]"),
        ("cell count 12500000, cell: 5550 1234", "cell count 12500000, cell: [phone removed]"),
        ("CA 94103 415-555-2671", "CA 94103 [phone removed]"),
        ("+44 20 7946 0958 2024", "[phone removed] 2024"),
        ("020 7946 0958 020 7946 0959", "[phone removed] [phone removed]"),
        ({MAIL: 1, "b@example.org": 2}, {"[email removed]": 1, "[email removed] #2": 2}),
    ],
)
def test_names_neighbours_and_numbers_count(value, expected):
    assert screen(REDACT, value).value == expected


def test_a_region_makes_its_bare_numbers_phone_numbers():
    assert screen(REDACT, "02079460958").counts == {}
    assert screen(Policy(phone="redact", phone_regions="gb"), "02079460958").counts == {"phone": 1}


def test_each_kind_has_its_own_action():
    screened = screen(Policy(email="redact", card="refuse"), [MAIL, MAIL, CARD, IBAN])
    assert screened.value == ["[email removed]", "[email removed]", "[card removed]", IBAN]
    assert (screened.counts, screened.refused) == ({"email": 2, "card": 1}, ("card",))


def test_citations_and_protocol_ids_stay_and_the_original_is_not_changed():
    cited = {"source_id": MAIL, "content_hash": "0" * 64, "snapshot_ref": MAIL, "quote": MAIL}
    value = {"taskId": CARD, "cited": cited, "other": {"source_id": MAIL}}
    assert screen(REDACT, value).value == {
        "taskId": CARD,
        "cited": cited | {"quote": "[email removed]"},
        "other": {"source_id": "[email removed]"},
    }
    assert cited["quote"] == MAIL


def test_a_value_is_found_wherever_a_stream_cuts_it():
    text = f"Mail {MAIL} or pay {IBAN} now"
    for size in range(1, len(text)):
        parts = [{"text": text[i : i + size]} for i in range(0, len(text), size)]
        screened = screen_parts(REDACT, parts, joined=True).value
        assert len(screened) == len(parts)
        assert "".join(p["text"] for p in screened) == screen(REDACT, text).value
    apart = [{"text": "ada@"}, {"text": "example.org"}]
    assert screen_parts(REDACT, apart, joined=False).value is apart


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_is_screened_in_its_own_encoding(encoding):
    raw = base64.b64encode(f"Zoë;{MAIL}\r\n".encode(encoding)).decode()
    part = {"raw": raw, "filename": f"to {MAIL}", "metadata": {"n": CARD}}
    [screened] = screen_parts(REDACT, [part]).value
    assert base64.b64decode(screened.pop("raw")) == "Zoë;[email removed]\r\n".encode(encoding)
    assert screened == {"filename": "to [email removed]", "metadata": {"n": "[card removed]"}}


@pytest.mark.parametrize("content", [b"\x89PNG\r\n\x1a\n\0\0", b"%PDF-1.7 plain"])
def test_a_file_that_cannot_be_read_gets_the_strictest_action(content):
    raw = base64.b64encode(content).decode()
    parts = [{"raw": raw}, {"url": f"data:image/png;base64,{raw}"}]
    assert raw not in str(screen_parts(REDACT, parts).value)
    assert screen_parts(Policy(email="redact", card="refuse"), parts).refused == ("binary",)
    assert screen_parts(Policy(card="refuse", binary="allow"), parts).value is parts


PIECES = st.sampled_from([*KEPT, *(v for vs in FOUND.values() for v in vs), *" -.:@1", "phone "])
TEXTS = st.lists(PIECES | st.text(max_size=3), max_size=8).map("".join)
NAMES = TEXTS | st.sampled_from(["password", "token", "fax"])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(NAMES, TEXTS, max_size=3))
def test_screening_twice_changes_nothing_more(value):
    once = screen(REDACT, value).value
    assert len(once) == len(value)
    assert screen(REDACT, once).value is once


def test_a_policy_that_allows_everything_loads_no_library():
    code = (
        "import sys; from dd_harness.checks import privacy;"
        "from dd_harness.domain import profile;"
        "privacy.screen(profile.Privacy().stored, 'a@example.org');"
        "sys.exit('phonenumbers' in sys.modules or 'stdnum' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_rules_come_back_from_their_stored_form():
    rules = Privacy(external="refuse", stored={"iban": "redact", "phone_regions": ["de"]})
    assert Privacy.model_validate(rules.model_dump(mode="json", exclude_defaults=True)) == rules
    assert Privacy(external="allow").model_dump(exclude_defaults=True) == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stored: mask", "give allow, redact or refuse"),
        ("stored: {emails: redact}", "did you mean 'email'"),
        ("stored: {phone_regions: [UK]}", "'UK' is no region"),
    ],
)
def test_a_mistake_in_the_rules_is_named(tmp_path, text, cause):
    (path := tmp_path / "privacy.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        ConfigFile(path).read(Privacy)
