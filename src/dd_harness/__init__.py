"""A server in front of A2A agents. These names are its Python interface; the rest is private."""

from typing import TYPE_CHECKING

from dd_sdk.lazy import exported

if TYPE_CHECKING:
    from dd_harness.conductor import Conductor
    from dd_harness.errors import HarnessError, Refused
    from dd_harness.identity.principal import Principal
    from dd_harness.runs.request import Request
    from dd_harness.settings import Settings, build_conductor
else:  # importing one small module of the package must not load all the others
    __getattr__ = exported(
        __name__,
        {
            "Conductor": "conductor",
            "HarnessError": "errors",
            "Refused": "errors",
            "Principal": "identity.principal",
            "Request": "runs.request",
            "Settings": "settings",
            "build_conductor": "settings",
        },
    )

__all__ = [
    "Conductor",
    "HarnessError",
    "Principal",
    "Refused",
    "Request",
    "Settings",
    "build_conductor",
]
