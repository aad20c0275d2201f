"""The harness of `dd-harness demo`: `serve --workbench`, beside the demo's own issuer.

It is a program of its own, which takes a port and no host, so that `serve` has no way to it.
"""

import asyncio
import sys
from pathlib import Path

from dd_harness import server
from dd_harness.cli.demo import STEWARD_TOKEN
from dd_harness.cli.serve import LogFormat, run_until_stopped
from dd_harness.settings import Settings
from dd_harness.transport.identity import build_identity
from dd_harness.transport.listener import OwnSiteOnly, Server, listen
from dd_harness.transport.logs import Log
from dd_harness.transport.metrics import Traffic
from dd_harness.transport.oidc import Oidc
from dd_harness.workbench.demo_issuer import CLIENT_ID, DemoIdentity, DemoIssuer

_HOST = "127.0.0.1"


async def _serve(port: int, log: Log) -> None:
    settings = Settings.from_env(config=Path("harness.yaml"))
    researcher = await build_identity(settings).authenticate(None)
    with listen(_HOST, 0) as listener:
        issuer = DemoIssuer(f"http://{_HOST}:{listener.getsockname()[1]}")
        Path(STEWARD_TOKEN).write_text(issuer.token_for("steward"))
        oidc = {"oidc_issuer": issuer.url, "oidc_client_id": CLIENT_ID, "oidc_roles_claim": "roles"}
        # The starter's principal lives on as `researcher`: as a setting it excludes an issuer.
        kept = (name for name in settings.model_fields_set if not name.startswith("principal_"))
        settings = Settings(**{name: getattr(settings, name) for name in kept} | oidc)
        issuing = Server(OwnSiteOnly(issuer.app, [], loopback=True), settings, Traffic())
        task = asyncio.create_task(issuing.serve([listener]))
        try:
            identity = DemoIdentity(Oidc(settings), researcher)
            await server.serve(settings, _HOST, port, log, workbench=True, identity=identity)
        finally:
            issuing.should_exit = True
            await task


if __name__ == "__main__":
    run_until_stopped(lambda log: _serve(int(sys.argv[1]), log), LogFormat.AUTO)
