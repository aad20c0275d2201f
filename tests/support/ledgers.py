"""Small ledgers, and the command run in this process, where a test needs it many times."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from pydantic import SecretStr

from dd_harness.ledger.backends import InDatabase
from dd_harness.ledger.entries import Draft, Entry
from dd_harness.ledger.jsonl import JsonlStore
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.store import Conflict
from support.processes import keys_of


def store_on(runs):
    return JsonlStore(runs, Keys(runs / "keys"))


def store_in(url, keys_dir=None):
    return InDatabase(SecretStr(url), keys_dir or keys_of(url)).store()


@asynccontextmanager
async def closing(store):
    try:
        yield store
    finally:
        await store.close()


def draft(run, text="words", **facts):
    return Draft("result", run, {"state": "completed", "task": run, **facts}, {"text": text})


async def winners(appends):
    outcomes = await asyncio.gather(*appends, return_exceptions=True)
    assert [one for one in outcomes if not isinstance(one, Entry | Conflict)] == []
    return sum(isinstance(outcome, Entry) for outcome in outcomes)


def segment_files(runs):
    return sorted((runs / "ledger" / "main").glob("*.jsonl"))


def stored(runs):
    """Every line of the ledger, parsed."""
    return [json.loads(line) for f in segment_files(runs) for line in f.read_bytes().splitlines()]


def files_holding(runs, text):
    return [p for p in runs.rglob("*") if p.is_file() and text.encode() in p.read_bytes()]


@pytest.fixture
def cli(cli):
    """`cli(runs_dir, *arguments)` gives the `code`, `out` and `err` of `dd-harness`."""
    return lambda runs, *arguments: cli(*arguments, DD_RUNS_DIR=runs or "")
