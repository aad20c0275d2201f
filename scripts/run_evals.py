"""Run the shipped evaluation set against the reference agents, with a scratch ledger.

Usage: python scripts/run_evals.py [options of `dd-harness eval run`]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from dd_agents.__main__ import AGENTS

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    # The caller's own settings are left out, so that no real ledger is touched.
    clean = {name: value for name, value in os.environ.items() if not name.startswith("DD_")}
    serve = [sys.executable, "-m", "dd_agents", "--port", "0"]
    with (
        tempfile.TemporaryDirectory(prefix="dd-eval-") as scratch,
        subprocess.Popen(serve, env=clean, cwd=scratch, stdout=subprocess.PIPE, text=True) as agent,
    ):
        try:
            lines = (agent.stdout.readline().strip() for _ in AGENTS)
            urls = dict(line.split(" is serving on ") for line in lines if line)
            if len(urls) < len(AGENTS):
                sys.exit("the reference agents did not start")
            listed = [{"name": name, "url": url} for name, url in urls.items()]
            agents = Path(scratch, "agents.yaml")
            agents.write_text(json.dumps({"agents": listed}))
            settings = {
                "DD_CONFIG": str(ROOT / "harness.yaml"),
                "DD_AGENTS_CONFIG": str(agents),
                "DD_RUNS_DIR": str(Path(scratch, "runs")),
                "DD_WRITE_CRATE": "0",
            }
            dataset = ROOT / "evals" / "licence-advisor.jsonl"
            run = [sys.executable, "-m", "dd_harness.cli", "eval", "run", dataset, *sys.argv[1:]]
            return subprocess.run(run, env=clean | settings).returncode
        finally:
            agent.terminate()


if __name__ == "__main__":
    sys.exit(main())
