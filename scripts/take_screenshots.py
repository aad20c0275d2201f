"""Takes the pictures of docs/workbench.md from the demo. It needs the `test` extra and Chromium."""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from support.browser import Visitor, chromium  # noqa: E402
from support.demo import running_demo  # noqa: E402


def take(browser, url, name, agent, height, scheme):
    size = {"width": 1280, "height": height}
    visitor = Visitor(browser, url, viewport=size, color_scheme=scheme, device_scale_factor=1.5)
    visitor.sign_in("First steward", f"#/runs?agent={agent}")
    visitor.main.locator("tbody a").last.click()
    visitor.main.locator(".waterfall").wait_for()
    visitor.page.mouse.move(0, 0)
    visitor.settled().page.screenshot(path=ROOT / "docs/images" / f"{name}.png")


with (
    tempfile.TemporaryDirectory() as folder,
    running_demo(Path(folder), "--serve", "--port", 0) as demo,
    chromium() as browser,
):
    take(browser, demo.url(), "workbench-run", "deposit-readiness", 1040, "light")
    take(browser, demo.url(), "workbench-withheld", "careless-advisor", 960, "dark")
