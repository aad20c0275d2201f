"""Stamps and ids."""

import subprocess
import sys
import time
import uuid

import pytest

from dd_harness.base.clock import now, random_hex, stamp, uuid7


@pytest.mark.parametrize(
    ("ns", "expected"),
    [
        (1_645_557_742_000_000_000, "2022-02-22T19:22:22.000000Z"),
        (1_645_557_743_000_042_999, "2022-02-22T19:22:23.000042Z"),
    ],
)
def test_a_stamp_has_a_fixed_width(monkeypatch, ns, expected):
    monkeypatch.setattr(time, "time_ns", lambda: ns)
    assert stamp() == expected


def test_stamps_of_now_and_of_a_moment_sort_together():
    stamps = [stamp(), stamp(now()), stamp()]
    assert stamps == sorted(stamps)


def test_ids_are_distinct_uuids_of_version_7():
    ids = {uuid7() for _ in range(1000)}
    read = [uuid.UUID(one) for one in ids]
    assert len(ids) == 1000
    assert {str(one) for one in read} == ids
    assert {(one.version, one.variant) for one in read} == {(7, uuid.RFC_4122)}
    assert {len(random_hex()) for _ in range(1000)} == {32}


def test_a_forked_process_draws_its_own_random_bits():
    script = """
import os
from dd_harness.base.clock import random_hex
random_hex()
os.fork() and os.wait()
print(random_hex())
"""
    drawn = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert len(set(drawn)) == 2
