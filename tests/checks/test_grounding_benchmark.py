"""The grounding benchmark, on a sample of the licences."""

import subprocess
import sys

from support.processes import ROOT


def benchmark(*arguments):
    command = [sys.executable, ROOT / "benchmarks" / "grounding.py", "--every", "150", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_every_dishonest_answer_is_withheld_and_no_honest_one():
    done = benchmark()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 of 60 answers were judged wrongly" in done.stdout


def test_without_witnessing_a_forged_span_passes_and_the_benchmark_fails():
    done = benchmark("--unwitnessed")
    assert done.returncode == 1
    assert "| forged span | no | 5 | 5 | 0 |" in done.stdout
    assert "5 of 60 answers were judged wrongly" in done.stdout
