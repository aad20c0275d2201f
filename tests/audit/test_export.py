"""An export is short and readable, and an outsider can check it and a receipt with public keys."""

import asyncio
import base64
import csv
import json
import shutil

import pytest
from support.accounts import say
from support.ledgers import cli  # noqa: F401
from support.processes import ROOT
from support.stewards import ADA, SAM, office, rule

from dd_harness import Request
from dd_harness.testing import ScriptedAgent
from dd_sdk.hashing import content_hash

# ruff: noqa: F811

FILE = {"raw": base64.b64encode(bytes(300_000)).decode(), "mediaType": "image/png"}
PARTS = [{"text": "Look, é."}, FILE]
ADDRESS = "write to ada@uni-x.org"
RULES = [
    rule("refer", "input.message_text == 'ask'", id="a"),
    rule("deny", "input.message_text == 'kept'", id="b", on="result"),
    rule("deny", "input.message_text == 'denied'", id="c"),
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    async def make(runs):
        agent, privacy = ScriptedAgent("agent", "Fine."), {"stored": {"email": "redact"}}
        async with office(runs, agent, rules=RULES) as o:
            message = {"messageId": "m", "role": "ROLE_USER", "parts": PARTS}
            await o.call(Request("agent", say("Look, é.").input, message=message))
            await o.decide(await o.call(say("ask")))
            for text in ("kept", "denied", 'a "line",\r\n' * 15_000):
                await o.call(say(text))
            o.amend(privacy=privacy)
            await o.call(say(ADDRESS))
        return runs

    return asyncio.run(make(tmp_path_factory.mktemp("made")))


@pytest.fixture
def runs(made, tmp_path):
    return shutil.copytree(made, tmp_path / "runs")


@pytest.fixture
def verify(cli, runs, tmp_path):
    """As an outsider: with the public keys, and no ledger."""
    (keys := tmp_path / "jwks.json").write_text(cli(runs, "store", "keys").out)
    return lambda *arguments: cli(None, "verify", "--jwks", keys, *arguments)


def exported(cli, runs, name, *options):
    done = cli(runs, "runs", "export", "--out", path := runs.parent / name, *options)
    assert done.code == 0, done.err
    return path


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_csv_has_a_short_row_for_each_run(cli, runs):
    rows = rows_of(path := exported(cli, runs, "runs.csv"))
    assert path.stat().st_size < 4000
    assert [row["answer"] for row in rows] == [
        "given",
        "given",
        "withheld",
        "none",
        "given",
        "given",
    ]
    assert [row["approver_id"] for row in rows[:3]] == ["", SAM.id, ""]
    assert [(row["input_tokens"], row["cost"]) for row in rows[2:4]] == [("", ""), ("0", "0")]
    typed = "--principal", " ADA", "--status", "Failed ", "--since", "2020-01-01 "
    (only,) = rows_of(exported(cli, runs, "few.csv", "--withheld", *typed))
    assert (only["invocation_id"], only["principal_id"]) == (rows[2]["invocation_id"], ADA.id)


def test_content_fits_a_csv_reader_and_is_whole_in_jsonl(cli, runs):
    rows = rows_of(exported(cli, runs, "runs.csv", "--content"))
    assert "JSONL has it whole" in rows[4]["input"]
    first = json.loads(exported(cli, runs, "runs.jsonl").read_text().splitlines()[0])
    assert first["request"]["message"]["parts"] == PARTS
    assert exported(cli, runs, "short.jsonl", "--no-content").stat().st_size < 8000
    shown = cli(runs, "runs", "show", first["invocation_id"][-8:]).out
    assert "(300,000 bytes)" in shown and "AAAAAAAA" not in shown


@pytest.mark.parametrize("name", ["runs.csv", "runs.jsonl"])
def test_any_changed_removed_or_added_row_is_found(cli, runs, verify, name):
    path = exported(cli, runs, name, "--no-content", "--agent", "agent")
    whole = verify("--export", path)
    assert (whole.code, "6 runs" in whole.out, "agent=agent" in whole.out) == (0, True, True)
    lines = path.read_bytes().splitlines(keepends=True)
    other = exported(cli, runs, f"other-{name}", "--no-content", "--withheld").read_bytes()
    altered = [[], lines[::-1], [*lines[:-1], other.splitlines()[-1]]]
    for at, line in enumerate(lines):
        before, after = lines[:at], lines[at + 1 :]
        altered += [before + after, before, [*before, line, line, *after]]
        altered += [[*before, line.replace(b"agent", b"agenT", 1), *after]]
    for some in altered:
        path.write_bytes(b"".join(some))
        assert verify("--export", path).code == 1, some
    path.write_bytes(b"".join(lines).replace(b'"withheld"', b'"given"'))
    assert "row 3 was changed" in verify("--export", path).out


def test_a_csv_proves_that_no_run_was_found(cli, runs, verify):
    path = exported(cli, runs, "none.csv", "--agent", "other")
    done, head = verify("--export", path), path.read_bytes()
    assert (rows_of(path), done.code) == ([], 0)
    assert "0 runs" in done.out and "agent=other" in done.out
    rows = exported(cli, runs, "runs.csv").read_bytes().splitlines(keepends=True)
    last_proof = rows[-1].rpartition(b',"')[2]
    for altered in (head + b"".join(rows[1:]), rows[0][:-3] + b" " + last_proof):
        path.write_bytes(altered)
        assert verify("--export", path).code == 1
    lines = exported(cli, runs, "none.jsonl", "--agent", "other")
    assert lines.read_bytes() == b"" and "only a CSV export" in verify("--export", lines).out


def test_an_export_holds_as_it_is_saved_again_and_only_under_its_own_keys(cli, runs, verify):
    rows = rows_of(path := exported(cli, runs, "runs.csv", "--content"))
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows), []])
    assert verify("--export", path).code == 0
    assert verify("--export", exported(cli, runs, "runs.jsonl")).code == 0
    assert cli(runs, "store", "rotate-key").code == 0
    assert "unknown key" in verify("--export", exported(cli, runs, "later.csv")).out
    assert cli(None, "verify", "--export", path).code == 2


