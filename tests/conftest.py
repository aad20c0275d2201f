import os
import signal

import pytest
from hypothesis import HealthCheck, settings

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


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("DD_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it starts it again."""
    from support.postgres import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture
def database(postgres):
    return postgres.new_database()
