"""deploy/compose.yaml without containers: its commands and files, at addresses on loopback."""

import re
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import dockerfile
import trustme
import yaml

from support.nginx import nginx
from support.postgres import Postgres, program, sql
from support.processes import ROOT, command, environment, eventually, free_port

BIN = Path(sys.executable).parent
PASSWORD = "it's 100% a/b@c"
REPLICAS = ("harness-1", "harness-2")


def instructions(name):
    """The arguments of each of the Dockerfile's instructions of one kind, by Docker's parser."""
    parsed = dockerfile.parse_file(str(ROOT / "Dockerfile"))
    return [one.value for one in parsed if one.cmd.upper() == name]


def compose_config(folder, *files, **variables):
    """`docker-compose config` on a copy, which has no `.env`."""
    compose = shutil.which("docker-compose")
    assert compose, "this test needs docker-compose"
    shutil.copytree(ROOT / "deploy", folder, ignore=shutil.ignore_patterns(".env", "site", "tls"))
    if subprocess.check_output([compose, "version", "--short"]).startswith(b"1."):
        main = folder / "compose.yaml"  # Debian 12's is older than this key
        main.write_text(main.read_text().replace("\nname: dd-harness\n", "\n"))
    return subprocess.run(
        [compose, *(word for file in files for word in ("-f", file)), "config"],
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
    )


def replaced(text, places):
    return re.sub("|".join(map(re.escape, places)), lambda found: str(places[found[0]]), text)


class Stack(ExitStack):
    """`variables` stand for `deploy/.env`. The proxy is at `url`, and with TLS at `public_url`."""

    def __init__(self, folder, **variables):
        super().__init__()
        self.folder, self.deploy, self.processes = folder, folder / "deploy", {}
        self.ports = {name: free_port() for name in (*REPLICAS, "proxy", "public")}
        self.url = f"http://127.0.0.1:{self.ports['proxy']}"
        self.public_url = f"https://127.0.0.1:{self.ports['public']}"
        variables |= {"DD_DATABASE_PASSWORD": PASSWORD, "DD_HARNESS_URL": self.url}
        read = compose_config(self.deploy, "compose.yaml", **variables)
        assert read.returncode == 0, read.stderr
        self.services = yaml.safe_load(read.stdout)["services"]
        assert command("init", self.deploy / "site").returncode == 0
        (folder / "keys").mkdir()

    def up(self):
        self._start_database()
        self._start_agents()
        for name in REPLICAS:
            self.start(name)
        for name in REPLICAS:
            self.wait_until_healthy(name)
        self._start_proxy()
        return self

    def variables(self, name):
        (pairs,) = instructions("ENV")
        step = 3 if "=" in pairs else 2  # newer parsers keep the sign
        given = dict(zip(pairs[::step], pairs[1::step], strict=True))
        given |= self.services[name]["environment"]
        places = {
            "/opt/dd-harness/bin": BIN,
            "/etc/dd-harness": self.deploy / "site",
            "/var/lib/dd-harness/keys": self.folder / "keys",
            "/var/lib/dd-harness": self.folder / name,
            "@database/": f"@127.0.0.1:{self.database.port}/",
            "http://proxy:8080": self.url,
            **{f"{replica}:8100": f"127.0.0.1:{self.ports[replica]}" for replica in REPLICAS},
        }
        return {key: replaced(value, places) for key, value in given.items()}

    def start(self, name):
        (entrypoint,), (arguments,) = instructions("ENTRYPOINT"), instructions("CMD")
        places = {"0.0.0.0": "127.0.0.1", "8100": self.ports[name]}
        words = [replaced(word, places) for word in (*entrypoint, *arguments)]
        self._spawn(name, words, self.variables(name))

    def stop(self, name):
        self.processes[name].terminate()
        return self.processes[name].wait(60)

    def is_healthy(self, name):
        ((_, *check),) = instructions("HEALTHCHECK")
        words = [replaced(word, {"8100": self.ports[name]}) for word in check]
        return subprocess.run(words, env=self.variables(name), capture_output=True).returncode == 0

    def wait_until_healthy(self, name):
        eventually(lambda: self._log_of_living(name) and self.is_healthy(name), timeout=120)

    def route(self, *, without=None):
        """Take one replica out of the proxy, or none, as docs/operations.md says."""
        line = f"server 127.0.0.1:{self.ports.get(without)}"
        self._proxy_file.write_text(self._proxy_text.replace(line, f"{line} down"))
        log, gone = self.folder / "error.log", "exited with code"
        before = log.read_text().count(gone)
        self._proxy.send_signal(signal.SIGHUP)
        eventually(lambda: log.read_text().count(gone) > before)

    def _spawn(self, name, words, variables):
        with (self.folder / f"{name}.log").open("w") as log:
            process = self.processes[name] = subprocess.Popen(
                words, env=environment(**variables), cwd=self.folder, stdout=log, stderr=log
            )
        self.callback(process.wait)
        self.callback(process.kill)

    def _log_of_living(self, name):
        log = (self.folder / f"{name}.log").read_text()
        assert self.processes[name].poll() is None, log
        return log

    def _start_database(self):
        """As the image does: a superuser `postgres` with the password, who runs database.sql."""
        self.database = self.enter_context(Postgres())
        quoted = PASSWORD.replace("'", "''")
        sql(self.database.url(), f"CREATE ROLE postgres SUPERUSER LOGIN PASSWORD '{quoted}'")
        psql = [program("psql"), "-X", "-v", "ON_ERROR_STOP=1", "-U", "postgres", "-h", "127.0.0.1"]
        psql += ["-p", str(self.database.port), "-c", "ALTER ROLE harness RENAME TO first"]
        variables = environment(PGPASSWORD=PASSWORD, **self.services["database"]["environment"])
        subprocess.run([*psql, "-f", self.deploy / "database.sql"], env=variables, check=True)

    def _start_agents(self):
        words = [w.replace("0.0.0.0", "127.0.0.1") for w in self.services["agents"]["entrypoint"]]
        self._spawn("agents", [*words, "--port", "0"], {"PATH": BIN})
        eventually(lambda: self._log_of_living("agents").count("\n") >= 5, timeout=90)
        urls = re.findall(r"http://\S+", self._log_of_living("agents"))
        places = {f"http://127.0.0.1:{8101 + n}": url for n, url in enumerate(urls)}
        listed = self.deploy / "site" / "agents.yaml"
        listed.write_text(replaced(listed.read_text(), places))

    def _start_proxy(self):
        authority, self.trust = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(self.trust)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(self.folder / "fullchain.pem")
        certificate.private_key_pem.write_to_path(self.folder / "key.pem")
        places = {f"{name}:8100": f"127.0.0.1:{self.ports[name]}" for name in REPLICAS} | {
            "listen 8080": f"listen 127.0.0.1:{self.ports['proxy']}",
            "listen 8443": f"listen 127.0.0.1:{self.ports['public']}",
            "/dev/stdout": self.folder / "access.log",
            "/etc/nginx/tls": self.folder,
            "/etc/nginx/public": self.folder / "public",
        }
        (self.folder / "public").mkdir()
        public = replaced((self.deploy / "nginx-public.conf").read_text(), places)
        (self.folder / "public" / "server.conf").write_text(public)
        self._proxy_file = self.deploy / "nginx" / "harness.conf"
        self._proxy_text = replaced(self._proxy_file.read_text(), places)
        self._proxy_file.write_text(self._proxy_text)
        self._proxy = self.enter_context(
            nginx(self.folder, f"include {self._proxy_file};", self.ports["proxy"])
        )
