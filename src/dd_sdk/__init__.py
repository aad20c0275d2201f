"""What the author of an agent imports, and what a caller of the harness imports."""

from dd_sdk.authoring import Agent, Answer, Run, abstain, agent
from dd_sdk.contract import Envelope, Evidence, Grounded, Reference
from dd_sdk.hashing import content_hash
from dd_sdk.hosting import asgi_app, serve

__all__ = [
    "Agent",
    "Answer",
    "Envelope",
    "Evidence",
    "Grounded",
    "Reference",
    "Run",
    "abstain",
    "agent",
    "asgi_app",
    "content_hash",
    "serve",
]
