"""An unchanged agent's tool calls, model calls and sentences at the workbench, in Chromium."""

import pytest
from playwright.sync_api import expect
from support.browser import DESK, PHONE, Visitor, chromium
from support.helpdesk import RETENTION, TIDY, helpdesk

from dd_agents.library import POLICIES
from dd_agents.stand_in import FALSEHOOD

pytestmark = pytest.mark.full

TAG = "<img src=x class=planted onerror=alert(1)>"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        helpdesk(tmp_path_factory.mktemp("helpdesk"), "--workbench") as site,
        chromium() as browser,
    ):
        site.browser = browser
        yield site


@pytest.fixture(params=[(DESK, "light"), (PHONE, "dark")], ids=["desk", "phone"])
def visitor(site, request):
    viewport, scheme = request.param
    visitor = Visitor(site.browser, site.url, viewport=viewport, color_scheme=scheme)
    yield visitor
    assert (visitor.faults, visitor.axe_findings(), visitor.scrolls_sideways()) == ([], [], False)
    visitor.context.close()


def test_a_run_shows_its_calls_and_each_sentence_beside_its_passage(site, visitor):
    main = visitor.open(f"runs/{site.ask(RETENTION)['invocation_id']}").main
    expect(main.locator(".claim")).to_have_text([POLICIES["retention"], FALSEHOOD])
    expect(main.locator(".claim.unsupported")).to_have_text(FALSEHOOD)
    false = main.locator(".compared", has_text="unsupported")
    expect(false.locator("blockquote")).to_have_text(POLICIES["retention"])
    expect(false).to_contain_text("the result of library.search_policies")
    expect(main.locator(".steps .warn")).to_contain_text("1 unsupported")
    rows = main.get_by_label("Tool calls and model calls").locator("tbody tr")
    expect(rows).to_contain_text(["gemma", "library.search_policies", "gemma"])
    expect(rows.nth(1)).to_contain_text("retention")
    expect(rows.first).to_contain_text("the agent's only run")
    expect(rows.first.locator("td").nth(-2)).to_have_text("unknown")
    assert "verified" not in main.inner_text()


def test_a_run_with_no_evidence_says_so(site, visitor):
    visitor.open(f"runs/{site.ask('Hello')['invocation_id']}").sees("This run had no evidence")


def test_a_waiting_call_leads_to_its_review_with_the_arguments_and_the_request(site, visitor):
    asked = f"{TIDY}{len(str(visitor.page.viewport_size))} {TAG}"
    visitor.open(f"runs/{site.ask(asked)['invocation_id']}").sees("left for a steward")
    expect(visitor.main.locator(".steps")).to_contain_text("released")
    visitor.follow("Open the review").sees("library.delete_dataset", asked)
    expect(visitor.main.locator("pre")).to_contain_text('"dataset": "ds-2')
    expect(visitor.page.locator(".planted")).to_have_count(0)
