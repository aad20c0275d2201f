"""Pages say what is so now, with a stock SDK agent that streams tokens, in Chromium."""

import asyncio
import csv
import re
from types import SimpleNamespace

import httpx
import pytest
from a2a.helpers.proto_helpers import new_task_from_user_message
from a2a.server.tasks import TaskUpdater
from a2a.types import Part
from playwright.sync_api import expect
from support.browser import Visitor, another_tab, chromium
from support.doubles import serving
from support.processes import Deployment
from support.sdk_agent import SdkAgent, message
from support.workbench import with_workbench

from dd_harness.transport.oidc import LEEWAY_S
from dd_harness.workbench import demo_issuer

pytestmark = pytest.mark.full

ANSWER = "High tide is at 12:40 on the quay."
CLOSED = "Closed for maintenance until 5pm."
THOUGHT = "I should read the tables."
TIDES = {"id": "quay", "text": "High tide is at 11:15 on the quay."}


class Streamer(SdkAgent):
    """Thinks, and then answers a token at a time: in chunks or, to `speak`, in status messages."""

    heard = frozenset()

    async def execute(self, context, event_queue):
        self.heard |= {context.message.parts[0].text}
        order, _, name = context.message.parts[0].text.partition(" ")
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)

        def said(text, **more):
            return task.new_agent_message([Part(text=text, **more)])

        if order == "queue":
            await asyncio.Event().wait()
        await task.start_work(said(THOUGHT, metadata={"adk_thought": True}))
        if order == "fail":
            await task.failed(said(CLOSED))
            return
        for place, token in enumerate(re.findall(r" ?\w{1,3}|\W", ANSWER)):
            if order == "speak":
                await task.start_work(said(token))
            else:
                await task.add_artifact([Part(text=token)], "answer", append=place > 0)
            while order == "wait" and token == " is" and name not in self.released:
                await asyncio.sleep(0.01)
        await (task.requires_input(said("Which day?")) if order == "ask" else task.complete())


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    issuers = []

    def issuing(url):
        issuers.append(demo_issuer.DemoIssuer(url))
        return issuers[0].app

    with serving(issuing) as url, Streamer().serving() as agent, chromium() as browser:
        terms = {"action_class": "advise"}
        agents = {"tides": terms | {"identifiers": "off"}, "held": terms | {"review_results": True}}
        agents["strict"] = terms | {"claims": "withhold"}
        agents |= dict.fromkeys(("single", "untraced"), agents["tides"])
        own = {"single": {"max_concurrency": 1}, "untraced": {"key": {"file": "key"}}}
        folder = tmp_path_factory.mktemp("following")
        (folder / "key").write_text("k" * 40)
        never = {"id": "never", "when": "input.message_text == 'No'", "then": "deny"}
        refer = {"id": "sure", "when": "input.message_text == 'Yes, do it'", "then": "refer"}
        deployment = Deployment(
            folder,
            {name: {"url": agent.url} | own.get(name, {}) for name in agents},
            profile={"agents": agents, "rules": [r | {"reason": "So."} for r in (refer, never)]},
            queue_timeout_s=120,
            release_tenant="another",
            sources={"tides:1": {"records": [TIDES], "id_pattern": "quay"}},
            oidc_issuer=url,
            oidc_client_id=demo_issuer.CLIENT_ID,
            oidc_roles_claim="roles",
        )
        with with_workbench(deployment) as server:
            yield SimpleNamespace(server=server, agent=agent, browser=browser, issuer=issuers[0])


@pytest.fixture
def visit(world):
    made = []

    def signed_in(person, address):
        made.append(Visitor(world.browser, world.server.url))
        return made[-1].sign_in(person, f"#/{address}")

    yield signed_in
    for one in made:
        one.context.close()
        assert one.faults == []


def bearer(world, person):
    return {"Authorization": f"Bearer {world.issuer.token_for(person)}"}


def sent(world, agent, text, **fields):
    """The run's id and its task, of a call that no browser makes."""
    asked = {"message": message(text, **fields)}
    reply = world.server.rpc("SendMessage", asked, agent=agent, headers=bearer(world, "researcher"))
    task = reply["result"]["task"]
    return task["metadata"]["dd.invocation_id"], task


