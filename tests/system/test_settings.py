"""Settings, and configuration files as people save and mistype them."""

import signal
import sys

import httpx
import pytest
from support.accounts import SOURCES, say
from support.processes import Deployment, command, free_port

from dd_harness import HarnessError, Settings, build_conductor
from dd_harness.testing import ScriptedAgent, make_conductor

PROFILE = """\
profile_id: universit\u00e9   # a comment
version: 1.10
agents:
  no: advise
  2024-05-21: advise
actions_requiring_approval: [deposit]
"""
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


async def envelope_under(folder, raw):
    folder.mkdir()
    (folder / "profile.yaml").write_bytes(raw)
    agents = ScriptedAgent("no", "hi"), ScriptedAgent("2024-05-21", "hi")
    async with make_conductor(folder, *agents, profile=folder / "profile.yaml") as conductor:
        assert (await conductor.invoke(say("", "2024-05-21"))).state == "completed"
        return (await conductor.invoke(say("", "no"))).envelope


@pytest.mark.parametrize(
    "saved",
    [
        PROFILE.encode("utf-8-sig"),
        PROFILE.encode("utf-16"),
        PROFILE.encode("cp1252"),
        PROFILE.replace("\n", "\r\n").encode(),
        PROFILE.replace("\n", "\t\n").encode(),
        PROFILE.replace("   #", "\t#").replace("no: ", "no:\t").encode(),
        f"---\n{PROFILE}\t\n\nroles:\n...\n".encode(),
    ],
    ids=["BOM", "UTF-16", "Windows-1252", "CRLF", "trailing tabs", "inner tabs", "markers"],
)
async def test_a_profile_reads_the_same_however_it_is_saved_and_ids_stay_text(tmp_path, saved):
    clean = await envelope_under(tmp_path / "clean", PROFILE.encode())
    envelope = await envelope_under(tmp_path / "saved", saved)
    assert envelope.outcome.status == "succeeded"
    assert envelope.policy_bundle_ref == "profile:universit\u00e9@v1.10"
    assert envelope.policy_digest == clean.policy_digest


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("profile.yaml", "profile_id: a\nversion: 1\nversion: 2\n", ":3: duplicate key 'version'"),
        (
            "profile.yaml",
            "profile_id: a\nversion: 1\nagent: {}\n",
            ":3: unknown key 'agent'; did you",
        ),
        ("profile.yaml", "profile_id: null\nversion: 1\n", ":1: profile_id is missing"),
        ("profile.yaml", "profile_id: a\nversion: 1\nagents:\n  b:\n", ":4: agents.b.action_class"),
        ("profile.yaml", "profile_id: a\nversion: 1\nagents:\n\tb: c\n", ":4: .*spaces, not tabs"),
        ("profile.yaml", "profile_id: a\nversion: 1\nroles:\n  boss: [x]\n", ":4: .*'steward'"),
        ("profile.yaml", "- a\n", ":1: .*mapping"),
        ("profile.yaml", "a: 1\n---\nb: 2\n", ":3: a second document"),
        ("profile.yaml", "a: &a [*a]\n", ":1: the alias"),
        pytest.param("profile.yaml", BOMB, ":6: .*over 100000 values", id="alias bomb"),
        pytest.param("profile.yaml", "[" * 5000, ":1: .*nesting", id="deep"),
        pytest.param("profile.yaml", "#" * 2**21, ": is over the limit", id="large"),
        (
            "agents.yaml",
            "agents:\n- name: a\n  url: http://localhost\n  timeout_s: 0\n",
            ":4: .*than 0",
        ),
        ("agents.yaml", "agents:\n- name: a\n  url: localhost:8101\n", ":3: .*give a URL"),
        ("harness.yaml", "profile: p\nrun: r\n", ":2: unknown key 'run'; did you mean 'runs'"),
    ],
)
def test_a_mistake_is_one_line_with_file_line_and_cause(tmp_path, name, text, said):
    deployment = Deployment(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(HarnessError, match=name + said) as error:
        build_conductor(Settings.from_env(config=deployment.config))
    assert "\n" not in str(error.value)


def test_a_variable_wins_over_the_file_and_the_file_over_defaults(tmp_path, monkeypatch):
    (tmp_path / "harness.yaml").write_text("profile: from-file\nruns: from-file\n")
    monkeypatch.setenv("DD_CONFIG", str(tmp_path / "harness.yaml"))
    monkeypatch.setenv("DD_RUNS_DIR", "/from-variable")
    monkeypatch.setenv("DD_WRITE_CRATE", "0")
    settings = Settings.from_env(
        {"profile": "/default", "runs": "/default", "DD_AGENTS_CONFIG": "/a"}
    )
    paths = str(settings.runs), settings.profile, str(settings.agents)
    assert paths == ("/from-variable", tmp_path / "from-file", "/a")
    assert settings.write_crate is False


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"DD_PRINCIPAL_ID": "sam"}, "sam"),
        ({"DD_PRINCIPAL_ID": "sam", "DD_PRINCIPAL_NAME": "Sam"}, "Sam"),
        ({"DD_PRINCIPAL_ID": "ada"}, "Ada"),
    ],
)
def test_another_principal_does_not_take_the_name_in_the_file(monkeypatch, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    settings = Settings.from_env({"principal_id": "ada", "principal_name": "Ada"})
    assert settings.principal.name == name


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"DD_PRINCIPAL_KIND": "robot"}, "DD_PRINCIPAL_KIND: .*'accountable_role'"),
        ({"DD_OIDC_ISSUER": "http://idp.example"}, "DD_OIDC_ISSUER: .*HTTPS"),
        ({"DD_OIDC_ISSUER": "https://idp.example"}, "set DD_OIDC_CLIENT_ID"),
        ({"DD_OIDC_CLIENT_ID": "c"}, "without DD_OIDC_ISSUER"),
        ({"DD_OIDC_ISSUER": "https://idp.example", "DD_PRINCIPAL_ID": "p"}, "both set"),
    ],
)
def test_a_wrong_variable_is_named(monkeypatch, variables, said):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(HarnessError, match=said):
        Settings.from_env()


