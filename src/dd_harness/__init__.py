"""A server in front of A2A agents. These names are its Python interface; the rest is private."""

from typing import TYPE_CHECKING

from dd_sdk.lazy import exported

if TYPE_CHECKING:
    from dd_harness.base.errors import HarnessError, Refused
    from dd_harness.build import build_conductor
    from dd_harness.conductor.conductor import Conductor
    from dd_harness.domain.principal import Principal
    from dd_harness.domain.request import Request
    from dd_harness.settings import Settings
else:  # importing one small module of the package must not load all the others
    __getattr__ = exported(
        __name__,
        {
            "Conductor": "conductor.conductor",
            "HarnessError": "base.errors",
            "Refused": "base.errors",
            "Principal": "domain.principal",
            "Request": "domain.request",
            "Settings": "settings",
            "build_conductor": "build",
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
