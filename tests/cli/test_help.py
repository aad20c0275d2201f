"""Help is written for people."""

import pytest


@pytest.mark.parametrize("command", ["", "call", "runs", "source add", "review exception list"])
def test_a_flag_is_shown_with_no_type(cli, command):
    shown = cli(*command.split(), "--help").out
    assert "--help" in shown
    assert "<bool>" not in shown
