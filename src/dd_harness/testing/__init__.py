"""The test kit: a real conductor and a real ledger, with agents in the test's own process."""

from dd_harness.testing.kit import (
    PERMISSIVE,
    RESTRICTIVE,
    TEST_PRINCIPAL,
    ScriptedAgent,
    in_process,
    make_conductor,
)

__all__ = [
    "PERMISSIVE",
    "RESTRICTIVE",
    "TEST_PRINCIPAL",
    "ScriptedAgent",
    "in_process",
    "make_conductor",
]