def test_serve_has_no_default_files(tmp_path):
    Deployment(tmp_path)
    (tmp_path / ".env").write_text("DD_CONFIG=harness.yaml\n")
    done = command("serve", "--port", "0", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "DD_PROFILE is not set" in done.stderr


def test_a_source_that_no_longer_matches_its_pin_stops_start_up(tmp_path):
    deployment = Deployment(tmp_path, sources=SOURCES)
    (pinned,) = tmp_path.glob("*.data")
    pinned.write_text(pinned.read_text().replace("true", "false"))
    done = deployment.command("serve", "--port", "0")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "sources.yaml:6: " in done.stderr
    assert "not its pin" in done.stderr


def test_an_open_server_warns_unless_it_is_on_loopback_and_stops_cleanly(tmp_path):
    deployment = Deployment(tmp_path, {"down": f"http://127.0.0.1:{free_port()}"})
    with deployment:
        assert "unauthenticated" not in deployment.log
    assert deployment.process.returncode == 0
    deployment.start("--host", "0.0.0.0", DD_TRUSTED_NETWORK="true")
    assert deployment.stop(signal.SIGINT) == 0
    assert "unauthenticated and 0.0.0.0 is not loopback" in deployment.log
    assert "Traceback" not in deployment.log


@pytest.mark.parametrize("legacy", [True, False])
def test_a_card_asked_for_with_no_version_has_0_3_s_fields_unless_told_not_to(tmp_path, legacy):
    with Deployment(tmp_path, legacy_cards=legacy) as deployment:
        card = httpx.get(f"{deployment.url}/.well-known/agent-card.json").json()
    assert ("url" in card, "supportedInterfaces" in card) == (legacy, True)


@pytest.mark.parametrize(
    "url",
    [
        "mysql://u:hunter2@db/x",
        "postgres://u:hun@ter2@db",
        "postgres://u:hun/ter2@db",
        "postgres://u:hun%ter2@db",
    ],
)
def test_a_malformed_database_url_is_named_and_not_quoted(monkeypatch, url):
    monkeypatch.setenv("DD_DATABASE_URL", url)
    with pytest.raises(HarnessError, match=r"^DD_DATABASE_URL: ") as error:
        Settings.from_env()
    assert "hun" not in str(error.value)


def test_a_database_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setenv("DD_DATABASE_URL", "postgresql://127.0.0.1/x")
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(HarnessError, match=r"pip install .+\[postgres\]"):
        Settings.from_env().ledger.store()
