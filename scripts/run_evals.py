"""Run the shipped evaluation set against the reference advisor, with a scratch ledger.

Usage: python scripts/run_evals.py [options of `dd-harness eval run`]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ADVISOR = "licence-advisor"


def main() -> int:
    # The caller's own settings are left out, so that no real ledger is touched.
    clean = {name: value for name, value in os.environ.items() if not name.startswith("DD_")}
    serve = [sys.executable, "-m", "dd_agents", ADVISOR, "--port", "0"]
    with (
        tempfile.TemporaryDirectory(prefix="dd-eval-") as scratch,
        subprocess.Popen(serve, env=clean, cwd=scratch, stdout=subprocess.PIPE, text=True) as agent,
    ):
        try:
            url = agent.stdout.readline().partition(" is serving on ")[2].strip()
            if not url:
                sys.exit("the licence advisor did not start")
            agents = Path(scratch, "agents.yaml")
            agents.write_text(f"agents: [{{name: {ADVISOR}, url: '{url}'}}]\n")
            settings = {
                "DD_CONFIG": str(ROOT / "harness.yaml"),
                "DD_AGENTS_CONFIG": str(agents),
                "DD_RUNS_DIR": str(Path(scratch, "runs")),
                "DD_WRITE_CRATE": "0",
            }
            dataset = ROOT / "evals" / f"{ADVISOR}.jsonl"
            run = [sys.executable, "-m", "dd_harness.cli", "eval", "run", dataset, *sys.argv[1:]]
            return subprocess.run(run, env=clean | settings).returncode
        finally:
            agent.terminate()


if __name__ == "__main__":
    sys.exit(main())
