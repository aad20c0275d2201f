"""Conductors whose parts a test can reach, as `conductor.parts`."""

from dd_harness.build import build_harness
from dd_harness.testing.kit import make_harness


def _with_parts(harness):
    harness.conductor.parts = harness
    return harness.conductor


def make_conductor(*arguments, **keywords):
    return _with_parts(make_harness(*arguments, **keywords))


def build_conductor(*arguments, **keywords):
    return _with_parts(build_harness(*arguments, **keywords))
