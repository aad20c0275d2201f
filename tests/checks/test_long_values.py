"""A value that is too long must not crowd out the reason for refusing it."""

from dd_harness.domain.card import Schema


def test_a_fault_of_a_long_value_still_says_what_is_wrong():
    schema = Schema({"properties": {"text": {"maxLength": 1000}}})
    (fault,) = schema.faults({"text": "x" * 5000})
    assert fault.message.endswith("is longer than 1000 characters")
    assert len(fault.message) <= 200
