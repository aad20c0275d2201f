"""Write constraints.txt: what pip would install for pyproject.toml and all its extras.

It keeps the pins that are there. Delete a line to take that package's newest release.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = f".[{','.join(project['optional-dependencies'])}]"
    dry_run = ["install", "--quiet", "--dry-run", "--ignore-installed", "--report", "-", wanted]
    dry_run += ["--constraint", "constraints.txt"]
    report = subprocess.check_output([sys.executable, "-m", "pip", *dry_run], cwd=ROOT)
    packages = (item["metadata"] for item in json.loads(report)["install"])
    pins = sorted(
        f"{package['name'].lower().replace('_', '-')}=={package['version'].partition('+')[0]}"
        for package in packages
        if package["name"] != project["name"]
    )
    heading = "# Written by `make constraints`. Run it on the oldest supported Python."
    (ROOT / "constraints.txt").write_text("\n".join([heading, *pins, ""]))
