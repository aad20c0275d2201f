"""The command's entry point in the test's own process, which saves starting one for each case."""

import io
import sys
from types import SimpleNamespace

import pytest

from dd_harness.cli import main


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["dd-harness", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as end:
            main()
        return SimpleNamespace(code=end.value.code, **capsys.readouterr()._asdict())

    return run
