"""The demo's people at the workbench, in Chromium."""

import json
import re
import zipfile

import httpx
import pytest
from playwright.sync_api import expect
from support.browser import Visitor, another_tab, chromium
from support.demo import running_demo
from support.processes import Deployment
from support.workbench import with_workbench

from dd_sdk.client import Client
from workbench.test_signing_in import provider  # noqa: F401

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with running_demo(tmp_path_factory.mktemp("demo"), "--serve", "--port", 0) as demo:
        with chromium() as browser:
            yield browser, demo.url()
        demo.process.terminate()
        assert demo.process.wait(60) == 0 and demo.left_nothing()


@pytest.fixture
def visitor(stage):
    made = []

    def visit(person=None, address=""):
        made.append(Visitor(*stage))
        return made[-1].sign_in(person, address) if person else made[-1]

    yield visit
    for one in made:
        one.context.close()
        assert one.faults == []


def last_bearer(visitor):
    """The browser asks for the icon at any time, and without one."""
    sent = (request.headers.get("authorization") for request in reversed(visitor.requests))
    return next(filter(None, sent))


def id_in(visitor):
    return re.search(r"#/\w+/([^?]+)", visitor.page.url)[1]


def test_a_steward_finds_a_withheld_run_and_reads_why(visitor):
    steward = visitor("First steward", "#/runs")
    steward.fill("Agent", "careless-advisor")
    steward.main.get_by_label("Outcome").select_option("failed")
    steward.press("Filter")
    expect(steward.main.locator("tbody tr")).to_have_count(1)
    filtered = steward.page.url
    steward.main.locator("tbody a").click()
    expect(steward.main.locator(".steps .bad")).to_contain_text("holds no record with this id")
    steward.sees("The pinned copy holds no record with this id", "Open Seismology License")
    steward.sees("As cited", "As pinned", "No record has this id", "missing", "claimed")

    researcher = visitor("Example researcher", f"#/runs/{id_in(steward)}")
    researcher.unfold()
    researcher.sees("holds no record with this id", "A steward can see what the agent said")
    assert "Seismology" not in researcher.page.content()

    assert steward.follow("← Runs").page.url == filtered
    expect(steward.main.get_by_label("Agent")).to_have_value("careless-advisor")
    steward.follow("Clear the filter")
    expect(steward.main.get_by_label("Agent")).to_have_value("")
    expect(steward.main.get_by_label("Outcome")).to_have_value("")


def test_a_workflow_s_run_has_its_children_and_downloads(visitor):
    steward = visitor("First steward", "#/runs?agent=deposit-readiness")
    with steward.page.expect_download() as export:
        steward.press("Export as CSV")
    steward.main.locator("tbody a").last.click()
    expect(steward.main.locator(".waterfall")).to_contain_text("retrieval CC0-1.0 · witnessed")
    expect(steward.main.locator(".waterfall a")).to_have_count(2)
    with steward.page.expect_download() as crate:
        steward.press("Download crate")
    with steward.page.expect_download() as receipt:
        steward.press("Download receipt")
    assert "ro-crate-metadata.json" in zipfile.ZipFile(crate.value.path()).namelist()
    run = httpx.get(f"{steward.home.removesuffix('workbench/')}runs/{id_in(steward)}").json()
    assert receipt.value.path().read_text() == run["receipt"]
    assert run["invocation_id"] in export.value.path().read_text()


def test_a_workflow_whose_step_failed_stops_at_the_call(visitor, stage):
    with Client(stage[1]) as client:
        asked = {"schema_class": "Dataset", "description": "Levels.", "title": "x" * 1001}
        run = client.call("deposit-readiness", asked).document["invocation_id"]
    steps = visitor("First steward", f"#/runs/{run}").main.locator(".steps li")
    expect(steps).to_contain_text(["permitted", "Call input not accepted", "Lint not reached"])