def send(visitor, text, button="Send"):
    expect(visitor.main.get_by_role("button", name=button)).not_to_have_attribute(
        "aria-disabled", "true"
    )
    visitor.fill("Message", text)
    visitor.press(button)


def shows_whole(visitor, text, times=1):
    """In one element, and so on one line."""
    whole = visitor.main.locator(".text").filter(has_text=text)
    expect(whole).to_have_count(times)


def test_a_conversation_keeps_every_turn_whole_and_outlasts_back(world, visit):
    ada = visit("Example researcher", "try?agent=tides")
    send(ada, "wait a moment")
    ada.sees("So far", "High tide is", "Cancel the run")
    world.agent.released.add("a moment")
    ada.sees("succeeded")
    shows_whole(ada, ANSWER)
    assert THOUGHT not in ada.main.inner_text()
    send(ada, "speak up")
    expect(ada.main.locator(".badge.good").filter(has_text="succeeded")).to_have_count(2)
    shows_whole(ada, ANSWER, 2)
    send(ada, "fail now")
    ada.sees("failed", CLOSED)
    expect(ada.main.locator(".answered").last).not_to_contain_text("High tide")

    ada.main.get_by_role("status").get_by_role("link").last.click()
    ada.sees("Trace", CLOSED)
    ada.unfold()
    ada.sees(THOUGHT)
    ada.page.go_back()
    expect(ada.main.locator(".asked")).to_contain_text(["wait a moment", "speak up", "fail now"])
    ada.open("conversations").follow("wait a moment").sees(CLOSED)
    shows_whole(ada, ANSWER, 2)


def test_a_queued_working_or_paused_task_is_cancelled_and_what_was_said_stays(visit):
    ada = visit("Example researcher", "try?agent=tides")
    send(ada, "wait for ever")
    ada.sees("High tide is")
    behind = another_tab(ada).sign_in("Example researcher", "#/try?agent=tides")
    send(behind, "queue up")
    behind.sees("queue up", "Cancel the run")
    behind.press("Cancel the run")
    behind.sees("canceled")
    ada.press("Cancel the run")
    ada.sees("canceled", "before the run ended", "High tide is")
    ada.follow("New conversation")
    expect(ada.main.locator(".asked")).to_have_count(0)
    send(ada, "ask me")
    ada.sees("suspended", "Which day?")
    ada.page.reload()
    expect(ada.main.get_by_role("button", name="Reply")).to_be_visible()
    ada.press("Cancel the run")
    ada.sees("canceled")
    expect(ada.main.get_by_role("button", name="Send")).to_be_visible()
    expect(ada.main.get_by_role("button", name="Cancel the run")).to_have_count(0)


@pytest.mark.parametrize(
    ("agent", "button", "said"),
    [
        ("single", "Cancel the call", "while it was queued"),
        ("untraced", "Cancel the run", "canceled"),
    ],
)
def test_a_call_that_waits_in_the_harness_is_cancelled(world, visit, agent, button, said):
    ada = visit("Example researcher", f"try?agent={agent}")
    send(ada, f"wait for {agent}")
    ada.sees("High tide is")
    behind = another_tab(ada).sign_in("Example researcher", f"#/try?agent={agent}")
    send(behind, "never mind")
    expect(behind.main.locator(".asked")).to_contain_text("never mind")
    behind.sees("queued" if agent == "single" else "submitted")
    behind.press(button)
    behind.sees(said)
    world.agent.released.add(f"for {agent}")
    ada.sees("succeeded")
    send(behind, "after all")
    behind.sees("succeeded")
    assert "never mind" not in world.agent.heard and "after all" in world.agent.heard


