"""A mistake in `agents.yaml` is one line: the file, the line, the cause, and never a secret."""

import re
import textwrap

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from support.processes import ROOT

from dd_harness.base.errors import ConfigError
from dd_harness.base.retry import Retry
from dd_harness.upstream.agents_file import AgentEntry, load_agents
from dd_harness.upstream.breaker import BreakerOptions
from dd_harness.upstream.credentials import ApiKey, Auth, OAuth, Tls

START = "agents:\n  - name: a\n    url: https://agent.example\n"
OAUTH = "auth:\n  oauth:\n    token_url: {}\n    client_id: c\n    client_secret: {}"


def load(folder, more):
    (file := folder / "agents.yaml").write_text(START + textwrap.indent(more, "    "))
    return load_agents(file)


@pytest.mark.parametrize(
    ("more", "line", "said"),
    [
        ("timeout_s: 0", 4, "greater than 0"),
        ("timeout: 5", 4, "did you mean 'timeout_s'"),
        ("retry:\n  attempts: 99", 5, "less than or equal to 10"),
        ("allow_origins: [agent.example]", 4, "give a URL"),
        ("endpoint: https://me:hunter2@agent.example", 4, "credentials"),
        ("auth:\n  bearer: {env: UNSET_TOKEN}", 5, "the variable UNSET_TOKEN is not set"),
        ("auth:\n  bearer: {file: absent}", 5, "absent cannot be read"),
        ("auth:\n  bearer: {file: empty}", 5, "empty is empty"),
        ("auth:\n  api_key: {file: lines}", 5, "one line of ASCII"),
        ("auth:\n  bearer: {file: .}", 5, "not a regular file"),
        ("auth: hunter2", 4, "never written out"),
        ("auth:\n  bearer: hunter2", 5, "never written out"),
        ("auth:\n  bearer: [hunter2]", 5, "never written out"),
        ("auth:\n  bearer: {env: sk-hunter2}", 5, "the name of a variable"),
        ("auth:\n  bearer: {value: hunter2}", 5, "unknown key 'value'"),
        ("auth:\n  bearer: {}", 5, "either env or file"),
        ("auth:\n  bearer:", 5, "bearer is empty"),
        ("auth:\n  api_key: {env: A, header: 'Key: hunter2'}", 5, "a header's name alone"),
        ("auth:\n  bearer: {env: A}\n  api_key: {env: A, header: authorization}", 4, "keep one"),
        (OAUTH.format("https://idp.example", "hunter2"), 8, "never written out"),
        (OAUTH.format("https://idp.example", "{env: UNSET}"), 8, "UNSET is not set"),
        (OAUTH.format("http://idp.example", "{env: UNSET}"), 6, "use HTTPS"),
        ("tls:\n  ca: absent", 5, "absent cannot be read"),
        ("tls:\n  ca: lines", 5, "holds no PEM certificate"),
        ("tls:\n  cert: lines", 5, "no PEM certificate with its own key"),
        ("tls:\n  key: lines", 4, "add cert"),
        ("forward_headers:\n  - X-Tenant\n  - 'X-*'", 6, "not the name of one header"),
        ("auth: {api_key: {env: A}}\nforward_headers: [x_api_key]", 5, "sets it itself"),
        *(
            (f"forward_headers: [{name}]", 4, f"{name!r} cannot be forwarded")
            for name in (
                *("Authorization", "proxy-authorization", "Cookie", "X-Forwarded-Access-Token"),
                *("Host", "Connection", "Transfer_Encoding", "Content-Length", "Accept-Encoding"),
                *("A2A-Version", "traceparent"),
            )
        ),
    ],
)
def test_a_mistake_is_named_at_its_line(tmp_path, more, line, said):
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "lines").write_text("hunter2\nhunter2\n")
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, more)
    error = str(raised.value)
    assert error.startswith(f"{tmp_path / 'agents.yaml'}:{line}: ") and said in error
    assert "hunter2" not in error and "\n" not in error


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ("{name: a, url: 'http://b.example'}", "two agents are named 'a'"),
        ("{name: a/b, url: 'http://b.example'}", "a name stands in URLs"),
        ("{name: b}", "url is missing"),
        ("{name: b, url: 'localhost:8101'}", "give a URL such as"),
        ("{name: b, url: 'http://b..example\u2603:80'}", "give a URL such as"),
        ("{name: b, url: 'http://b.example', tls: {}}", "its url is not https"),
    ],
)
def test_a_bad_entry_is_named_at_its_line(tmp_path, second, said):
    (file := tmp_path / "agents.yaml").write_text(f"{START}  - {second}\n", "utf-8")
    with pytest.raises(ConfigError, match=f":4: .*{said}"):
        load_agents(file)


def test_an_encrypted_key_needs_its_password_and_never_asks_for_it(tmp_path, monkeypatch):
    issued = trustme.CA().issue_cert("harness.example")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    locked = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"hunter2"),
    )
    (tmp_path / "both.pem").write_bytes(issued.cert_chain_pems[0].bytes() + locked)
    with pytest.raises(ConfigError, match="add key_password"):
        load(tmp_path, "tls: {cert: both.pem}")
    monkeypatch.setenv("KEY_PASSWORD", "hunter2")
    (entry,) = load(tmp_path, "tls: {cert: both.pem, key_password: {env: KEY_PASSWORD}}")
    assert entry.tls.cert == tmp_path / "both.pem"


def test_the_reference_names_every_key():
    page = (ROOT / "docs" / "reference.md").read_text()
    for section in (AgentEntry, Auth, ApiKey, OAuth, Tls, Retry, BreakerOptions):
        for key in section.model_fields:
            assert re.search(rf"`([\w\[\]]+\.)*{key}`", page), key