def test_whoever_asks_is_refused_and_a_second_person_approves(visitor, stage):
    first = visitor("First steward", "#/try?agent=depositor")
    first.fill("Title", "Salinity")
    first.fill("Name", "s.csv")
    first.fill("Text", "35")
    first.press("Send")
    first.follow("Open the review").sees("It is your own request", "s.csv", "action class deposit")
    expect(first.main.get_by_role("button", name="Approve")).to_have_count(0)
    bearer = {"Authorization": last_bearer(first)}
    decision = {"decision": "approve", "reason": "Mine."}
    anyway = httpx.post(f"{stage[1]}/reviews/{id_in(first)}", json=decision, headers=bearer)
    assert anyway.json()["type"] == "/problems/own-work"

    second = visitor("Second steward", "#/reviews")
    second.main.get_by_role("row").filter(has_text="First steward").get_by_role("link").click()
    second.press("Claim")
    second.sees("Claimed by")
    second.fill("Reason", "The consent forms cover it.")
    second.press("Approve")
    second.sees("approved by Second steward", "completed")
    first.open(f"runs/{id_in(first)}").sees("deposit_id", "The consent forms cover it.")


def test_a_dataset_is_made_ready_in_the_form_and_its_workflow_waits_and_goes_on(visitor):
    researcher = visitor("Example researcher", "#/try?agent=deposit-readiness")
    typed = {"Title": "Tides", "Description": "Water levels. " * 10, "Name": "Ada Byron"}
    for label, text in (typed | {"Licence": "CC0", "Keywords": "sea", "Issued": "2020"}).items():
        researcher.fill(label, text)
    files = researcher.main.get_by_role("group", name="Files")
    files.get_by_role("button", name="Add another").click()
    for row in (0, 1):
        files.get_by_label("Name").nth(row).fill("a.csv")
        files.get_by_label("Text").nth(row).fill(str(row))
    researcher.press("Send")
    researcher.sees('Two are named "a.csv"')
    files.get_by_label("Name").last.fill("b.csv")
    researcher.press("Send")
    researcher.sees("It waits for a steward")
    researcher.main.get_by_role("status").get_by_role("link").click()
    expect(researcher.main.locator(".waterfall a").last).to_have_text("depositor")

    steward = visitor("First steward", f"#/runs/{id_in(researcher)}").follow("Open the review")
    part_of = steward.main.locator("dd").filter(has_text="deposit-readiness, run")
    expect(part_of.get_by_role("link")).to_have_attribute("href", f"#/runs/{id_in(researcher)}")
    steward.fill("Reason", "It is in order.")
    steward.press("Approve")
    researcher.sees("3 of 3 steps gave an answer", "before the wait")
    rows = researcher.main.locator(".waterfall .name").all_inner_texts()
    assert [row.strip() for row in rows[:3]] == ["deposit-readiness", "admit", "call"]


def test_a_changed_profile_is_tried_proposed_evaluated_and_published(visitor):
    steward = visitor("First steward", "#/profile")
    steward.press("Add a rule")
    steward.fill("Id", "no-code")
    steward.fill("When", "has(input.text) && input.text.contains(")
    steward.fill("Reason that is given", "Ask the software office.")
    steward.press("Try it on past runs")
    expect(steward.main.get_by_role("alert")).to_contain_text("condition of 'no-code' is wrong")
    steward.fill("When", "has(input.text) && input.text == 'The code is BSD'")
    steward.open("runs").open("profile")  # the draft outlasts a look elsewhere
    steward.press("Try it on past runs")
    steward.sees("would have gone otherwise")
    expect(steward.main.locator("tbody tr")).to_contain_text(
        [re.compile("abstained.*policy denied")]
    )
    steward.fill("What changes, and why", "Software is not ours to advise on.")
    steward.press("Propose")
    steward.sees("not evaluated", "no-code", "You cannot publish this now")

    publisher = visitor("Example publisher", f"#/releases/{id_in(steward)}")
    publisher.sees("has not been evaluated")
    publisher.press("Evaluate")
    publisher.main.get_by_role("button", name="Publish").click(timeout=240_000)
    publisher.sees("went live")
    publisher.follow("See its cases").sees("passed", "Scenario")
    steward.open("profile").sees("@v2", "from release")
    steward.open("try?agent=licence-advisor").fill("Text", "The code is BSD")
    steward.press("Send")
    steward.sees("Ask the software office.")

    first = publisher.open("releases").main.locator("tbody a").inner_text()
    publisher.follow(first).unfold()
    publisher.sees("This release is in force", "none to roll back to")
    expect(publisher.main.get_by_role("button", name="Roll back")).to_have_count(0)
    steward.open("profile").fill("Reason that is given", "Ask the library.")
    steward.fill("What changes, and why", "The office has moved.")
    steward.press("Propose")
    steward.sees("not evaluated")
    publisher.open(f"releases/{id_in(steward)}").press("Evaluate")
    publisher.main.get_by_role("button", name="Publish").click(timeout=240_000)
    publisher.main.get_by_text("Take it out of force").click()
    publisher.fill("Reason", "It has not moved.")
    publisher.press(f"Roll back to {first}")
    publisher.sees(f"The release in force is {first}.")
    publisher.follow(first).main.get_by_text("Take it out of force").click()
    publisher.fill("Reason", "The files will do.")
    publisher.press("Withdraw, leaving none")
    publisher.sees("No release is in force.")


