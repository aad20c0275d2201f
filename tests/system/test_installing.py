"""The package as users get it: outside the checkout, with only its base dependencies."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from support.processes import ROOT, environment

DEPLOYED = ("data", "evals", "profiles", "repositories", "workflows")
PACKAGED = ("*.toml", "*.yaml", "README.md", ".gitignore", "src", *DEPLOYED)


def run(*arguments, cwd):
    done = subprocess.run(arguments, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(project):
    run(sys.executable, "-m", "build", "--outdir", "../dist", cwd=project)  # by way of the sdist
    (wheel,) = project.parent.glob("dist/*.whl")
    return wheel


def as_git_url(project):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.org")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the project"]):
        run("git", *author, *step, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_package_runs_the_demo_from_an_empty_folder(tmp_path, package):
    project, empty, venv = tmp_path / "project", tmp_path / "empty", tmp_path / "venv"
    project.mkdir(), empty.mkdir()
    for path in (path for pattern in PACKAGED for path in ROOT.glob(pattern)):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, project / path.name)
    run(sys.executable, "-m", "venv", venv, cwd=empty)
    pins = ("-c", ROOT / "constraints.txt")
    run(venv / "bin/pip", "install", "--no-compile", *pins, package(project), cwd=empty)
    shutil.rmtree(project)

    output = run(venv / "bin/dd-harness", "demo", cwd=empty)
    assert "verified   CC-BY-4.0 in spdx:3.29" in output
    assert output.count("✓") == 12
    assert not list(empty.iterdir())


def test_the_constraints_pin_every_dependency_and_hold_no_url():
    lines = (ROOT / "constraints.txt").read_text().splitlines()[1:]
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = sum(project["optional-dependencies"].values(), project["dependencies"])
    names = {re.match(r"[\w.-]+", line)[0].lower().replace("_", "-") for line in listed}
    unpinned = names - {line.partition("==")[0] for line in lines} - {project["name"]}
    assert not unpinned, "run `make constraints`"
