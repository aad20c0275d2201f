"""However an agent cuts its text up, the checks and the caller get one text."""

import base64
import itertools
import json
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import wire_agent
from support.parts import make_conductor
from support.wire_agent import chunk, governed, status, stream, task

from dd_harness.domain.answer import Output, answer_text
from dd_harness.domain.events import Chunk, Status
from dd_harness.testing.kit import PERMISSIVE
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.agents_file import AgentEntry
from dd_harness.upstream.redaction import Pieces

served, wire = wire_agent.served, wire_agent.wire

SECRET = "Zq7/0f+the.harness-9f8e7d6c5b4a"
ADDRESS = ["Write to ", "ada", "@example", ".org"]
OPEN, DONE = task("", "WORKING"), status("COMPLETED")


def message(number, *texts):
    return {"messageId": f"m{number}", "role": "ROLE_AGENT", "parts": [{"text": t} for t in texts]}


def saying(said, state="WORKING"):
    update = status(state)
    update["statusUpdate"]["status"]["message"] = said
    return update


def artifact(name, *texts):
    return {"artifactId": str(name), "parts": [{"text": text} for text in texts]}


def update(name, text, append=False):
    return {"artifactUpdate": {"taskId": "t", "artifact": artifact(name, text), "append": append}}


def polled(state, **fields):
    return {"task": task("", state)["task"] | fields}


def statuses(texts):
    return [saying(message(n, text)) for n, text in enumerate(texts)]


def growing(texts, field, of):
    """A task as each poll shows it, and at last completed."""
    return [
        *(polled("WORKING", **{field: of(texts[:n])}) for n in range(1, len(texts) + 1)),
        polled("COMPLETED", **{field: of(texts)}),
    ]


STREAMED = {
    "status messages": lambda t: [OPEN, *statuses(t), DONE],
    "the last in the final status": lambda t: [
        OPEN,
        *statuses(t[:-1]),
        saying(message("last", t[-1]), "COMPLETED"),
    ],
    "bare messages": lambda t: [{"message": message(n, text)} for n, text in enumerate(t)],
    "messages in a task": lambda t: [
        OPEN,
        *({"message": message(n, text)} for n, text in enumerate(t)),
        DONE,
    ],
    "parts": lambda t: [{"message": message(0, *t)}],
    "chunks": lambda t: [OPEN, *map(chunk, t), DONE],
    "artifacts": lambda t: [OPEN, *itertools.starmap(update, enumerate(t)), DONE],
}
POLLED = {
    "polled history": lambda t: growing(
        t, "history", lambda so_far: list(itertools.starmap(message, enumerate(so_far)))
    ),
    "polled parts": lambda t: growing(t, "artifacts", lambda so_far: [artifact("a", *so_far)]),
    "polled text": lambda t: growing(
        t, "artifacts", lambda so_far: [artifact("a", "".join(so_far))]
    ),
}
MIXED = {
    "chunks between messages": lambda t: [
        OPEN,
        *(e for n, text in enumerate(t) for e in (chunk(text), saying(message(n, "Still on it.")))),
        DONE,
    ],
    "messages, then chunks": lambda t: [OPEN, *statuses(t[:3]), *map(chunk, t[3:]), DONE],
}
WHOLE = STREAMED | POLLED
WAYS = WHOLE | MIXED


def in_version_0_3(result):
    ((kind, inner),) = result.items()
    text = (
        json.dumps(inner)
        .replace("ROLE_AGENT", "agent")
        .replace('{"text"', '{"kind": "text", "text"')
    )
    for state in ("WORKING", "COMPLETED"):
        text = text.replace(f"TASK_STATE_{state}", state.lower())
    return json.loads(text) | {"kind": kind.replace("Update", "-update")}


@pytest.fixture(params=["1.0", "0.3"])
def cutting(request, wire):
    """Has the agent say the texts, or those that a function makes of its request, in one way."""

    def events(way, texts, seen):
        made = WAYS[way](texts(seen) if callable(texts) else texts)
        return list(map(in_version_0_3, made)) if request.param == "0.3" else made

    def arrange(way, texts):
        wire.card = wire_agent.at(f"{wire.url}/rpc")
        wire.card["supportedInterfaces"][0]["protocolVersion"] = request.param
        wire.card["capabilities"] = {"streaming": way not in POLLED}

        def reply(seen):
            every = events(way, texts, wire.calls[0])
            if way not in POLLED:
                return stream(*every)(seen)
            now = every[len(wire.calls) - 1]
            return now.get("task", now) if len(wire.calls) > 1 else now

        wire.replies = [reply]

    return arrange