def test_a_receipt_proves_what_was_asked_and_gives_no_redacted_text_away(cli, runs, verify):
    found = list(map(json.loads, exported(cli, runs, "runs.jsonl").read_text().splitlines()))

    def proves(run, asked):
        (path := runs.parent / "asked.json").write_text(json.dumps(asked))
        return verify("--receipt", run["receipt"], "--request", path).code == 0

    assert proves(found[0], PARTS) and not proves(found[0], PARTS[:1])
    assert proves(found[1], say("ask").input) and not proves(found[1], say("Ask").input)
    assert proves(found[3], say("denied").input)
    assert ADDRESS not in str(found[5])
    assert proves(found[5], found[5]["request"]["input"])
    claims = base64.urlsafe_b64decode(found[5]["receipt"].split(".")[1] + "==").decode()
    assert content_hash(say(ADDRESS).input) not in claims


def test_the_first_release_s_runs_keep_their_receipts_and_can_be_found_withheld(cli, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/v1/deployment", tmp_path / "deployment")
    found = list(map(json.loads, cli(folder / "runs", "runs", "export").out.splitlines()))

    def said(receipt):
        return receipt.split(".")[1]  # a receipt is signed by the newest key

    given = {said(one) for one in (folder / "receipts.txt").read_text().split()}
    standing = [said(run["receipt"]) for run in found if run["receipt"]]
    assert given & set(standing)
    assert not [one for one in standing if b"request_hash" in base64.urlsafe_b64decode(one + "==")]
    withheld = json.loads(cli(folder / "runs", "runs", "list", "--withheld", "--json").out)["items"]
    total = json.loads(cli(folder / "runs", "report", "--json").out)["total"]
    assert len(withheld) == total["withheld"] == sum(run["answer"] == "withheld" for run in found)
    assert len(withheld) < sum(run["status"] == "failed" for run in found)
