"""`python -m dd_agents [NAME] [--port P]`: serve one reference agent, or all of them."""

import argparse
import os
import socket
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

import dd_agents
from dd_agents.advisor import MODEL_VARIABLE
from dd_sdk import asgi_app

FIRST_PORT = 8101
AGENTS = (
    dd_agents.licence_advisor,
    dd_agents.description_checker,
    dd_agents.depositor,
    dd_agents.careless_advisor,
    dd_agents.withdrawer,
    dd_agents.hasty_advisor,
)
"""In the order of their ports in agents.yaml."""


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m dd_agents",
        description="Serve a reference agent or, with no name, all of them on consecutive ports.",
        epilog="Deposits go under $DEPOSITS_DIR (default: ./deposits).",
    )
    parser.add_argument("name", nargs="?", choices=[agent.name for agent in AGENTS])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, help="default: as in agents.yaml; 0 takes a free one")
    parser.add_argument(
        "--model",
        metavar="TARGET",
        help=f"a model target that writes the advisor's explanation (default: ${MODEL_VARIABLE})",
    )
    given = parser.parse_args()
    if given.model:
        os.environ[MODEL_VARIABLE] = given.model

    apps: dict[int, ASGIApp] = {}
    listeners = []
    for offset, agent in enumerate(AGENTS):
        if given.name not in (None, agent.name):
            continue
        port = FIRST_PORT + offset if given.port is None else given.port and given.port + len(apps)
        family = socket.AF_INET6 if ":" in given.host else socket.AF_INET
        try:
            listener = socket.create_server((given.host, port), family=family)
        except (OSError, OverflowError) as error:
            parser.exit(2, f"cannot listen on {given.host}:{port} ({error}); try another --port\n")
        listeners.append(listener)
        port = listener.getsockname()[1]
        apps[port] = asgi_app(agent)
        host = f"[{given.host}]" if ":" in given.host else given.host
        print(f"{agent.name} is serving on http://{host}:{port}", flush=True)

    async def by_port(scope: Scope, receive: Receive, send: Send) -> None:
        await apps[scope["server"][1]](scope, receive, send)

    config = uvicorn.Config(by_port, lifespan="off", ws="none", log_level="warning")
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run(listeners)


if __name__ == "__main__":
    main()
