"""The ledger grows as what is said does, and gives every turn back whole."""

import base64
import json
import random
import uuid

import httpx
import pytest
from support import wire_agent
from support.processes import Deployment

ME = "urn:test:researcher"


def words(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with wire_agent.WireAgent().serving() as agent:
        agents = {"talk": agent.url, "held": agent.url}
        terms = {"talk": "advise", "held": {"action_class": "advise", "review_results": True}}
        profile = {"agents": terms, "roles": {"admin": [ME], "auditor": [ME]}}
        with Deployment(tmp_path_factory.mktemp("once"), agents, profile=profile) as site:
            site.agent = agent
            yield site


def stored(site):
    return b"".join(file.read_bytes() for file in (site.runs / "ledger").rglob("*.jsonl"))


def say(site, parts, task=None, agent="talk"):
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts}
    message |= {"taskId": task["id"]} if task else {}
    return site.rpc("SendMessage", {"message": message}, agent=agent)["result"]["task"]


def asking(text, artifacts=()):
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_AGENT", "parts": [{"text": text}]}
    status = {"state": "TASK_STATE_INPUT_REQUIRED", "message": message}
    return {"task": {"id": "t", "contextId": "c", "status": status, "artifacts": list(artifacts)}}


def read_again(site, task, agent="talk"):
    return site.rpc("GetTask", {"id": task["id"]}, agent=agent)["result"]


def test_fifty_turns_take_under_three_times_what_was_said(site):
    before, task, said = len(stored(site)), None, []
    for turn in range(50):
        said += words(f"q{turn}", 20_000), words(f"a{turn}", 20_000)
        site.agent.replies = [asking(said[-1])]
        task = say(site, [{"text": said[-2]}], task)
    assert len(stored(site)) - before < 3_000_000
    assert [message["parts"][0]["text"] for message in task["history"]] == said[:-1]
    assert read_again(site, task) == task


@pytest.mark.parametrize("sender", ["caller", "agent"])
def test_a_file_is_stored_once_however_many_turns_follow(site, sender):
    file = {"raw": base64.b64encode(words(sender, 300_000).encode()).decode(), "filename": "f"}
    artifacts = [{"artifactId": "file", "parts": [file]}] if sender == "agent" else []
    task = None
    for turn in range(6):
        site.agent.replies = [asking("More?", artifacts)]
        task = say(site, [file if sender == "caller" and not turn else {"text": "yes"}], task)
    assert stored(site).count(file["raw"].encode()) == 1
    assert file["raw"] in json.dumps(task)
    assert read_again(site, task) == task


def test_artifacts_that_grow_change_or_stay_come_back_as_each_turn_left_them(site):
    chance, artifacts, task, turns = random.Random(1), {}, None, []
    for turn in range(20):
        name, part = chance.choice("abc"), {"text": words(turn, 3000)}
        kept = artifacts.get(name, []) if chance.random() < 0.7 else []
        artifacts[name] = [*kept, part]
        listed = [{"artifactId": name, "parts": parts} for name, parts in artifacts.items()]
        site.agent.replies = [asking("More?", listed)]
        task = say(site, [{"text": "yes"}], task)
        turns.append((task["metadata"], listed))
        assert task["artifacts"] == read_again(site, task)["artifacts"] == listed
    for metadata, listed in turns:
        run = httpx.get(f"{site.url}/runs/{metadata['dd.invocation_id']}").json()
        assert (run["reply"]["artifacts"], run["receipt"]) == (listed, metadata["dd.receipt"])
    ledger = stored(site)
    in_replies = [json.dumps(entry.get("body", {}).get("reply")) for entry in site.entries()]
    assert all(sum(words(turn, 3000) in reply for reply in in_replies) < 2 for turn in range(20))
    assert words(19, 3000).encode() in ledger


@pytest.mark.parametrize("agent", ["talk", "held"])
def test_a_large_question_and_answer_are_stored_once_each(site, agent):
    asked, answer = words(f"asked {agent}", 9000), words(f"answer {agent}", 9000)
    table = {"rows": [[number, agent] for number in range(2000)]}
    site.agent.replies = [wire_agent.task(answer)]
    task = say(site, [{"text": asked}, {"data": table}], agent=agent)
    ledger = stored(site)
    assert [ledger.count(text.encode()) for text in (asked, answer, f'[1999,"{agent}"]')] == [1] * 3
    run = httpx.get(f"{site.url}/runs/{task['metadata']['dd.invocation_id']}").json()
    assert run["request"]["message"]["parts"] == [{"text": asked}, {"data": table}]
    assert run["request"]["input"]["message_text"] == asked
    assert read_again(site, task, agent) == task


def streamed(how, pieces):
    thought = {"text": pieces[0], "metadata": {"thought": True}}
    if how == "statuses":
        said = [{"messageId": p[:9], "role": "ROLE_AGENT", "parts": [{"text": p}]} for p in pieces]
        working = ({"state": "TASK_STATE_WORKING", "message": message} for message in said)
        return [{"statusUpdate": {"taskId": "t", "status": status}} for status in working]
    parts = [thought, *({"text": piece} for piece in pieces), {"text": ""}, {"data": {"text": 1}}]
    named = ("a" if how == "appended" else str(n) for n in range(len(parts)))
    artifacts = ({"artifactId": a, "parts": [p]} for a, p in zip(named, parts, strict=True))
    return [{"artifactUpdate": {"taskId": "t", "artifact": a, "append": True}} for a in artifacts]


@pytest.mark.parametrize("agent", ["talk", "held"])
@pytest.mark.parametrize("how", ["appended", "artifacts", "statements", "statuses"])
def test_an_answer_in_pieces_is_stored_once_and_comes_back_in_its_pieces(site, agent, how):
    end = "." if how == "statements" else " "
    pieces = [f"{words(how + agent + str(n), 200)} é😀{end}" for n in range(40)]
    events = [*streamed(how, pieces), wire_agent.status("COMPLETED")]
    site.agent.replies = [wire_agent.stream(wire_agent.task(None, "WORKING"), *events)]
    task = say(site, [{"text": "go"}], agent=agent)
    assert {stored(site).count(piece.encode()) for piece in pieces[1:]} == {1}
    assert read_again(site, task, agent) == task
    run = f"{site.url}/runs/{task['metadata']['dd.invocation_id']}"
    shown = httpx.get(run if agent == "talk" else f"{run}/withheld").json()
    holders = shown["reply"].get("artifacts") or shown["reply"]["history"]
    texts = [part.get("text") for holder in holders for part in holder["parts"]]
    assert texts == (pieces if how == "statuses" else [pieces[0], *pieces, "", None])


def test_such_a_ledger_verifies_and_replays_and_an_erasure_takes_the_whole_task(site, cli):
    first = words("erased", 9000)
    site.agent.replies = [asking("More?"), wire_agent.task("Done.")]
    opened = say(site, [{"text": first}])
    last = say(site, [{"text": "yes"}], opened)["metadata"]["dd.invocation_id"]
    assert "Done." in cli("runs", "show", last, DD_CONFIG=site.config).out
    assert cli("runs", "replay", last, DD_CONFIG=site.config).code == 0
    assert cli("runs", "erase", last, "--reason", "Asked", DD_CONFIG=site.config).code == 0
    assert first.encode() not in stored(site)
    assert cli("verify", DD_CONFIG=site.config).code == 0
