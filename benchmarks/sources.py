"""Import, start-up, look-up and search, for a small source and a large one.

    python benchmarks/sources.py [--records 1000000] [--formats jsonl,csv,json,jsonl.gz]

Every figure comes from a fresh process. CPU seconds stand beside wall time, which a busy machine
stretches.
"""

import argparse
import csv
import gzip
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

COMMAND = [sys.executable, "-m", "dd_harness.cli"]
VOCABULARY = 50_000


def word(rank):
    return f"w{rank:x}ord"


def record_id(number):
    return f"rec-{number * 2654435761 % 2**32:08x}"  # distinct, and in no order


def records(count):
    """About 200 bytes each, with words as unevenly frequent as a language's."""
    chance, words = random.Random(1), [word(rank) for rank in range(VOCABULARY)]
    weights = list(accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))
    pool = chance.choices(words, cum_weights=weights, k=500_000)
    for number in range(count):
        drawn = pool[(first := chance.randrange(len(pool) - 18)) : first + 18]
        texts = {"title": " ".join(drawn[:4]), "description": " ".join(drawn[4:])}
        yield {"id": record_id(number), **texts, "year": str(1990 + number % 35)}


def write(path, count):
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["id", "title", "description", "year"])
            table.writeheader()
            table.writerows(records(count))
        elif path.suffix == ".json":
            items = enumerate(map(json.dumps, records(count)))
            file.write('{"items": [')
            file.writelines(f",{item}" if position else item for position, item in items)
            file.write("]}")
        else:
            file.writelines(json.dumps(record) + "\n" for record in records(count))


def start(arguments, folder, **options):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DD_")}
    environment = inherited | {"DD_CONFIG": str(folder / "harness.yaml")}
    return subprocess.Popen(arguments, env=environment, text=True, **options)


def cost(process, wall):
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{process.args} ended with {process.returncode}")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return f"{wall:.1f} s wall, {usage.ru_utime + usage.ru_stime:.1f} s CPU, peak {peak:.0f} MB"


def measure_import(folder, suffix, count):
    (folder / "profile.yaml").write_text("{profile_id: benchmark, version: 1, agents: {}}")
    (folder / "agents.yaml").write_text("agents: []")
    files = {name: f"{name}.yaml" for name in ("profile", "agents", "sources")}
    settings = files | {"runs": "runs", "principal_id": "benchmark"}
    (folder / "harness.yaml").write_text(json.dumps(settings))
    write(given := folder / f"given.{suffix}", count)
    began = time.perf_counter()
    arguments = [*COMMAND, "source", "add", given, "--ref", "big", "--json"]
    process = start(arguments, folder, stdout=subprocess.PIPE)
    printed = process.stdout.read()
    figures = cost(process, time.perf_counter() - began)
    table = sum(file.stat().st_size for file in (folder / "runs" / "cache").iterdir())
    sizes = f"input {given.stat().st_size / 1e6:.0f} MB, table {table / 1e6:.0f} MB"
    print(f"import {count} {suffix}: {figures}; {sizes}; {json.loads(printed)['sha256'][:12]}")


def measure_start(folder, count):
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    server = start([*COMMAND, "serve", "--port", "0"], folder, **pipes)
    log = ""
    while "serving on" not in log:
        if not (line := server.stdout.readline()):
            sys.exit(f"the server did not start:\n{log}")
        log += line
    wall = time.perf_counter() - began
    server.terminate()
    print(f"start-up {count}: {cost(server, wall)}")


def measure_reading(folder, count):
    from dd_harness.sources.library import Sources

    source = Sources.load(folder / "sources.yaml", folder / "runs" / "cache").get("big")
    chance = random.Random(2)
    wanted = [record_id(chance.randrange(count)) for _ in range(20_000)]
    began = time.process_time()
    assert all(map(source.get, wanted))
    print(f"look-up {count}: {(time.process_time() - began) / len(wanted) * 1e6:.1f} µs CPU")
    queries = {"two rare words": (9000, 20000), "rare and common": (0, 9000), "common": (0, 1, 2)}
    for kind, ranks in queries.items():
        times = []
        for _ in range(5):
            began = time.process_time()
            source.search(" ".join(map(word, ranks)), 10)
            times.append(time.process_time() - began)
        print(f"search {count}, {kind}: {statistics.median(times) * 1e3:.1f} ms CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--formats", default="jsonl,csv,json,jsonl.gz")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if options.read:
        measure_reading(options.read, options.records)
        return
    first, *others = options.formats.split(",")
    for suffix, count in [(first, 1000), *((each, options.records) for each in (first, *others))]:
        with tempfile.TemporaryDirectory() as name:
            measure_import(folder := Path(name), suffix, count)
            if suffix == first:
                measure_start(folder, count)
                reading = [sys.executable, __file__, "--read", name, "--records", str(count)]
                subprocess.run(reading, check=True)


if __name__ == "__main__":
    main()