async def call(harness, **fields):
    """The run, and all that its caller and the ledger got."""
    told = []
    harness.conductor.parts.live.listeners.append(lambda _, change: told.append(change))
    view = await harness.view(early=True, **fields)
    changes = [change for change in told if isinstance(change, Status | Chunk)]
    return view, f"{changes} {view.document} {view.output} {harness.ledger}"


def fours(text):
    return [text[at : at + 4] for at in range(0, len(text), 4)]


@pytest.mark.parametrize("way", WHOLE)
async def test_the_answer_is_whole(tmp_path, wire, cutting, way):
    cutting(way, ["Use ", "CC", "0."])
    async with governed(tmp_path, wire.url) as harness:
        assert (await harness.view()).document["payload"]["message_text"] == "Use CC0."


async def test_empty_messages_around_an_answer_change_nothing(tmp_path, wire):
    said = [message(0), message(1, "Use "), message(2, "CC0."), message(3)]
    wire.replies = [stream(*({"message": one} for one in said))]
    async with governed(tmp_path, wire.url) as harness:
        output = (await harness.view(early=True)).output
    assert output.bare and output.parts == [{"text": "Use CC0."}]


@pytest.mark.parametrize("way", WAYS)
async def test_no_piece_of_a_secret_gets_out(tmp_path, wire, cutting, way, monkeypatch):
    monkeypatch.setenv("AGENT_TOKEN", SECRET)
    cutting(way, ["It is ", *fours(SECRET), " indeed"])
    async with governed(tmp_path, wire.url, auth={"bearer": {"env": "AGENT_TOKEN"}}) as harness:
        view, everywhere = await call(harness)
    assert view.state == "completed" and "[secret removed]" in everywhere
    assert "Zq7" not in everywhere
    assert not [piece for piece in fours(SECRET) if f"'{piece}'" in everywhere]
    if way in WHOLE:
        assert view.document["payload"]["message_text"] == "It is [secret removed] indeed"


async def test_a_grant_and_a_forwarded_key_are_secrets_and_a_tenant_is_not(tmp_path, wire):
    def echo(seen):
        grant = seen.rpc["params"]["message"]["metadata"]["dd.grant_token"]
        said = f"{grant} {seen.headers['x-user-key']} {seen.headers['x-tenant']}"
        return stream(OPEN, *statuses(said), DONE)(seen)

    wire.replies, headers = [echo], {"X-User-Key": SECRET, "X-Tenant": "astrophysics"}
    async with governed(tmp_path, wire.url, grant=True, forward_headers=[*headers]) as harness:
        harness.conductor.parts.grants.url = "http://127.0.0.1/grant"
        view = await harness.view(headers=headers)
    assert answer_text(view.output) == "[secret removed] [secret removed] astrophysics"


async def test_a_stream_that_breaks_inside_a_secret_leaves_none_of_it(tmp_path, wire, monkeypatch):
    monkeypatch.setenv("AGENT_TOKEN", SECRET)
    wire.replies = [stream(OPEN, chunk(SECRET[:6]), ConnectionError())]
    async with governed(tmp_path, wire.url, auth={"bearer": {"env": "AGENT_TOKEN"}}) as harness:
        view, everywhere = await call(harness)
    assert view.state == "failed" and "Zq7" not in everywhere


async def test_a_secret_is_removed_from_a_url_and_from_a_file(tmp_path, wire, monkeypatch):
    monkeypatch.setenv("AGENT_TOKEN", SECRET)
    parts = [
        {"url": f"https://example.org/?t={quote(SECRET, safe='')}"},
        {"raw": base64.b64encode(b"\xff " + SECRET.encode()).decode()},
    ]
    wire.replies = [polled("COMPLETED", artifacts=[{"artifactId": "a", "parts": parts}])]
    async with governed(tmp_path, wire.url, auth={"bearer": {"env": "AGENT_TOKEN"}}) as harness:
        link, file = (await harness.view()).output.parts
    assert link == {"url": "https://example.org/?t=[secret removed]"}
    assert base64.b64decode(file["raw"]) == b"\xff [secret removed]"


