"""A command imports what it uses, and not the rest of the harness."""

import subprocess
from importlib import import_module

import pytest
import typer
from support.processes import COMMAND, Deployment, environment, free_port

from dd_harness.cli import COMMANDS

SLOW = {"aiohttp", "httpx", "starlette", "uvicorn", "psycopg", "dd_harness.conductor"}


def test_every_command_is_listed_and_has_its_own_help(cli):
    modules = {module for module, _ in COMMANDS.values()}
    apps = [import_module(f"dd_harness.cli.{module}").app for module in modules]
    assert {name for app in apps for name in typer.main.get_group(app).commands} == set(COMMANDS)
    for name in COMMANDS:
        assert f" {name} " in cli("--help").out
        assert f"dd-harness {name} " in cli(name, "--help").out


@pytest.mark.parametrize(
    ("arguments", "also"),
    [(["--help"], {"pydantic"}), (["verify"], set()), (["runs", "list"], set())],
    ids=["help", "verify", "runs list"],
)
def test_a_command_that_only_reads_loads_no_server_and_no_client(cli, tmp_path, arguments, also):
    config = Deployment(
        tmp_path, {"a": f"http://127.0.0.1:{free_port()}"}, profile={"agents": {}}
    ).config
    assert "agent-not-permitted" in cli("call", "a", "{}", DD_CONFIG=config).out
    variables = environment(DD_CONFIG=config, PYTHONPROFILEIMPORTTIME=1)
    done = subprocess.run([*COMMAND, *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & (SLOW | also)
