"""What the author of an agent imports, and what a caller of the harness imports."""

from dd_sdk.authoring import Agent, agent
from dd_sdk.client import AsyncClient, CallError, Client, Pending, Result
from dd_sdk.contract import Envelope, Evidence, Grounded, Reference
from dd_sdk.grant import GrantError
from dd_sdk.hashing import content_hash
from dd_sdk.hosting import asgi_app, serve
from dd_sdk.run import Answer, Run, abstain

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
    "serve",
]
