"""The databases that operators really have: behind PgBouncer, or too old."""

import os
import shutil
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.postgres import Postgres, pgbouncer, sql
from support.processes import COMMAND, Deployment, environment
from support.replicas import Agent, replicas, state, unique

pytestmark = pytest.mark.full


def test_two_replicas_and_a_command_fit_in_pgbouncer_s_default_pool(tmp_path, database, cli):
    with (
        pgbouncer(database) as pooled,
        Agent().serving() as agent,
        replicas(tmp_path, pooled, 2, {"plain": agent.url}) as both,
        ThreadPoolExecutor(48) as callers,
    ):

        def call(n):
            task = both[n % 2].begin("plain", unique("slow"), key=unique("key"))
            return state(both[1 - n % 2].ended("plain", task))

        assert Counter(callers.map(call, range(192))) == {"completed": 192}
        held = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        assert sql(database, f"{held} AND pid <> pg_backend_pid()")[0][0] <= 18
        assert cli("verify", "--config", both[0].config).code == 0


def said_by_each_command(folder, url, cli):
    site = Deployment(folder, database_url=url)
    serve, variables = [*COMMAND, "serve", "--port", "0"], environment(DD_CONFIG=site.config)
    served = subprocess.run(serve, env=variables, capture_output=True, text=True, timeout=90)
    assert served.returncode and "Traceback" not in served.stderr
    yield served.stderr
    for command in ["check"], ["verify"], ["runs", "list"]:
        done = cli(*command, "--config", site.config)
        assert done.code != 0
        yield done.out + done.err


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "server_round_robin": 1},
        {"pool_mode": "statement"},
    ],
)
def test_a_pooler_that_shares_sessions_is_refused_at_start(tmp_path, database, cli, settings):
    with pgbouncer(database, **settings) as pooled:
        with ThreadPoolExecutor(3) as others:  # so that it has several to hand out
            list(others.map(sql, [pooled] * 3, ["SELECT pg_sleep(0.3)"] * 3))
        for said in said_by_each_command(tmp_path, pooled, cli):
            assert "set pool_mode = session" in said
    assert sql(database, "SELECT 1 FROM pg_tables WHERE schemaname = 'public'") == []


def test_postgresql_13_is_told_to_be_too_old(tmp_path, cli):
    if not shutil.which("micromamba"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs micromamba")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # under root, the server runs as nobody
        install = ["create", "-qy", "-p", f"{folder}/13", "-c", "conda-forge", "postgresql=13"]
        subprocess.run(["micromamba", *install], check=True)
        with Postgres(Path(folder, "13", "bin")) as old:
            for said in said_by_each_command(tmp_path, old.url(), cli):
                assert "the server is PostgreSQL 13; use 14 or later" in said
