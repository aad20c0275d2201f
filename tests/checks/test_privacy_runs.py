"""The privacy gate in runs: what an agent and a model get, and what the disk keeps."""

import json
import zipfile

import pytest
import yaml
from pydantic import BaseModel
from support.accounts import say
from support.doubles import serving
from support.processes import Deployment

import dd_sdk
from dd_harness import Request
from dd_harness.domain.events import Chunk, Status
from dd_harness.testing import PERMISSIVE, ScriptedAgent, make_conductor

MAIL, CARD, ORCID = "ada@example.org", "4111 1111 1111 1111", "0000-0002-1825-0097"
TEXT = f"I am {ORCID}, {MAIL}; charge {CARD}."
REDACTED = f"I am {ORCID}, [email removed]; charge [card removed]."


class Question(BaseModel):
    text: str


class Answer(dd_sdk.Grounded):
    said: str


@dd_sdk.agent("echo", grounding_mode="input_only")
async def echo(question: Question, run: dd_sdk.Run) -> Answer:
    return Answer(said=question.text, grounded_on=[run.cite_input()])


@dd_sdk.agent("asker", grounding_mode="input_only")
async def asker(question: Question, run: dd_sdk.Run) -> Answer:
    try:
        said = [await run.chat(model, question.text) for model in ("near", "far")]
    except dd_sdk.GrantError as error:
        said = [error.slug]
    return Answer(said="|".join(said), grounded_on=[run.cite_input()])


def question(agent):
    return Request(agent, {"schema_class": "Question", "text": TEXT})


def conductor(folder, *agents, terms=None, settings=None, **privacy):
    profile = {**PERMISSIVE, "privacy": privacy} | ({"agents": terms} if terms else {})
    return make_conductor(folder / "runs", *agents, profile=profile, **settings or {})


def on_disk(folder):
    """Every byte under the runs directory, with crates unpacked."""
    kept = []
    for path in filter(lambda path: path.is_file(), (folder / "runs").rglob("*")):
        kept.append(path.read_bytes())
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as crate:
                kept += map(crate.read, crate.namelist())
    return b"".join(kept).decode("latin-1")


async def test_only_an_external_agent_gets_redacted_input(tmp_path):
    far, near = ScriptedAgent("far", "ok", boundary="external"), ScriptedAgent("near", "ok")
    async with conductor(tmp_path, far, near, external="redact") as harness:
        left, stayed = [await harness.invoke(say(TEXT, name)) for name in ("far", "near")]
    assert far.calls[0].message["parts"] == [{"text": REDACTED}]
    assert near.calls[0].message["parts"] == [{"text": TEXT}]
    assert left.document["redactions"]["external"] == {"email": 1, "card": 1}
    assert not stayed.document.get("redactions")


@pytest.mark.parametrize("where", ["external", "stored"])
async def test_a_refused_request_reaches_no_agent(tmp_path, where):
    agent = ScriptedAgent("agent", "ok", boundary="external")
    async with conductor(tmp_path, agent, **{where: {"card": "refuse"}}) as harness:
        run = await harness.invoke(say(TEXT))
    assert (run.envelope.problem.slug, agent.calls) == ("privacy-refused", [])
    assert "card" in run.envelope.problem.detail and CARD not in json.dumps(run.document)
    assert (CARD in on_disk(tmp_path)) == (where == "external")


@pytest.mark.parametrize(
    ("action", "said"), [("redact", f"{TEXT}|{REDACTED}"), ("refuse", "privacy-refused")]
)
async def test_only_an_external_model_is_screened(tmp_path, action, said):
    (tmp_path / "m.py").write_text("def echo(body): return body['messages'][-1]['content']")
    target = {"transport": "python", "callable": "m.py:echo"}
    boundaries = {"near": "local", "far": "external"}
    targets = [target | {"name": name, "boundary": b} for name, b in boundaries.items()]
    (models := tmp_path / "models.yaml").write_text(yaml.dump({"targets": targets}))
    terms = {"asker": {"action_class": "advise", "models": ["near", "far"]}}
    given = {"terms": terms, "settings": {"models": models}, "external": action}
    async with conductor(tmp_path, asker, **given) as harness:
        run = await harness.invoke(question("asker"))
    assert run.envelope.payload["said"] == said
    if action == "redact":
        assert run.document["redactions"]["external"] == {"email": 1, "card": 1}


async def test_a_streamed_reply_is_redacted_before_it_is_released_or_stored(tmp_path):
    pieces = ["Write to ada@exa", "mple.org today"]
    chunks = [
        Chunk({"artifactId": "a", "parts": [{"text": text}]}, append=bool(position))
        for position, text in enumerate(pieces)
    ]
    agent = ScriptedAgent("agent", [*chunks, Status("completed")])
    async with conductor(tmp_path, agent, stored="redact") as harness:
        run = await harness.invoke(say("Whom do I ask?", early=True))
    assert run.envelope.payload["message_text"] == "Write to [email removed] today"
    assert run.document["redactions"]["stored"] == {"email": 1}
    assert "ada@exa" not in on_disk(tmp_path) and "mple.org today" not in on_disk(tmp_path)


async def test_a_reply_with_a_refused_kind_is_neither_released_nor_stored(tmp_path):
    async with conductor(tmp_path, ScriptedAgent("agent", TEXT), stored="refuse") as harness:
        run = await harness.invoke(say("Who are you?"))
    assert (run.envelope.problem.slug, run.envelope.payload) == ("privacy-refused", None)
    assert MAIL not in on_disk(tmp_path) and CARD not in on_disk(tmp_path)


def test_a_served_harness_keeps_no_value_in_its_ledger_crates_or_log(tmp_path, cli):
    with serving(lambda _: dd_sdk.asgi_app(echo)) as url:
        agents = {"echo": {"url": url, "boundary": "external"}}
        profile = {"privacy": {"external": "redact", "stored": "redact"}}
        with Deployment(tmp_path, agents, profile=profile, write_crate=True) as harness:
            envelope = harness.envelope("echo", question("echo").input)
    assert envelope["payload"]["said"] == REDACTED
    assert envelope["redactions"]["stored"] == {"email": 1, "card": 1}
    assert list(harness.runs.rglob("*.zip"))
    kept = on_disk(tmp_path) + harness.log
    assert ORCID in kept and MAIL not in kept and CARD not in kept
    assert cli("verify", DD_CONFIG=harness.config).code == 0


def test_a_dry_run_shows_what_would_leave_and_records_nothing(tmp_path, cli):
    with serving(lambda _: dd_sdk.asgi_app(echo)) as url:
        agents = {"echo": {"url": url, "boundary": "external"}}
        harness = Deployment(tmp_path, agents, profile={"privacy": {"external": "redact"}})
        done = cli(
            "call",
            "echo",
            json.dumps(question("echo").input),
            "--dry-run",
            DD_CONFIG=harness.config,
        )
        harness = Deployment(tmp_path, agents, profile={"privacy": {"external": "refuse"}})
        refused = cli(
            "call", "echo", "--text", TEXT, "--dry-run", "--json", DD_CONFIG=harness.config
        )
    assert done.code == 0, done.err
    lines = {line[:10].strip(): line[11:] for line in done.out.splitlines()}
    assert (json.loads(lines["sent"])["text"], json.loads(lines["stored"])["text"]) == (
        REDACTED,
        TEXT,
    )
    assert lines["found"] == "external: 1 email, 1 card"
    assert (refused.code, json.loads(refused.out)["sent"]) == (1, None)
    assert not any(entry.get("run") for entry in harness.entries())