def test_a_correction_is_verified_by_another_steward(visitor):
    first = visitor("First steward", "#/runs?source=CC-BY-4.0")
    first.main.locator("tbody a").last.click()
    first.main.get_by_text("Say what the answer should have been").click()
    first.fill("The records to cite", "CC-BY-4.0\n")
    first.press("Send correction")
    first.sees("You reported this, so another steward must verify it.")
    second = visitor("Second steward", "#/reviews?tab=corrections")
    second.fill("Reason", "It is so.")
    second.press("Verify")
    second.sees("No correction is open")
    second.follow("Verified").sees("CC-BY-4.0", "It is so.")


def test_the_token_is_in_memory_alone_and_a_reload_asks_the_issuer_again(visitor, stage):
    steward = visitor("First steward", "#/runs?status=failed")
    token = last_bearer(steward)
    kept = steward.page.evaluate("JSON.stringify([sessionStorage, localStorage, location.href])")
    assert token.split(".")[-1] not in kept + json.dumps(steward.context.storage_state())
    assert "code=" not in kept and "verifier" not in kept
    steward.page.reload()
    steward.sees("careless-advisor")
    assert steward.page.url == f"{steward.home}#/runs?status=failed"
    assert any("prompt=none" in request.url for request in steward.requests)
    fetched = [r.url for r in steward.requests if r.resource_type in ("fetch", "script")]
    assert all(url.startswith(stage[1]) for url in fetched)

    steward.context.clear_cookies()  # the issuer has forgotten them
    steward.page.reload()
    expect(steward.page.get_by_role("button", name="Sign in")).to_be_visible()


def test_changing_identity_cancels_requests_and_clears_the_page(visitor):
    steward = visitor("First steward", "#/runs")
    steward.page.route("**/exports", lambda route: None)  # it never answers
    with steward.page.expect_request("**/exports"):
        steward.press("Export as CSV")
    with steward.page.expect_event("requestfailed") as cancelled:
        steward.press("Sign out")
    assert cancelled.value.url.endswith("/exports")
    assert not re.search("advisor|First steward", steward.page.content())
    assert steward.axe_findings() == []
    steward.press("Sign in")
    expect(steward.main).to_contain_text("Who would you like to be?")
    assert steward.axe_findings() == []
    steward.page.get_by_text("Example publisher").click()
    steward.sees("Your own runs", "No run began in this period")
    steward.open("sources").sees("needs the role", "Ask whoever keeps the profile")


def is_signed_out(tab):
    expect(tab.page.get_by_role("button", name="Sign in", exact=True)).to_be_visible()
    return not re.search("advisor|First steward|Example researcher", tab.page.content())


def asked_with(tab, button):
    with tab.page.expect_request(re.compile("/authorize")) as asked:
        tab.press(button)
    return asked.value.url


