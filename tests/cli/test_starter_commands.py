"""`init`, `check` and `call`, on the deployment that `init` writes."""

import json
import re
import subprocess
import sys

import pytest
from support.issuer import issuer
from support.processes import Deployment, free_port

from dd_harness.cli.init import write_starter

QUESTION = '{"schema_class": "Question", "text": "cc by 4 — naïve"}'


@pytest.fixture(scope="module")
def agent_urls(tmp_path_factory):
    with subprocess.Popen(
        [sys.executable, "-m", "dd_agents", "--port", "0"],
        cwd=tmp_path_factory.mktemp("agents"),
        stdout=subprocess.PIPE,
        text=True,
    ) as agents:
        try:
            yield dict(agents.stdout.readline().strip().split(" is serving on ") for _ in range(6))
        finally:
            agents.terminate()


@pytest.fixture
def starter(tmp_path, agent_urls, monkeypatch):
    """With the agents' free ports in place of their usual ones."""
    write_starter(tmp_path)
    for port, url in enumerate(agent_urls.values(), 8101):
        edit(tmp_path / "agents.yaml", f"http://127.0.0.1:{port}", url)
    monkeypatch.setenv("DD_CONFIG", str(tmp_path / "harness.yaml"))
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def crosses(done):
    return re.findall("^✗ (.*)", done.out, re.M)


def test_init_says_what_to_run_next(cli, tmp_path):
    done = cli("init", tmp_path / "my harness")
    assert done.code == 0
    assert f"cd '{tmp_path}/my harness'" in done.out
    assert "/runs/" in (tmp_path / "my harness/.gitignore").read_text()


def test_init_writes_nothing_beside_a_file_it_would_overwrite(cli, tmp_path):
    (tmp_path / "sources.yaml").write_text("mine")
    done = cli("init", tmp_path)
    assert (done.code, "already has sources.yaml" in done.err) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert "cannot be written" in cli("init", tmp_path / "sources.yaml").err


def test_check_ticks_the_starter(cli, starter):
    done = cli("check", "--json")
    found = {line["subject"]: line["status"] for line in json.loads(done.out)["checks"]}
    assert done.code == 0
    assert found["source spdx:3.29"] == found["agent depositor"] == found["identity"] == "ok"
    assert [subject for subject in found if found[subject] != "ok"] == ["agent withdrawer"]


def test_check_gives_every_mistake_in_one_go(cli, starter):
    edit(starter / "data/spdx.jsonl", "MIT License", "MIT Licence")
    edit(starter / "profiles/default.yaml", "version:", "verison:")
    done = cli("check")
    profile, sources = crosses(done)
    assert done.code == 2
    assert "default.yaml:4: unknown key 'verison'" in profile
    assert "not its pin" in sources


def test_check_finds_an_agent_that_is_down_or_of_another_class(cli, starter, agent_urls):
    edit(starter / "agents.yaml", agent_urls["licence-advisor"], f"http://127.0.0.1:{free_port()}")
    edit(starter / "profiles/default.yaml", "depositor: deposit", "depositor: advise")
    done = cli("check")
    down, other = crosses(done)
    assert done.code == 1
    assert re.match("agent licence-advisor +unavailable", down)
    assert "declares the action class 'deposit'" in other
    assert "'deposit' requires approval, but no agent has that action class" in done.out


def test_check_reads_the_model_targets_too(cli, starter, monkeypatch):
    monkeypatch.setenv("DD_MODELS_CONFIG", str(starter / "absent.yaml"))
    done = cli("check")
    assert (done.code, "absent.yaml" in crosses(done)[0]) == (2, True)


