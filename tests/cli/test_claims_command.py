"""`dd-harness claims check`, with no model."""

import json

import pytest

EVIDENCE = [{"id": "policy", "text": "Data is kept for ten years."}]


def written(tmp_path, *lines, encoding="utf-8"):
    path = tmp_path / "answers.jsonl"
    path.write_text("\r\n".join(map(json.dumps, lines)) + "\r\n\r\n", encoding)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_gets_its_claims(cli, tmp_path, encoding):
    asked = {"evidence": EVIDENCE, "text": "Hello! It is kept for 6 years."}
    lines = {"id": "a", **asked}, {"id": 2, "question": "Is it six years?", **asked}
    none = {"id": "c", "evidence": [], "text": "It is 6."}
    done = cli("claims", "check", written(tmp_path, *lines, none, encoding=encoding), "--json")
    first, second, third = map(json.loads, done.out.splitlines())
    [claim] = first["claims"]
    assert (done.code, first["id"], second["id"]) == (0, "a", 2)
    assert (claim["verdict"], claim["source_id"], claim["start"]) == ("unsupported", "policy", 7)
    assert [claim["verdict"] for claim in second["claims"]] == ["unchecked"]
    assert third == {"id": "c", "claims": []}


def test_the_summary_scores_against_labels_and_counts_what_was_skipped_as_missed(cli, tmp_path):
    text = "It is kept for 6 years. It is kept. Did you know that it is sold?"
    spans = [{"start": 15, "end": 16}, {"start": 60, "end": 64}]
    path = written(
        tmp_path,
        {"id": "a\x1b[2J", "evidence": EVIDENCE, "text": text, "spans": spans},
        {"id": "b", "evidence": EVIDENCE, "text": "It is sold.", "supported": False},
        {"id": "c", "evidence": EVIDENCE, "text": "It is kept 10 years.", "supported": True},
    )
    out = cli("claims", "check", path).out
    assert "the number 6 years is in neither" in out
    assert "no model" in out
    assert "1 of 3 (33.3%)" in out
    assert "0 of 2 (0.0%)" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("line", "cause"), [("{oops", "is not JSON"), ('{"id": 1, "text": "x"}', "evidence")]
)
def test_a_bad_line_is_named_before_any_work_is_done(cli, tmp_path, line, cause):
    path = written(tmp_path, {"id": 1, "evidence": EVIDENCE, "text": "It is kept."})
    path.write_text(path.read_text() + line)
    done = cli("claims", "check", path, "--json")
    assert (done.code, done.out) == (2, "")
    assert done.err.startswith(f"{path}:3: ")
    assert cause in done.err.partition(";")[0]