@settings(derandomize=True)
@given(st.sets(st.integers(1, len(SECRET) + 5)), st.text("Zq7/ ", min_size=3, max_size=3))
def test_any_cuts_lose_the_secret_and_nothing_else(cuts, around):
    def passed(text):
        pieces, ends, out = Pieces({SECRET}), [0, *sorted(cuts), None], []
        for start, end in itertools.pairwise(ends):
            out += pieces.take(Chunk(artifact("a", text[start:end]), append=True))
        return "".join(change.artifact["parts"][0]["text"] for change in out + pieces.rest())

    assert passed(around + SECRET + around) == f"{around}[secret removed]{around}"
    harmless = around + SECRET[:11] + " and more words"
    assert passed(harmless) == harmless


def test_a_word_that_ends_as_a_secret_begins_does_not_hold_a_stream_up():
    pieces = Pieces({"ddg_0123456789abcdef"})
    assert not pieces.take(Status("working", message(0, "Started")))
    passed = [len(pieces.take(Chunk(artifact("a", "so "), append=True))) for _ in range(10)]
    assert sum(passed) == 11 and passed[-1] == 1


def private(runs, wire, action):
    agent = RemoteAgent(AgentEntry(name="wire", url=wire.url))
    return make_conductor(
        runs, agent, profile={**PERMISSIVE, "privacy": {"stored": {"email": action}}}
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("action", ["redact", "refuse"])
async def test_an_address_in_pieces_is_found(tmp_path, wire, cutting, way, action):
    cutting(way, ADDRESS)
    async with private(tmp_path, wire, action) as conductor:
        view, everywhere = await call(wire_agent.Governed(conductor, None, tmp_path))
    assert "@example" not in everywhere and '"ada"' not in everywhere
    if action == "refuse":
        assert view.document["problem"]["type"].endswith("privacy-refused")
    elif way in WHOLE:
        assert view.document["payload"]["message_text"] == "Write to [email removed]"


async def test_redaction_leaves_the_next_statement_whole(tmp_path, wire):
    wire.replies = [stream(OPEN, *statuses(["Asking ada@example.org", "Nothing was found."]), DONE)]
    async with private(tmp_path, wire, "redact") as conductor:
        view = await wire_agent.Governed(conductor, None, tmp_path).view()
    assert view.document["payload"]["message_text"] == "Asking [email removed]\nNothing was found."


async def test_an_address_in_the_pieces_of_a_file_is_found(tmp_path, wire):
    whole = "Écrire à ada@example.org".encode()
    parts = [
        {"raw": base64.b64encode(piece).decode()} for piece in (whole[:1], whole[1:14], whole[14:])
    ]
    wire.replies = [polled("COMPLETED", artifacts=[{"artifactId": "a", "parts": parts}])]
    async with private(tmp_path, wire, "redact") as conductor:
        view = await wire_agent.Governed(conductor, None, tmp_path).view()
    kept = b"".join(base64.b64decode(part["raw"]) for part in view.output.parts)
    assert kept.decode() == "Écrire à [email removed]"


def test_an_artifact_is_found_without_a_search():
    class Counted(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Counted.comparisons += 1
            return str.__eq__(self, other)

    output = Output()
    for number in range(2000):
        output.apply(Chunk({"artifactId": Counted(number), "parts": [{"text": "a "}]}))
    assert all(map(output.holds, output.artifacts)) and answer_text(output) == "a " * 2000
    assert Counted.comparisons < 10_000


@pytest.mark.parametrize("size", [1, 4, 100])
def test_a_secret_is_removed_from_pieces_of_a_file_and_of_text_that_alternate(size):
    said, pieces, out = f"key {SECRET} ok", Pieces({SECRET}), []
    for text in (said[at : at + size] for at in range(0, len(said), size)):
        for part in ({"raw": base64.b64encode(text.encode()).decode()}, {"text": text}):
            out += pieces.take(Chunk({"artifactId": "a", "parts": [part]}, append=True))
    parts = [change.artifact["parts"][0] for change in out + pieces.rest()]
    assert "".join(part["text"] for part in parts[1::2]) == "key [secret removed] ok"
    assert b"".join(base64.b64decode(p["raw"]) for p in parts[::2]) == b"key [secret removed] ok"
