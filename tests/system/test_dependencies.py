"""pyproject.toml names what is imported, and its lowest versions work."""

import ast
import re
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.processes import ROOT, environment

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = dict(PROJECT["optional-dependencies"])
FOR_TESTS = [Requirement(line) for line in EXTRAS.pop("test")]
FOR_USERS = [Requirement(line) for line in sum(EXTRAS.values(), PROJECT["dependencies"])]

ON_THE_LOWEST = [
    "tests/checks/test_expressions.py",
    "tests/checks/test_privacy_gate.py",
    "tests/cli/test_login.py",
    "tests/sources/test_documents.py",
    "tests/sources/test_source_encodings.py",
    "tests/sources/test_source_fidelity.py",
    "tests/upstream/test_tool_commands.py",
]
"""Beside the demo: quick tests that lean on libraries."""
IMPORT_ALL = """
import importlib, pkgutil
for name in "dd_sdk", "dd_agents", "dd_harness":
    for found in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        if not found.name.endswith("__main__"):
            importlib.import_module(found.name)
"""


@pytest.fixture(scope="module")
def providers():
    """The installed package of each module. Packages share names such as `google`."""
    found = {}
    for package in distributions():
        name = canonicalize_name(package.name)
        for file in (package.read_text("RECORD") or "").splitlines():
            if module := re.match(r"([\w/]+?)(/__init__)?\.(py|[\w.-]*(so|pyd)),", file):
                found[module[1].replace("/", ".")] = name
    return found


def imports_in(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", ["src", "tests", "scripts", "benchmarks"])
def test_every_package_that_is_imported_is_declared(providers, folder):
    wanted = FOR_USERS if folder == "src" else FOR_USERS + FOR_TESTS
    declared = {canonicalize_name(requirement.name) for requirement in wanted}
    own = {path.name for path in (ROOT / "src").iterdir()}
    undeclared = {}
    for path, module in imports_in(folder):
        if module.partition(".")[0] in own | sys.stdlib_module_names:
            continue
        while module not in providers and "." in module:
            module = module.rpartition(".")[0]
        # What a test imports and no package has is its neighbour, or for another environment.
        package = providers.get(module, canonicalize_name(module) if folder == "src" else None)
        if package and package not in declared:
            undeclared[package] = str(path.relative_to(ROOT))
    assert undeclared == {}


def floor(requirement):
    floors = [one.version for one in requirement.specifier if one.operator in (">=", "==", "~=")]
    assert floors, f"give {requirement.name} a lowest version"
    return f"{requirement.name}=={floors[0]}"


def run(*arguments, cwd=ROOT):
    done = subprocess.run(arguments, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="old releases lack newer wheels")
def test_the_lowest_declared_versions_work(tmp_path):
    venv, floors = tmp_path / "venv", tmp_path / "floors.txt"
    python = venv / "bin/python"
    floors.write_text("\n".join(floor(r) for r in FOR_USERS if r.name != PROJECT["name"]))
    run(sys.executable, "-m", "venv", venv)
    install = ("-m", "pip", "install", "--no-compile", "--prefer-binary", "-c", floors)
    run(python, *install, "-e", f".[{','.join(EXTRAS.keys() - {'claims'})}]")  # PyTorch is GBs
    run(python, "-c", IMPORT_ALL)
    assert "verified   CC-BY-4.0" in run(venv / "bin/dd-harness", "demo", cwd=tmp_path)

    tools = {sysconfig.get_path("purelib"), str(Path(pytest.__file__).parents[1])}
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "tools.pth").write_text("\n".join(tools))  # they come after its own
    run(python, "-m", "pytest", "-q", "-m", "not full", "-p", "no:cacheprovider", *ON_THE_LOWEST)