def test_check_finds_that_the_claims_model_lacks_its_libraries(cli, starter, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    done = cli("check", DD_CLAIMS_MODEL="default")
    assert (done.code, "dd-harness[claims]" in crosses(done)[0]) == (2, True)


def test_check_without_settings_says_what_to_set(cli):
    done = cli("check")
    assert (done.code, "--config" in crosses(done)[0]) == (2, True)


def test_check_explains_a_token_and_call_signs_in_with_one(cli, starter, monkeypatch):
    with issuer() as provider:
        for key, value in provider.settings.items():
            monkeypatch.setenv(f"DD_{key.upper()}", value)
        good, expired = provider.token("ada"), provider.token("ada", iat=1, exp=2)
        done = cli("check", "--token", "-", stdin=f"Bearer {good}\r\n".encode())
        assert (done.code, provider.principal_id("ada") in done.out) == (0, True)
        done = cli("check", "--token", expired)
        assert (done.code, "expired" in crosses(done)[0], expired in done.out) == (1, True, False)

        assert "DD_TOKEN is refused" in cli("call", "licence-advisor", QUESTION).err
        monkeypatch.setenv("DD_TOKEN", good)
        envelope = json.loads(cli("call", "licence-advisor", QUESTION, "--json").out)
        assert envelope["acting_for"]["principal_id"] == provider.principal_id("ada")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_call_takes_its_input_in_every_form(cli, starter, encoding):
    (starter / "q.json").write_bytes(saved := f"{QUESTION}\r\n".encode(encoding))
    forms = [[QUESTION], [f"@{starter}/q.json"], ["-"], ["--text", json.loads(QUESTION)["text"]]]
    outputs = {
        cli("call", "licence-advisor", *form, "--idempotency-key", "k", stdin=saved).out
        for form in forms
    }
    (output,) = outputs  # one run, so the four requests were the same
    assert "verified   CC-BY-4.0 in spdx:3.29, retrieval witnessed" in output


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["careless-advisor", "--text", "MIT"], 1, "rule S1"),
        (["withdrawer", "--text", "all"], 1, "agent-not-permitted"),
        (["licence-advisor", '{"schema_class": "Question"}'], 1, "input-not-accepted"),
        (["depositor", '{"schema_class":"Deposit","title":"T","files":{"a":""}}'], 0, "waiting"),
        (["depositor", "--text", "x"], 2, "give it a Deposit as JSON"),
        (["nobody", "--text", "x"], 2, "nobody"),
        (["licence-advisor"], 2, "give one input"),
        (["licence-advisor", "{}", "--text", "x"], 2, "give one input"),
        (["licence-advisor", "cc by 4"], 2, "--text"),
        (["licence-advisor", "[]"], 2, "not a JSON object"),
        (["licence-advisor", '{"a": 1, "a": 2}'], 2, "duplicate key"),
        (["licence-advisor", '{"a": NaN}'], 2, "NaN"),
        (["licence-advisor", "--text", "\udcff"], 2, "lone surrogate"),
        (["licence-advisor", "@absent.json"], 2, "cannot be read"),
        (["licence-advisor", "-"], 2, "over the limit"),
        (["licence-advisor", "{}", "--url", "ftp://localhost"], 2, "URL"),
    ],
)
def test_call_names_what_went_wrong(cli, starter, arguments, code, said):
    done = cli("call", *arguments, stdin=b" " * (4 * 2**20 + 1))
    assert done.code == code
    assert said in (done.err if code == 2 else done.out)


def test_call_and_check_work_beside_a_running_server(cli, tmp_path, agent_urls):
    write_starter(tmp_path / "starter")
    served = Deployment(tmp_path, {"licence-advisor": agent_urls["licence-advisor"]})
    edit(served.config, "sources.yaml", "starter/sources.yaml")
    with served:
        for way in (["--config", served.config], ["--url", served.url]):
            done = cli("call", "licence-advisor", "--text", "GPLv3 or later", "--json", *way)
            assert json.loads(done.out)["payload"]["licences"][0]["spdx_id"] == "GPL-3.0-or-later"
        done = cli("check", "--config", served.config)
        assert (done.code, f"in use by {served.url}" in done.out) == (0, True)
    done = cli("call", "licence-advisor", QUESTION, "--url", served.url)
    assert (done.code, "cannot reach" in done.err) == (2, True)
