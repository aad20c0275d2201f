"""The scripts behind docs/performance.md still run. Nothing here is timed."""

import subprocess
import sys

import pytest
from support.processes import ROOT


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("speed.py signed_in --count 8", "| plain | dd-harness |"),
        ("speed.py stored --count 20", "/runs?source=MIT"),
        ("speed.py verify --count 20", "20 runs: exit 0"),
        ("speed.py slow --count 4", "4 of 4 answered"),
        ("replicas.py --count 10", "| 2 | 64 |"),
        ("report.py --count 20", "20 runs"),
        ("tools_and_models.py runs", "| Whole run | dd-harness |"),
    ],
)
def test_a_benchmark_runs_to_its_end(command, shown):
    argv = [sys.executable, *command.split()]
    done = subprocess.run(argv, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert shown in done.stdout
