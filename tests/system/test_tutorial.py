"""docs/tutorial.md, run in one shell as its reader would."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import bagit
from support.processes import ROOT, environment, shared_file


def steps():
    """Each command of the page, with the lines that it is shown to print."""
    blocks = re.findall(r"```console\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    return [step.splitlines() for step in re.split(r"^\$ ", "".join(blocks), flags=re.M)[1:]]


def as_pattern(shown):
    return ".*".join(re.escape(" ".join(piece.split())) for piece in shown.split("…"))


def test_the_tutorial_does_what_it_shows(tmp_path):
    data = shlex.quote(str(shared_file("penguins")))
    with subprocess.Popen(
        [sys.executable, "-m", "dd_agents", "--port", "0"],
        env=environment(DEPOSITS_DIR=tmp_path / "tutorial/deposits"),
        stdout=subprocess.PIPE,
        text=True,
    ) as agents:
        try:
            # The page's agents listen on fixed ports, and these on free ones.
            urls = [agents.stdout.readline().split()[-1] for _ in range(6)]
            moves = ";".join(f"s|http://127.0.0.1:{n}$|{url}|" for n, url in enumerate(urls, 8101))
            script = "\n".join(f'{command}\necho "@@ $?"' for command, *_ in steps())
            script = script.replace("/path/to/your/data", data)
            script = script.replace("python -m dd_agents &", f"sed -i.old '{moves}' agents.yaml")
            output = subprocess.run(
                ["bash", "-o", "pipefail", "-c", script],
                cwd=tmp_path,
                env=environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}"),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            ).stdout
        finally:
            agents.terminate()

    results = re.findall(r"(.*?)@@ (\d+)\n", output, re.S)
    for (command, *shown), (printed, status) in zip(steps(), results, strict=True):
        assert status == (command.partition("# exits ")[2] or "0"), f"{command}\n{printed}"
        lines = iter(" ".join(line.split()) for line in printed.splitlines())
        for wanted in shown:
            found = any(re.fullmatch(as_pattern(wanted), line) for line in lines)
            assert found, f"{command}\nlacks: {wanted}\n{printed}"

    (bag,) = (tmp_path / "tutorial/deposits").iterdir()
    record = json.loads((bag / "data/project.json").read_text())
    assert bagit.Bag(str(bag)).is_valid()
    assert (record["fields"]["licence"], record["inventories"][0]["files"]) == (["CC0-1.0"], 2)
