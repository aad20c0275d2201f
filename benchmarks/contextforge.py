"""Starts IBM's ContextForge gateway on loopback, from a virtual environment of its own.

python -m venv DIR && DIR/bin/pip install mcp-contextforge-gateway==1.0.7.post20260921
"""

import secrets
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager

import orjson
from speed import DIRECT, running

ADMIN = "admin@example.com"
SECRETS = (
    *("JWT_SECRET_KEY", "AUTH_ENCRYPTION_SECRET", "BASIC_AUTH_PASSWORD"),
    *("PLATFORM_ADMIN_PASSWORD", "DEFAULT_USER_PASSWORD"),
)
SETTINGS = {
    "PLATFORM_ADMIN_EMAIL": ADMIN,
    "SSRF_ALLOW_LOCALHOST": "true",
    "RATE_LIMITING_ENABLED": "false",
    "RATE_LIMITING_REDIS_ENABLED": "false",
    "REDIS_URL": "",
    "MCPGATEWAY_CATALOG_ENABLED": "false",
    "MCPGATEWAY_CATALOG_AUTO_HEALTH_CHECK": "false",
}
"""All else is its default: one worker, SQLite, a JWT on each request, no plugins."""


@contextmanager
def contextforge(venv, **settings):
    """A `Server` that also has `headers` which sign in, and `post(path, document)`."""
    with tempfile.TemporaryDirectory() as folder:
        env = SETTINGS | settings | {name: f"aZ9!{secrets.token_urlsafe(40)}" for name in SECRETS}
        env |= {"HOME": folder, "DATABASE_URL": f"sqlite:///{folder}/gateway.db"}
        python, where = [venv.absolute() / "bin" / "python", "-m"], {"env": env, "cwd": folder}
        serve = [*python, "uvicorn", "mcpgateway.main:app", "--no-access-log", "--port"]
        signing = [*python, "mcpgateway.utils.create_jwt_token", "-u", ADMIN, "--admin"]
        token = subprocess.run(signing, capture_output=True, text=True, check=True, **where)
        with running(lambda port: [*serve, port], stdout=subprocess.DEVNULL, **where) as server:
            server.headers = {"Authorization": f"Bearer {token.stdout.split()[-1]}"}

            def post(path, document, **more):
                headers = server.headers | {"Content-Type": "application/json"} | more
                request = urllib.request.Request(server.url + path, orjson.dumps(document), headers)
                with DIRECT.open(request, timeout=120) as reply:
                    reply.body = reply.read()
                return reply

            server.post = post
            yield server
