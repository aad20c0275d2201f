"""One and two replicas on PostgreSQL, and what a run costs the database.

    python benchmarks/replicas.py [--count N]

It starts a throwaway PostgreSQL, with fsync on. docs/performance.md has the method.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import speed
import uvloop

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.postgres import Postgres, sql

CALLERS, ROUNDS = 32, 5
STATEMENTS = "SELECT sum(calls) FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'"
WAL = "SELECT pg_current_wal_lsn() - '0/0'"


def database_cpu_s(postgres):
    """Of the server, its living processes and those that have ended."""
    ticks, server = 0, str(postgres.process.pid)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = stat.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if server in (stat.parent.name, fields[1]):
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def one(url, statement):
    return float(sql(url, statement)[0][0])


async def spread(urls, count, callers):
    """Each call's seconds, and the wall time of all."""
    began, n = time.perf_counter(), len(urls)
    loads = await asyncio.gather(
        *(speed.load(u, "contract", count // n, callers // n) for u in urls)
    )
    return [s for seconds, _ in loads for s in seconds], time.perf_counter() - began


def measure(postgres, url, servers, count, callers):
    urls = [speed.address(server, "contract", True) for server in servers]
    uvloop.run(spread(urls, 200, callers))
    rounds = []
    for _ in range(ROUNDS):
        counted = [one(url, statement) for statement in (STATEMENTS, WAL)]
        before = sum(server.cpu_s() for server in servers), database_cpu_s(postgres)
        seconds, wall = uvloop.run(spread(urls, count, callers))
        after = sum(server.cpu_s() for server in servers), database_cpu_s(postgres)
        cpu = [(b - a) / count * 1000 for a, b in zip(before, after, strict=True)]
        statements, wal = one(url, STATEMENTS) - counted[0], one(url, WAL) - counted[1]
        p50 = statistics.median(seconds) * 1000
        rounds.append((count / wall, p50, *cpu, statements / count, wal / count / 1000))
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main(count):
    print("| Replicas | Callers | Runs/s | p50 | Replicas' CPU | Database CPU | Statements | WAL |")
    print("|---|---|---|---|---|---|---|---|")
    settings = {"fsync": "on", "shared_preload_libraries": "pg_stat_statements"}
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(**settings))
        agent = stack.enter_context(speed.peer("agent"))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = speed.deploy(folder, agent)
        url = os.environ["DD_DATABASE_URL"] = postgres.new_database()
        os.environ["DD_KEYS_DIR"] = str(folder / "keys")
        sql(url, "CREATE EXTENSION pg_stat_statements")
        servers = []
        for loads in ((1, CALLERS), (CALLERS, 2 * CALLERS)):
            servers.append(stack.enter_context(speed.harness(config)))
            for callers in loads:
                row = measure(postgres, url, servers, count if callers > 1 else count // 5, callers)
                form = (
                    "| {} | {} | {:.0f} | {:.0f} ms | {:.2f} ms | {:.2f} ms | {:.2f} | {:.1f} kB |"
                )
                print(form.format(len(servers), callers, *row), flush=True)
        before = one(url, STATEMENTS)
        time.sleep(20)
        print(f"\nidle: {(one(url, STATEMENTS) - before) / 40:.1f} statements a second a replica")
        runs = one(url, "SELECT count(*) FROM dd_runs")
        tables = "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relname LIKE 'dd\\_%'"
        print(f"stored: {one(url, tables + ' AND relkind = $$r$$') / runs / 1000:.1f} kB a run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="runs in a round")
    main(parser.parse_args().count)
