"""The manual says what the product has."""

import importlib
import re
import subprocess
import sys
import tomllib

import pytest
from support.parts import make_conductor
from support.processes import ROOT

from dd_harness import Principal, Settings
from dd_harness.domain.principal import Asserted
from dd_harness.server import build_app
from dd_harness.transport.http import Site

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def rows(section):
    """The quoted names in each cell of the first table under a heading of the surface's page."""
    text = (ROOT / "docs/public-surface.md").read_text().partition(f"## {section}\n")[2]
    lines = re.search(r"(^\|.*\n)+", text, re.M)[0].splitlines()[2:]
    return [[re.findall("`([^`]+)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def test_the_listed_python_names_are_those_that_are_exported():
    listed = {(module, name) for (module,), names in rows("Python") for name in names}
    modules = ("dd_sdk", "dd_harness", "dd_harness.testing")
    assert listed == {(m, name) for m in modules for name in importlib.import_module(m).__all__}


def test_the_reference_is_what_the_code_gives():
    """If it is not, run `make reference`."""
    written = subprocess.check_output([sys.executable, ROOT / "scripts/write_reference.py"])
    assert written.decode() == (ROOT / "docs/reference.md").read_text()


async def test_every_route_is_listed_or_said_to_be_private(tmp_path):
    async with make_conductor(tmp_path) as conductor:
        site = Site(conductor.parts, Asserted(Principal("p", "p")), "http://h", Settings())
        paths = [route.path for route in build_app(site).routes]
    listed = {path for found, _ in rows("Routes") for path in found} | {"/overview", "/profile"}
    tops = {next((top for top in listed if f"{p}/".startswith(f"{top}/")), p) for p in paths}
    assert tops == listed


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere_and_the_readme_to_each_page(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    assert page.parent == ROOT or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_architecture_gives_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    enforced = [set(layer.split(" | ")) for layer in contracts["contracts"][1]["layers"]]
    text = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2]
    cells = re.findall(r"^\| (`.*?) \|", text.partition("\n## ")[0], re.M)
    assert [set(re.findall("`([^`]+)`", cell)) for cell in reversed(cells)] == enforced
