"""`dd-harness verify`."""

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from dd_harness.audit import signed_rows
from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.text import read_text
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    Config,
    counted,
    plain,
    print_json,
    settings_from,
    when,
)
from dd_harness.ledger import receipts
from dd_harness.ledger.verify import Fault, Kept, Report, audit
from dd_sdk.documents import DocumentError, Json, parse
from dd_sdk.hashing import content_hash

MAX_FILE_BYTES = 64 * 2**20

_TOKEN = re.compile(r"eyJ[\w-]*\.[\w-]+\.[\w-]+", re.ASCII)
_SCOPES = {"tenant": "it is of one tenant's runs", "caller": "it is of one caller's own runs"}

app = Commands()


@app.command()
def verify(
    receipt: Annotated[
        list[str] | None, typer.Option(help="A receipt that a caller kept, or its file.")
    ] = None,
    checkpoint: Annotated[
        list[str] | None, typer.Option(help="A checkpoint that an auditor kept, or its file.")
    ] = None,
    jwks: Annotated[
        Path | None, typer.Option(help="Trust these public keys, not those in the ledger.")
    ] = None,
    envelope: Annotated[
        Path | None, typer.Option(help="Check this envelope against --receipt, with no ledger.")
    ] = None,
    parts: Annotated[
        Path | None, typer.Option(help="Likewise, a JSON list of a plain agent's parts.")
    ] = None,
    request: Annotated[
        Path | None,
        typer.Option(help="Likewise, what was asked: the input, or a plain message's parts."),
    ] = None,
    export: Annotated[
        Path | None, typer.Option(help="Check this CSV or JSONL export with --jwks, and no ledger.")
    ] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Check the whole ledger, an export, or one run against its receipt. Exit 1 is a finding."""
    kept = [
        *(_kept(given, "receipt", receipts.RECEIPT) for given in receipt or ()),
        *(_kept(given, "checkpoint", receipts.CHECKPOINT) for given in checkpoint or ()),
    ]
    trusted = _public_keys(jwks) if jwks else []
    given = {"request": request, "envelope": envelope, "parts": parts}
    answer = {name: path for name, path in given.items() if path}
    if export:
        if kept or answer or not trusted:
            remedy = "give --jwks, saved from /.well-known/jwks.json, and nothing else"
            raise HarnessError("an export is checked with the public keys alone", remedy)
        result, summary = _check_export(export, trusted)
    elif answer:
        if len(kept) != 1 or checkpoint or not trusted:
            raise HarnessError("an answer is checked with one --receipt and --jwks", "give both")
        result, summary = _check_answer(kept[0], trusted, answer)
    else:
        with settings_from(config).ledger.source() as source:
            report = audit(source, kept, trusted)
        result, summary = _described(report), _summary(report, len(kept))
    findings: list[Fault] = result["findings"]
    if as_json:
        print_json({"ok": not findings, **result, "findings": [asdict(f) for f in findings]})
    else:
        lines = [f"FAILED: {fault}" for fault in findings] or [f"ok: {summary}"]
        print(plain("\n".join([*lines, *(f"note: {note}" for note in result.get("notes", ()))])))
    raise typer.Exit(1 if findings else 0)


def _described(report: Report) -> Json:
    chains = {chain: head._asdict() for chain, head in report.chains.items()}
    return {**vars(report), "chains": chains, "keys": [key["kid"] for key in report.keys]}


def _summary(report: Report, kept: int) -> str:
    runs = counted(report.runs, "run")
    erased = f", {report.erased} erased" if report.erased else ""
    summary = f"ledger {report.ledger} is intact ({runs}, {report.entries:,} entries{erased})"
    return summary + (" and holds what was kept" if kept else "")


def _check_export(path: Path, keys: list[Json]) -> tuple[Json, str]:
    try:
        claims = signed_rows.check(path, keys)
    except signed_rows.Altered as error:
        return {"findings": [Fault(str(error), file=str(path))]}, ""
    filters = ", ".join(f"{name}={value}" for name, value in claims["filters"].items())
    notes = [f"it was filtered by {filters}"] if filters else []
    notes += [_SCOPES[claims["of"]]] if claims["of"] in _SCOPES else []
    made = f"from ledger {claims['ledger']} at {when(claims['at'])} UTC"
    summary = f"this is the export of {counted(claims['rows'], 'run')} {made}, whole and unchanged"
    return {"export": claims, "findings": [], "notes": notes}, summary


def _check_answer(kept: Kept, keys: list[Json], answer: dict[str, Path]) -> tuple[Json, str]:
    hashes = {name: content_hash(_json(path)) for name, path in answer.items()}
    try:
        claims = receipts.claims_of(kept.token, kept.typ, keys)
    except receipts.BadSignature as error:
        return {"findings": [Fault(str(error), file=kept.name)]}, ""
    findings = [
        Fault(_mismatch(name, claims), file=str(answer[name]))
        for name, found in hashes.items()
        if claims.get(f"{name}_hash") != found
    ]
    what = " and ".join(dict.fromkeys("request" if n == "request" else "answer" for n in answer))
    agent = f" to {claims['agent']}" if "agent" in claims else ""
    place = f"entry {claims.get('seq')} of ledger {claims.get('ledger')}"
    summary = f"this is the {what} of run {claims.get('run')}{agent}, signed as {place}"
    return {"receipt": claims, "findings": findings}, summary


def _mismatch(name: str, claims: Json) -> str:
    if name == "request" and "request_hash" not in claims:
        return "the receipt is of a run that an earlier version recorded, and names no request"
    hint = "; it names the request as GET /runs/{id} has it, after any redaction"
    return "this is not what the receipt was given for" + hint * (name == "request")


def _kept(given: str, what: str, typ: str) -> Kept:
    """A file may hold the token bare, or in the JSON that it came in."""
    if _TOKEN.fullmatch(given.strip()) and not os.path.isfile(given):  # noqa: PTH113 (too long)
        return Kept(f"the {what}", typ, given.strip())
    text = read_text(Path(given), MAX_FILE_BYTES)
    named = re.search(rf'"(?:dd\.)?{what}"\s*:\s*"([^"]+)"', text)
    found = _TOKEN.search(named[1] if named else "".join(text.split()))
    if found is None:
        raise ConfigError(given, None, f"holds no {what}", "give a token that begins with eyJ")
    return Kept(given, typ, found[0])


def _public_keys(path: Path) -> list[Json]:
    document = _json(path)
    keys = document.get("keys", [document]) if isinstance(document, dict) else None
    if not (
        keys and isinstance(keys, list) and all(isinstance(k, dict) and "x" in k for k in keys)
    ):
        raise ConfigError(path, None, "holds no public keys", "save /.well-known/jwks.json")
    return keys


def _json(path: Path) -> Any:
    try:
        return parse(read_text(path, MAX_FILE_BYTES))
    except DocumentError as error:
        raise ConfigError(path, None, str(error)) from None