def test_nothing_is_offered_that_would_be_refused(world, visit):
    first, task = sent(world, "tides", "ask me")
    later, _ = sent(world, "tides", "today", taskId=task["id"])
    with_data, _ = sent(world, "tides", "", parts=[{"text": "look"}, {"data": {"a": 1}}])
    steward = visit("Second steward", f"runs/{first}")
    places = steward.page.get_by_role("navigation", name="Workbench").inner_text()
    assert "Evaluations" in places and "Profile" not in places and "Releases" not in places
    for run, why in ((later, "A later turn"), (with_data, "rated, but not corrected")):
        steward.open(f"runs/{run}").sees("Helpful", why)
        expect(steward.main).not_to_contain_text("Say what the answer should have been")

    for _ in range(3):
        asked, own = {"message": message("No")}, bearer(world, "second-steward")
        world.server.rpc("SendMessage", asked, agent="tides", headers=own)
    steward.open("reviews?tab=circuits").sees("another steward must lift it")
    expect(steward.main.get_by_role("button", name="Let them go on")).to_have_count(0)
    other = visit("First steward", "reviews?tab=circuits")
    other.fill("Reason", "A slip.")
    other.press("Let them go on")
    steward.sees("Nobody is stopped")
    assert not [one.url for one in steward.requests if one.url.endswith("/releases")]


def test_a_steward_sees_the_turns_before_and_every_tab_follows_the_decision(world, visit):
    ada = visit("Example researcher", "try?agent=tides")
    send(ada, "ask about the quay")
    send(ada, "Yes, do it", "Reply")
    ada.sees("It waits for a steward")
    steward = visit("First steward", "overview")
    steward.sees("1 review")
    expect(steward.page.get_by_role("link", name="Reviews 1 waiting")).to_be_visible()
    steward.follow("1 review").follow("tides: the request")
    steward.sees("The turns before", "ask about the quay", ANSWER, "Which day?", "Yes, do it")
    assert f"{ANSWER}\nWhich day?" in steward.main.inner_text()
    tab = another_tab(steward).sign_in("First steward", "#" + steward.page.url.split("#")[1])
    tab.fill("Reason", "It is in order.")
    tab.press("Approve")
    steward.sees("approved by First steward")
    expect(steward.main.get_by_role("button", name="Approve")).to_have_count(0)
    expect(steward.page.get_by_role("link", name="Reviews", exact=True)).to_be_visible()
    ada.sees("succeeded")
    expect(ada.main).not_to_contain_text("It waits")


def test_an_expired_token_says_so_and_keeps_what_is_typed(world, visit, monkeypatch):
    run, _ = sent(world, "held", "speak to me")
    with monkeypatch.context() as patched:
        patched.setattr(demo_issuer, "TOKEN_S", 15 - LEEWAY_S)
        steward = visit("First steward", f"reviews/{run}")
    steward.fill("Reason", "The time is wrong.")
    steward.sees("The held result", ANSWER, "unsupported", "11:15")
    steward.sees("A valid token is needed", "may be out of date")
    expect(steward.main.get_by_label("Reason")).to_have_value("The time is wrong.")
    steward.press("Sign in again")
    steward.page.get_by_text("First steward", exact=True).last.click()
    steward.sees("The held result")
    refusal = {"decision": "reject", "reason": "No."}
    httpx.post(
        f"{world.server.url}/reviews/{run}", json=refusal, headers=bearer(world, "second-steward")
    )
    steward.sees("rejected by Second steward")


def test_an_auditor_finds_a_withheld_answer_and_exports_what_is_typed(world, visit):
    run, task = sent(world, "strict", "speak of tides")
    sent(world, "tides", "something else")
    auditor = visit("Example auditor", f"runs?conversation={task['contextId']}")
    auditor.fill("Conversation", "")
    auditor.fill("Person", " example RESEARCHER ")
    auditor.fill("Run", run[-8:])
    auditor.main.get_by_label("Withheld only").check()
    with auditor.page.expect_download() as export:
        auditor.press("Export as CSV")
    rows = csv.DictReader(export.value.path().read_text("utf-8-sig").splitlines())
    assert [row["invocation_id"] for row in rows] == [run]
    expect(auditor.main.locator("tbody .badge")).to_have_text(["withheld"])
    auditor.sees("Clear the filter")
    assert "conversation" not in auditor.page.url
    auditor.follow(run[-8:]).sees("What was withheld", "unsupported", "11:15")
    shows_whole(auditor, ANSWER, 2)  # as said, and as a claim
    assert not re.search(r"breaks [A-Z]\d", auditor.main.inner_text())

    auditor.open("report").sees("Runs by agent", "Example researcher", "grounding violation")
    with auditor.page.expect_download() as report:
        auditor.press("Download CSV")
    assert "strict" in report.value.path().read_text("utf-8-sig")
    auditor.follow("Last month").sees("No run began in this period")
