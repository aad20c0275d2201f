"""A server in front of A2A agents. These names are its Python interface; the rest is private."""

from dd_harness.conductor import Conductor
from dd_harness.errors import HarnessError, Refused
from dd_harness.identity.principal import Principal
from dd_harness.runs.request import Request
from dd_harness.settings import Settings, build_conductor

__all__ = [
    "Conductor",
    "HarnessError",
    "Principal",
    "Refused",
    "Request",
    "Settings",
    "build_conductor",
]
