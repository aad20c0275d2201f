"""Times `dd-harness project` on a folder of many small files, of which one in 20 is a table.

Usage: python benchmarks/projects.py [FILES]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dd_harness.cli.init import write_starter

TABLE = "site,day,mass_g\n" + "Torgersen,2007-11-11,3750\n" * 150


def timed(home: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "dd_harness.cli", "project", *arguments]
    start = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--config", str(home / "harness.yaml")], stdout=subprocess.PIPE, text=True
    )
    output = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments[0]} failed")
    print(
        f"{arguments[0]:18} {time.perf_counter() - start:6.1f} s {usage.ru_maxrss / 1024:5.0f} MiB"
    )
    return output.strip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        home, data = Path(scratch, "home"), Path(scratch, "data")
        write_starter(home)
        for number in range(int(sys.argv[1]) if sys.argv[1:] else 100_000):
            (folder := data / f"site-{number // 1000}").mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.{'txt' if number % 20 else 'csv'}").write_text(TABLE)
        project = timed(home, "create", "Many files")
        print(timed(home, "add-inventory", project, str(data)).partition("\n")[0])
        timed(home, "choose-repository", project, "--re3data", "r3d100000044")
        timed(home, "show", project)
        timed(home, "events", project)
        stored = sum(path.stat().st_size for path in (home / "projects").glob("*/*/*"))
        print(f"stored: {stored / 1e6:.0f} MB")
