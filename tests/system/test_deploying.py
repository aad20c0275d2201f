"""The Dockerfile, the Compose files and the unit, as far as they run without Docker and systemd."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import httpx
import psycopg
import pytest
import yaml
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from support.browser import Visitor, chromium
from support.doubles import serving
from support.processes import ROOT, command, environment, eventually, free_port
from support.stack import BIN, PASSWORD, REPLICAS, Stack, compose_config, instructions, replaced

from dd_harness.settings import Settings
from dd_harness.workbench.demo_issuer import CLIENT_ID, DemoIssuer
from dd_sdk import Client

pytestmark = pytest.mark.full

UNIT = (ROOT / "deploy" / "dd-harness.service").read_text()
QUESTION = {"schema_class": "Question", "text": "cc by 4"}
PUBLIC = ("compose.yaml", "compose.public.yaml")
VERIFIER = "v" * 43


def in_unit(key):
    return re.findall(rf"^{key}=(.*)", UNIT, re.MULTILINE)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with serving(lambda url: DemoIssuer(url).app) as issuer:
        oidc = {"DD_OIDC_ISSUER": issuer, "DD_OIDC_CLIENT_ID": CLIENT_ID}
        with Stack(tmp_path_factory.mktemp("stack"), **oidc) as stack:
            with (stack.deploy / "site" / "harness.yaml").open("a") as settings:
                settings.write("oidc_roles_claim: roles\n")
            yield stack.up()


def signed_in(stack, begun_at, ended_at):
    way = httpx.get(f"{begun_at}/workbench/sign-in").json()
    challenge, back = create_s256_code_challenge(VERIFIER), f"{stack.url}/workbench/"
    asked = {"client_id": way["client_id"], "redirect_uri": back, "person": "researcher"}
    asked |= {"code_challenge": challenge, "code_challenge_method": "S256", "nonce": challenge}
    location = httpx.get(way["authorization_endpoint"], params=asked).headers["location"]
    code = dict(parse_qsl(location.partition("?")[2]))["code"]
    proof = {"code": code, "code_verifier": VERIFIER, "redirect_uri": back}
    return httpx.post(f"{ended_at}/workbench/sign-in", json=proof).json()["id_token"]


@pytest.fixture(scope="module")
def token(stack):
    return signed_in(stack, stack.url, stack.url)


def test_the_build_context_makes_a_whole_wheel(tmp_path):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in lines
    context = tmp_path / "context"
    for name in (line[1:] for line in lines if line.startswith("!")):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    built = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, context]
    subprocess.run(built, check=True, capture_output=True)
    (wheel,) = map(zipfile.ZipFile, tmp_path.glob("*.whl"))
    assert "dd_harness/workbench/static/index.html" in wheel.namelist()
    assert any(name.endswith(".sql") for name in wheel.namelist())
    about = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA")))
    extras = re.search(r"'\.\[(.*)\]'", instructions("RUN")[0][0])[1].split(",")
    assert all(f"Provides-Extra: {extra}\n" in about.decode() for extra in extras)


@pytest.mark.parametrize(
    ("files", "given", "said"),
    [
        (PUBLIC[:1], {}, "DD_DATABASE_PASSWORD"),
        (PUBLIC, {"DD_DATABASE_PASSWORD": "x", "DD_HARNESS_URL": "https://a"}, "needs sign-in"),
    ],
)
def test_compose_refuses_no_password_and_a_public_server_with_no_sign_in(
    tmp_path, files, given, said
):
    done = compose_config(tmp_path / "deploy", *files, **given)
    assert done.returncode and said in done.stderr


def test_only_the_public_file_publishes_a_port_beyond_loopback(tmp_path):
    def published(*files):
        given = dict.fromkeys(("DD_DATABASE_PASSWORD", "DD_OIDC_ISSUER", "DD_HARNESS_URL"), "x")
        done = compose_config(tmp_path / files[-1], *files, **given)
        assert done.returncode == 0, done.stderr
        services = yaml.safe_load(done.stdout)["services"].values()
        return sorted("127.0.0.1" in str(port) for one in services for port in one.get("ports", ()))

    assert (published("compose.yaml"), published(*PUBLIC)) == ([True], [False, True])


def test_the_stop_time_outs_leave_room_for_the_drain():
    services = yaml.safe_load((ROOT / "deploy" / "compose.yaml").read_text())["services"]
    given = [services[name]["stop_grace_period"].removesuffix("s") for name in REPLICAS]
    assert min(map(int, given + in_unit("TimeoutStopSec"))) >= Settings().shutdown_grace_s + 15


def test_systemd_has_nothing_to_say_of_the_unit(tmp_path):
    (unit := tmp_path / "dd-harness.service").write_text(
        UNIT.replace("/opt/dd-harness/bin", str(BIN))
    )
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def test_the_unit_s_commands_serve_reload_and_stop(tmp_path):
    port, log = free_port(), tmp_path / "log"
    places = {"/opt/dd-harness/bin": BIN, "/etc/": f"{tmp_path}/etc/", "8100": port}
    places["/var/lib/"] = f"{tmp_path}/lib/"
    command("init", tmp_path / "etc" / "dd-harness")
    configured = sorted((tmp_path / "etc").rglob("*"))
    variables = dict(replaced(one, places).split("=") for one in in_unit("Environment"))
    words = shlex.split(replaced(*in_unit("ExecStart"), places))
    with log.open("w") as output:
        server = subprocess.Popen(words, env=environment(**variables), stderr=output)
    try:
        eventually(lambda: server.poll() is not None or "serving on" in log.read_text(), timeout=90)
        assert server.poll() is None, log.read_text()
        assert httpx.get(f"http://127.0.0.1:{port}/readyz", timeout=60).status_code == 200
        reload = replaced(*in_unit("ExecReload"), {"$MAINPID": server.pid})
        subprocess.run(shlex.split(reload), check=True)
        eventually(lambda: "reloaded under" in log.read_text())
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
    finally:
        server.kill()
    assert sorted((tmp_path / "etc").rglob("*")) == configured  # the unit makes it read-only


def test_the_password_opens_one_database_and_no_superuser(stack):
    def connected(user):
        at = {"host": "127.0.0.1", "port": stack.database.port, "dbname": "harness"}
        return psycopg.connect(**at, user=user, password=PASSWORD)

    with connected("harness") as connection:
        assert connection.execute("SHOW is_superuser").fetchone() == ("off",)
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        connected("postgres")


def test_a_sign_in_begins_on_one_replica_and_ends_on_the_other(stack):
    one, other = (f"http://127.0.0.1:{stack.ports[name]}" for name in REPLICAS)
    bearer = {"Authorization": f"Bearer {signed_in(stack, one, other)}"}
    for url in (one, other):
        who = httpx.get(f"{url}/whoami", headers=bearer).json()
        assert who["acting_for"]["name"] == "Example researcher"


def test_calls_grants_and_reads_pass_whichever_replica_gets_them(stack, token):
    with Client(stack.url, token=token) as client:
        results = [client.call("licence-advisor", QUESTION) for _ in range(4)]
    for result in results:
        assert result.payload["licences"][0]["spdx_id"] == "CC-BY-4.0"
        assert "witnessed" in json.dumps(result.document)
        url = f"{stack.url}/runs/{result.document['invocation_id']}"
        reads = [httpx.get(url, headers={"Authorization": f"Bearer {token}"}) for _ in REPLICAS]
        assert len({read.json()["receipt"] for read in reads}) == 1
    log = (stack.folder / "access.log").read_text()
    assert all(f"127.0.0.1:{stack.ports[name]}" in log for name in REPLICAS)


def test_the_harness_s_limits_are_met_before_the_proxy_s(stack, token):
    with httpx.Client(base_url=stack.public_url, verify=stack.trust, timeout=60) as http:
        long = http.get("/whoami", headers={"Authorization": f"Bearer {'x' * 16385}"})
        assert "over the limit of 16384" in long.json()["detail"]
        bearer = {"Authorization": f"Bearer {token}"}
        large = http.post("/exports", json="x" * Settings().max_body_bytes, headers=bearer)
        assert large.json()["type"] == "/problems/too-large"


def test_the_proxy_answers_no_other_name_and_logs_no_query(stack):
    assert httpx.get(f"{stack.url}/healthz", headers={"Host": "a.example"}).status_code == 421
    assert httpx.get(f"{stack.url}/workbench/app.js?code=the-code").status_code == 200
    log = stack.folder / "access.log"
    eventually(lambda: "/workbench/app.js" in log.read_text())
    assert "the-code" not in log.read_text()


def test_the_replicas_own_routes_are_not_passed_on(stack):
    path = "/replica/runs/any"
    assert httpx.get(f"http://127.0.0.1:{stack.ports['harness-1']}{path}").status_code == 401
    for url in (stack.url, stack.public_url):
        reply = httpx.get(url + path, verify=stack.trust)
        assert reply.status_code == 404 and "x-trace-id" not in reply.headers


def test_two_people_ask_and_approve_in_the_workbench_through_the_proxy(stack):
    with chromium() as browser:
        asker = Visitor(browser, stack.url).sign_in("Example researcher", "#/try?agent=depositor")
        for label, text in {"Title": "Salinity", "Name": "s.csv", "Text": "35"}.items():
            asker.fill(label, text)
        asker.press("Send")
        review = asker.follow("Open the review").page.url.partition("#")[2]
        steward = Visitor(browser, stack.url).sign_in("First steward", f"#{review}")
        steward.fill("Reason", "It is in order.")
        steward.press("Approve")
        steward.sees("approved by First steward", "completed")
        asker.open(review.replace("/reviews", "runs")).page.reload()  # signs in again, silently
        asker.sees("deposit_id", "It is in order.")
        assert asker.faults == steward.faults == []


def test_the_proxy_passes_over_a_replica_that_has_stopped(stack, token):
    assert stack.stop("harness-2") == 0
    try:
        with Client(stack.url, token=token) as client:
            assert [client.call("licence-advisor", QUESTION).problem for _ in REPLICAS] == [
                None
            ] * 2
    finally:
        stack.start("harness-2")
        stack.wait_until_healthy("harness-2")


def test_replicas_are_replaced_in_turn_and_no_call_fails(stack, token):
    outcomes, over = [], threading.Event()

    def keep_calling():
        while not over.wait(0.05):
            with Client(stack.url, token=token) as client:
                outcomes.append(client.call("licence-advisor", QUESTION).problem)

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(keep_calling)
        try:
            for name in REPLICAS:
                stack.route(without=name)
                assert stack.stop(name) == 0 and not stack.is_healthy(name)
                stack.start(name)
                stack.wait_until_healthy(name)
                stack.route()
        finally:
            over.set()
        calling.result()
    assert outcomes and not any(outcomes)
    verified = command("verify", **stack.variables("harness-1"))
    assert verified.returncode == 0, verified.stdout + verified.stderr
