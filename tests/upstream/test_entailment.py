"""Real classifiers, of two labels and of three, which are downloaded on first use."""

import asyncio
import json
import shutil

import pytest

from dd_harness.base.errors import HarnessError
from dd_harness.upstream import entailment
from dd_harness.upstream.entailment import Entailment

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

TWO_LABELS = "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33"
THREE_LABELS = "cross-encoder/nli-deberta-v3-xsmall"  # entailment is its second label
PASSAGE = "Data must be kept for ten years."
PAIRS = {"true": (PASSAGE, "Data is kept."), "false": (PASSAGE, "Data is destroyed at once.")}


@pytest.fixture(scope="module")
def model():
    model = Entailment(TWO_LABELS, threads=1)
    yield model
    model.close()


@pytest.fixture
def folder(model, tmp_path):
    from huggingface_hub import hf_hub_download

    config = hf_hub_download(TWO_LABELS, "config.json")
    return shutil.copytree(config.removesuffix("config.json"), tmp_path / "model")


async def test_the_label_for_entailment_comes_from_the_configuration(model):
    other = Entailment(THREE_LABELS)
    for scores in (await model.score(PAIRS), await other.score(PAIRS)):
        assert scores["false"] < 0.1 < 0.5 < scores["true"]
    assert other.digest != model.digest


def test_a_folder_has_the_digest_of_its_files_and_needs_named_labels(model, folder):
    assert Entailment(str(folder)).digest == model.digest
    config = json.loads((folder / "config.json").read_bytes())
    config |= {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "label2id": None}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(HarnessError, match="has the labels NEGATIVE, POSITIVE"):
        Entailment(str(folder))
    with pytest.raises(HarnessError, match="no such folder"):
        Entailment(str(folder / "missing"))


async def test_what_has_no_time_or_no_room_gets_no_score(model, monkeypatch):
    assert await model.score(PAIRS, timeout_s=0) == {}
    monkeypatch.setattr(entailment, "MAX_WAITING", 3)
    both = await asyncio.gather(model.score(PAIRS), model.score(PAIRS), model.score(PAIRS))
    assert [len(scores) for scores in both] == [2, 1, 0]
    assert len(await model.score(PAIRS)) == 2


async def test_a_long_passage_is_cut_but_a_long_sentence_is_not_judged(model):
    pairs = {"passage": (PASSAGE * 200, "Data is kept."), "sentence": (PASSAGE, PASSAGE * 100)}
    assert list(await model.score(pairs)) == ["passage"]


def test_the_command_judges_with_the_default_model(cli, tmp_path):
    evidence = [
        {"id": "MIT", "name": "MIT License", "osi_approved": True},
        {"id": "MIT-0", "name": "MIT No Attribution", "osi_approved": False},
    ]
    line = {"id": 1, "evidence": evidence, "text": "MIT is OSI approved. MIT-0 is OSI approved."}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    done = cli("claims", "check", tmp_path / "in.jsonl", "--json", DD_CLAIMS_MODEL="default")
    assert [(c["verdict"], c["by"], c["source_id"]) for c in json.loads(done.out)["claims"]] == [
        ("supported", "model", "MIT"),
        ("unsupported", "model", "MIT-0"),
    ]
