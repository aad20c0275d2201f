"""Drafts, releases, corrections and exceptions in Chromium, as stewards meet them."""

import pytest
from playwright.sync_api import expect
from support.browser import Visitor, chromium
from support.demo import running_demo

pytestmark = pytest.mark.full

DENIED = "The code is BSD"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    with running_demo(folder, "--serve", "--port", 0) as demo, chromium() as browser:
        yield browser, demo.url()


@pytest.fixture
def visitor(stage):
    made = []

    def visit(person, address=""):
        made.append(Visitor(*stage))
        return made[-1].sign_in(person, address)

    yield visit
    for one in made:
        one.context.close()
        assert one.faults == []


def add_rule(steward, name, when, then="deny"):
    steward.press("Add a rule")
    rule = steward.main.locator("fieldset.record").last
    for label, text in {"Id": name, "When": when, "Reason that is given": "Ask first."}.items():
        rule.get_by_label(label, exact=True).fill(text)
    rule.get_by_label("Then").select_option(then)
    return rule


def propose(steward, note):
    steward.fill("What changes, and why", note)
    steward.press("Propose")
    steward.sees("not evaluated", note)
    return steward.page.url.partition("#/")[2]


def test_a_draft_outlasts_a_reload_and_a_sign_out_and_is_its_author_s(visitor):
    steward = visitor("First steward", "#/profile")
    add_rule(steward, "", "true")
    steward.fill("What changes, and why", "Half done.")
    steward.press("Propose")
    expect(steward.main.get_by_role("alert")).to_contain_text("“Id” is empty")
    steward.page.reload()
    expect(steward.main.get_by_label("What changes, and why")).to_have_value("Half done.")
    for person, rules in (("Second steward", 0), ("First steward", 1)):
        steward.press("Sign out")
        steward.sign_in(person).open("profile").sees("Add a rule")
        expect(steward.main.get_by_label("Reason that is given")).to_have_count(rules)
    steward.press("Discard the draft")
    steward.page.reload()
    steward.sees("Add a rule")
    expect(steward.main.get_by_label("Reason that is given")).to_have_count(0)


def test_a_stale_draft_keeps_the_rule_that_was_published_and_an_exception_to_it_is_picked(visitor):
    first, second = (visitor(f"{who} steward", "#/profile") for who in ("First", "Second"))
    add_rule(second, "open", "true", "allow")
    rule = add_rule(first, "no-code", f"has(input.text) && input.text == '{DENIED}'")
    for label in ("days", "uses"):
        rule.get_by_label(f"Exceptions: {label} at most").fill("3")
    publisher = visitor("Example publisher", f"#/{propose(first, 'No software.')}")
    expect(publisher.main.locator(".card").first.locator("li")).to_have_count(2)
    publisher.press("Evaluate")
    publisher.main.get_by_role("button", name="Publish").click(timeout=240_000)
    publisher.sees("went live", "What it changed", "admits exceptions of 3 days and 3 uses")

    second.sees("The profile has changed since you began this draft")
    expect(second.main.get_by_role("button", name="Propose")).to_have_count(0)
    second.press("Make my changes to the new profile")
    expect(second.main.get_by_label("Id", exact=True).first).to_have_value("no-code")
    second.press("Move down")
    propose(second, "Open to all.")
    expect(second.main.locator(".notice.warn")).to_contain_text("allows never reaches no-code")
    assert "is removed" not in second.main.inner_text() and second.axe_findings() == []

    first.open("reviews?tab=exceptions").unfold()
    expect(first.main.get_by_label("Rule", exact=True)).to_have_value("no-code")
    people = first.main.get_by_label("For", exact=True)
    people.select_option(label=people.get_by_text("Example researcher").inner_text())
    for label in ("Why", "Evidence"):
        first.fill(label, "A deadline.")
    first.press("Propose")
    first.sees("for Example researcher", "0 of 1 times")
    publisher.main.get_by_text("Take it out of force").click()
    publisher.fill("Reason", "The files will do.")
    publisher.press("Withdraw, leaving none")
    first.sees("lapsed")
    first.fill("Reason", "Not needed.")
    first.press("Revoke")
    first.sees("revoked")


def test_a_correction_shows_its_question_its_answer_and_what_it_contradicts(visitor):
    first = visitor("First steward", "#/runs?source=CC-BY-4.0&agent=licence-advisor")
    first.main.locator("tbody a").last.click()
    for rating in ("Helpful", "Helpful", "Not helpful"):
        with first.page.expect_response("**/feedback"):
            first.press(rating)
    expect(first.main.locator("article h3").filter(has_text="elpful")).to_have_text(["Not helpful"])
    first.main.get_by_text("Say what the answer should have been").click()
    first.press("Send correction")
    expect(first.main.get_by_role("alert")).to_contain_text("Choose the right outcome")
    for cited in ("MIT", "CC0-1.0"):
        first.fill("The records to cite", cited)
        first.press("Send correction")
        expect(first.main.locator("article").last).to_contain_text(cited)

    with (second := visitor("Second steward")).page.expect_response("**/runs/*") as read:
        second.open("reviews?tab=corrections")
    second.sees(
        "The question", read.value.json()["request"]["input"]["text"], "The answer", "CC-BY-4.0"
    )
    second.fill("Reason", "It is so.")
    second.press("Verify")
    second.sees("It contradicts a verified correction")
    expect(second.main.locator(".notice.warn")).to_contain_text("MIT")
    expect(second.main.get_by_role("button", name="Verify")).to_have_count(0)
    assert second.axe_findings() == []