def test_a_reload_never_makes_a_tab_another_person_s(visitor):
    researcher = visitor("Example researcher", "#/runs")
    steward = another_tab(researcher).sign_in("First steward", "#/runs")
    researcher.page.reload()
    researcher.sees("Somebody else has signed in")
    assert is_signed_out(researcher)
    researcher.page.reload()
    assert is_signed_out(researcher)
    assert "prompt=login" in asked_with(researcher, "Sign in")
    steward.page.reload()
    expect(steward.page.locator(".me")).to_contain_text("First steward")


def test_signing_out_ends_every_tab(visitor):
    researcher = visitor("Example researcher", "#/runs")
    away, steward = (another_tab(researcher).sign_in("First steward", "#/runs") for _ in range(2))
    away.page.goto("about:blank")  # where it hears nothing
    steward.press("Sign out")
    assert is_signed_out(researcher)
    researcher.page.reload()
    away.page.go_back()
    assert is_signed_out(researcher) and is_signed_out(away)
    new = another_tab(researcher)
    new.page.goto(new.home)
    assert "prompt=login" in asked_with(new, "Sign in")
    new.page.get_by_text("Example researcher", exact=True).click()
    expect(new.page.locator(".me")).to_contain_text("Example researcher")
    new.page.reload()
    expect(new.page.locator(".me")).to_contain_text("Example researcher")


def test_an_answer_to_a_sign_in_that_this_tab_did_not_begin_is_refused(visitor):
    stranger = visitor()
    stranger.page.goto(f"{stranger.home}?code=theirs&state=theirs")
    stranger.sees("does not belong to a sign-in that this tab began")
    assert all(request.method == "GET" for request in stranger.requests)


def test_another_maker_s_issuer_signs_people_in(stage, provider, tmp_path):  # noqa: F811
    deployment = Deployment(tmp_path, oidc_issuer=provider, oidc_client_id="workbench")
    with with_workbench(deployment, DD_OIDC_CLIENT_SECRET="any") as server:
        ada = Visitor(stage[0], server.url)
        ada.page.route(re.compile("^https:"), lambda route: route.abort())  # the mock's styles
        ada.page.goto(f"{ada.home}#/conversations")
        ada.press("Sign in")
        ada.press("Deny")
        ada.sees("You are not signed in", "The issuer said")
        ada.press("Sign in")
        ada.page.get_by_placeholder("sub").fill("ada")
        ada.press("Authorize")
        ada.sees("Conversations", "There are none yet")
        ada.page.route("**/runs", lambda route: route.continue_(headers={"Authorization": ""}))
        ada.open("runs").sees("A valid token is needed")
        ada.press("Sign in again")
        expect(ada.page.get_by_placeholder("sub")).to_be_visible()
        ada.context.close()


def test_a_request_is_made_and_rejected_by_keyboard_alone(visitor):
    def reach(who, name):
        named = "(e = document.activeElement) => (e.labels?.[0] ?? e).textContent.trim()"
        who.settled()
        for _ in range(60):
            who.page.keyboard.press("Tab")
            if re.fullmatch(name, who.page.evaluate(f"({named})()")):
                return who.page.keyboard
        pytest.fail(f"Tab does not reach {name}")

    def signed_in(person):
        who = visitor()
        who.page.goto(who.home)
        reach(who, "Sign in").press("Enter")
        who.sees("Who would you like to be?")
        reach(who, f"{person} .*").press("Enter")
        who.sees("Overview")
        return who

    researcher = signed_in("Example researcher")
    reach(researcher, "Try an agent").press("Enter")
    expect(researcher.main).to_be_focused()
    reach(researcher, "Agent").type("depositor", delay=0)
    expect(researcher.main.get_by_label("Agent")).to_be_focused()
    researcher.sees("Stores text files")
    reach(researcher, "Title").type("By keyboard")
    reach(researcher, "Send").press("Enter")
    researcher.sees("It waits for a steward")
    steward = signed_in("Second steward")
    reach(steward, "Reviews.*").press("Enter")
    reach(steward, "depositor: the request").press("Enter")
    reach(steward, "Reason").type("No consent.")
    reach(steward, "Reject").press("Space")
    steward.sees("rejected by Second steward")
