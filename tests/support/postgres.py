"""A throwaway PostgreSQL server on loopback, and a PgBouncer before it."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from support.processes import eventually, free_port

PASSWORD = "throwaway-password"
_NUMBERS = itertools.count(1)


def program(name):
    """Debian keeps the server's programs off the PATH."""
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name))
    folders += [Path(found).resolve().parent] if (found := shutil.which("initdb")) else []
    assert folders, "PostgreSQL is missing: install Debian's or conda-forge's `postgresql`"
    return str(folders[-1] / name)


class Postgres:
    """`settings` are the server's own, such as `fsync="on"`. `programs` is another's folder."""

    def __init__(self, programs=None, **settings):
        self._programs = programs or Path(program("initdb")).parent
        self.port, self.process = free_port(), None
        self._settings = {"fsync": "off", "max_connections": 200, **settings}
        self._folder = Path(tempfile.mkdtemp(prefix="dd-postgres-", dir=self._room()))
        self.log_file = self._folder / "log"
        (self._folder / "password").write_text(PASSWORD)
        self._as = {"cwd": self._folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self._as["user"] = "nobody"
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, "nobody")
        options = "-D data -U harness -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        made = subprocess.run(
            [self._programs / "initdb", *options.split()],
            capture_output=True,
            text=True,
            **self._as,
        )
        assert made.returncode == 0, made.stderr

    def url(self, name="postgres"):
        return f"postgresql://harness:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        """The URL of an empty one."""
        name = f"test_{next(_NUMBERS)}"
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        settings |= {"port": self.port, **self._settings}
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(
                [
                    self._programs / "postgres",
                    "-D",
                    "data",
                    *(f"--{k}={v}" for k, v in settings.items()),
                ],
                stdout=log,
                stderr=log,
                **self._as,
            )
        eventually(self._answers, timeout=90)
        return self

    def stop(self, *, crash=False):
        """With `crash` it writes nothing more, and has to recover when it next starts."""
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait(60)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _room(self):
        """Memory, where nothing is synced anyway: a database is hundreds of files."""
        roomy = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 4 * 2**30
        return "/dev/shm" if roomy and self._settings["fsync"] == "off" else None

    def _answers(self):
        assert self.process.poll() is None, self.log_file.read_text()
        return _answers(self.url())


@contextmanager
def pgbouncer(url, **settings):
    """The database's URL by way of a PgBouncer, which keeps its defaults but for `settings`."""
    found = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, "PgBouncer is missing: install Debian's or conda-forge's `pgbouncer`"
    direct, port = urlsplit(url).port, free_port()
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
    settings |= {"auth_type": "scram-sha-256", "auth_file": "users"}
    lines = ["[databases]", f"* = host=127.0.0.1 port={direct}", "[pgbouncer]"]
    lines += [f"{name} = {value}" for name, value in settings.items()]
    pooled = url.replace(f":{direct}/", f":{port}/")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        Path(folder).chmod(0o755)
        Path(folder, "users").write_text(f'"harness" "{PASSWORD}"\n')
        Path(folder, "pgbouncer.ini").write_text("\n".join([*lines, ""]))
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen(
            [found, "pgbouncer.ini"], cwd=folder, stderr=log, user=user
        ) as pooler:
            try:
                eventually(lambda: _answers(pooled))
                yield pooled
            finally:
                pooler.kill()


def _answers(url):
    try:
        return sql(url, "SELECT 1")
    except psycopg.OperationalError:
        return False


def sql(url, statement, values=None):
    """Run one statement, and give its rows."""
    with psycopg.connect(url, autocommit=True, connect_timeout=10) as connection:
        cursor = connection.execute(statement, values)
        return cursor.fetchall() if cursor.rownumber is not None else []
