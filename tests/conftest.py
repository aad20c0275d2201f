import asyncio
import functools
import gc
import io
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import HealthCheck, settings
from support.replaying import false_alarms

from dd_harness.cli import main

# A background job ignores SIGINT, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# What `make test` was given must not reach a make that a test runs.
for name in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "ARGS"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

LONGEST = ("demo", "tutorial", "eval_command", "reviews", "survival", "provenance", "projects")


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist starts the files with the most tests first
    gc.set_threshold(20_000)  # as the command does


def pytest_collection_finish():
    gc.freeze()  # or each full collection searches every module and test


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left alone with one at the end."""
    rank = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(rank)))


@functools.cache
def _tls_context(*trusted, **given):
    return httpx.create_ssl_context(**given)


# Every `httpx.get` would read all the authorities' certificates again, which takes 30 ms.
httpx._transports.default.create_ssl_context = lambda **given: _tls_context(
    os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"), **given
)


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("DD_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module", autouse=True)
def every_ledger_replays(tmp_path_factory):
    """Each run that a file's tests leave in a ledger of files is judged again, and must agree."""
    base = tmp_path_factory.getbasetemp()
    before = set(base.iterdir())
    yield
    made = [path for path in set(base.iterdir()) - before if not path.is_symlink()]
    with ThreadPoolExecutor(1) as thread:  # Playwright may have a loop running in this one
        alarms = thread.submit(asyncio.run, false_alarms(made)).result()
    assert not alarms, "\n".join(["untouched runs replay differently:", *alarms])


@pytest.fixture
def cli(monkeypatch, capsys):
    """The command's entry point in this process, which saves starting one for each case."""

    def run(*arguments, stdin=b"", **variables):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as end:
            patch.setattr(sys, "argv", ["dd-harness", *map(str, arguments)])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
            for name, value in variables.items():
                patch.setenv(name, str(value))
            main()
        return SimpleNamespace(code=end.value.code, **capsys.readouterr()._asdict())

    return run


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it starts it again."""
    from support.postgres import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture
def database(postgres):
    return postgres.new_database()
