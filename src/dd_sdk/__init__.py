"""What the author of an agent imports, and what a caller of the harness imports."""

from typing import TYPE_CHECKING

from dd_sdk.lazy import exported

if TYPE_CHECKING:
    from dd_sdk.authoring import Agent, agent
    from dd_sdk.client import AsyncClient, CallError, Client, Pending, Result
    from dd_sdk.contract import Envelope, Evidence, Grounded, Reference, from_record
    from dd_sdk.grant import GrantError
    from dd_sdk.hashing import content_hash
    from dd_sdk.hosting import asgi_app, serve
    from dd_sdk.run import Answer, Run, abstain
else:  # importing one small module of the package must not load all the others
    __getattr__ = exported(
        __name__,
        {
            "Agent": "authoring",
            "agent": "authoring",
            "AsyncClient": "client",
            "CallError": "client",
            "Client": "client",
            "Pending": "client",
            "Result": "client",
            "Envelope": "contract",
            "Evidence": "contract",
            "Grounded": "contract",
            "Reference": "contract",
            "from_record": "contract",
            "GrantError": "grant",
            "content_hash": "hashing",
            "asgi_app": "hosting",
            "serve": "hosting",
            "Answer": "run",
            "Run": "run",
            "abstain": "run",
        },
    )

__all__ = [
    "Agent",
    "Answer",
    "AsyncClient",
    "CallError",
    "Client",
    "Envelope",
    "Evidence",
    "GrantError",
    "Grounded",
    "Pending",
    "Reference",
    "Result",
    "Run",
    "abstain",
    "agent",
    "asgi_app",
    "content_hash",
    "from_record",
    "serve",
]
