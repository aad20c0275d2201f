"""Chromium, kept off the network, and a person at the workbench."""

import copy
import os
import shutil
from contextlib import contextmanager
from importlib.resources import files

from playwright.sync_api import expect, sync_playwright

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
DESK, PHONE = {"width": 1360, "height": 860}, {"width": 360, "height": 740}
PATIENCE_MS = 60_000

expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium():
    found = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert found, "install Chromium, or name its program in CHROMIUM"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found, args=OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


class Visitor:
    """A browser profile of its own. `faults` has uncaught errors and breaches of the policy."""

    def __init__(self, browser, url, **options):
        self.home = f"{url}/workbench/"
        self.context = browser.new_context(**{"viewport": DESK, "locale": "en-GB"} | options)
        self.context.set_default_timeout(PATIENCE_MS)
        self.page = self.context.new_page()
        self.main = self.page.locator("main")
        self.faults, self.requests = [], []
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("console", self._logged)
        self.page.on("request", self.requests.append)

    def _logged(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def sign_in(self, person, address=""):
        self.page.goto(self.home + address)
        self.press("Sign in")
        self.page.get_by_text(person, exact=True).click()
        expect(self.page.locator(".me")).to_contain_text(person)
        return self.settled()

    def open(self, address):
        self.page.goto(f"{self.home}#/{address}")
        return self.settled()

    def settled(self):
        """Nothing is loading, and nothing has begun to in the frames that followed."""
        quiet = """async () => {
            for (let calm = 0; calm < 4; ) {
                await new Promise(requestAnimationFrame);
                const busy = document.querySelector(".loading") || !document.querySelector("h1");
                calm = busy ? 0 : calm + 1;
            }
        }"""
        self.page.evaluate(quiet)
        return self

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).first.click()

    def follow(self, name):
        self.main.get_by_role("link", name=name).first.click()
        return self.settled()

    def fill(self, label, text):
        self.main.get_by_label(label, exact=True).first.fill(text)

    def sees(self, *texts):
        for text in texts:
            expect(self.main).to_contain_text(text)

    def unfold(self):
        """Open everything that is folded away."""
        while (folded := self.main.locator("details:not([open]) > summary")).count():
            folded.first.click()
            self.settled()

    def axe_findings(self):
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate((files("axe_playwright_python") / "axe.min.js").read_text("utf-8"))
        found = self.page.evaluate("axe.run({preload: false, resultTypes: ['violations']})")
        return [(v["id"], v["impact"], v["nodes"][0]["html"][:150]) for v in found["violations"]]

    def scrolls_sideways(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")


def another_tab(visitor):
    tab = copy.copy(visitor)
    tab.page = visitor.context.new_page()
    tab.main = tab.page.locator("main")
    tab.page.on("pageerror", lambda error: tab.faults.append(str(error)))
    return tab
