"""The reference agents. They need no model, and import only `dd_sdk`."""

from dd_agents.advisor import careless_advisor, hasty_advisor, licence_advisor
from dd_agents.deposits import depositor, withdrawer
from dd_agents.descriptions import description_checker

__all__ = [
    "careless_advisor",
    "depositor",
    "description_checker",
    "hasty_advisor",
    "licence_advisor",
    "withdrawer",
]
