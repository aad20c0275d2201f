"""The demo, and the README's examples against it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

from support.demo import running_demo
from support.processes import ROOT, environment, eventually

README = (ROOT / "README.md").read_text()


def example(language, holding):
    (block,) = [b for b in re.findall(rf"```{language}\n(.*?)```", README, re.S) if holding in b]
    return block


def without_ids(text):
    return re.sub(r"[0-9a-f-]{36}|(?<=127\.0\.0\.1:)\d+", "", text)


def test_the_readme_shows_what_the_demo_prints_and_its_examples_work(tmp_path):
    with running_demo(tmp_path, "--serve", "--port", 0, DD_RUNS_DIR=tmp_path / "real") as demo:
        url = demo.url()
        for scene in example("text", "✓").split("\n\n"):
            assert without_ids(scene) in without_ids(demo.output)

        def run(program, block):
            script = block.replace("http://127.0.0.1:8100", url)
            return subprocess.check_output([program, "-c", script], env=environment(), text=True)

        task = json.loads(run("sh", example("sh", "curl ")))["result"]["task"]
        (check,) = task["artifacts"][0]["parts"][0]["data"]["checks"]["sources"]
        assert (check["source_id"], check["status"]) == ("CC-BY-4.0", "verified")
        client = example("python", "Client(")
        assert run(sys.executable, client).strip() == client.rpartition("# ")[2].strip()

        os.killpg(demo.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert demo.process.wait(60) == 0
        assert demo.left_nothing()
    assert not (tmp_path / "real").exists()


def test_a_result_that_is_off_fails_the_demo(tmp_path):
    (tmp_path / "kept/deposits").mkdir(parents=True)  # as if the depositor had not waited
    with running_demo(tmp_path, "--keep", "kept") as demo:
        assert demo.process.wait(240) == 1
        assert re.findall("^✗ (.*),", demo.output, re.M) == ["A deposit waits for a steward"]
        assert demo.left_nothing()
    assert (tmp_path / "kept/deleted.txt").read_text() == "ds-2\n"
    assert list((tmp_path / "kept/runs").rglob("*.jsonl"))


def test_a_signal_during_start_up_leaves_nothing_behind(tmp_path):
    with running_demo(tmp_path) as demo:
        eventually(lambda: list(demo.scratch.glob("*/logs/depositor.log")), timeout=120)
        demo.process.terminate()
        assert demo.process.wait(60) == 128 + signal.SIGTERM
        assert demo.left_nothing()


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with running_demo(tmp_path, "--serve", "--port", port) as demo:
            assert demo.process.wait(240) == 2
            assert f"cannot listen on 127.0.0.1:{port}" in demo.output
            assert demo.left_nothing()
