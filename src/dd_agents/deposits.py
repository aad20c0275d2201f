"""The depositor and the withdrawer, which act on a folder of BagIt bags (RFC 8493)."""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from dd_sdk import Answer, Grounded, Run, abstain, agent, content_hash

RECORD = "project.json"

FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")]
DepositId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class Deposit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    title: str = Field("", max_length=1000, description="Default: that of the call's project.")
    files: dict[FileName, str] = Field(
        {},
        max_length=100,
        description="The text of each file, by name. A call that names a project needs none.",
        json_schema_extra={"additionalProperties": False},
    )


class Withdrawal(BaseModel):
    deposit_id: DepositId


class Deposited(Grounded):
    deposit_id: DepositId
    sha256: dict[str, str]


class Withdrawn(Grounded):
    deposit_id: DepositId


@agent("depositor", grounding_mode="none", action_class="deposit", emits=(Deposited,))
def depositor(deposit: Deposit, run: Run) -> Answer:
    """Stores text files, or a project's record, as a BagIt bag. Sent twice, it is stored once."""
    if project := run.project:
        if not project["ready"]:
            lacking = (gap["name"] for gap in project["missing"] if gap["level"] == "required")
            return abstain(f"The project is not ready. See to: {', '.join(lacking)}.")
        if RECORD in deposit.files:
            return abstain(f"The name {RECORD} is kept for the project's record.")
        record = {RECORD: json.dumps(project, indent=2, ensure_ascii=False, sort_keys=True)}
        whole = {"title": deposit.title or project["title"], "files": deposit.files | record}
        deposit = deposit.model_copy(update=whole)
    if not (deposit.title and deposit.files):
        return abstain("Give a title and files, or name a project.")
    deposit_id = content_hash(deposit.model_dump())[:16]
    files = {name: text.encode() for name, text in deposit.files.items()}
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    about = (
        f"External-Description: {' '.join(deposit.title.split())}\n"
        f"Payload-Oxum: {sum(map(len, files.values()))}.{len(files)}\n"
    )
    bag = {
        "bagit.txt": b"BagIt-Version: 1.0\nTag-File-Character-Encoding: UTF-8\n",
        "bag-info.txt": about.encode(),
        "manifest-sha256.txt": "".join(f"{s}  data/{name}\n" for name, s in sums.items()).encode(),
        **{f"data/{name}": data for name, data in files.items()},
    }
    _store(_archive() / deposit_id, bag)
    done = Deposited(deposit_id=deposit_id, sha256=sums, grounded_on=[run.cite_input()])
    return Answer(done, "Deposited.")


@agent("withdrawer", grounding_mode="none", action_class="delete", emits=(Withdrawn,))
def withdrawer(withdrawal: Withdrawal, run: Run) -> Answer:
    """Deletes a deposit for good."""
    try:
        shutil.rmtree(_archive() / withdrawal.deposit_id)
    except FileNotFoundError:
        return abstain(f"There is no deposit {withdrawal.deposit_id}.")
    return Answer(Withdrawn(deposit_id=withdrawal.deposit_id, grounded_on=[run.cite_input()]))


def _archive() -> Path:
    return Path(os.environ.get("DEPOSITS_DIR") or "deposits")


def _store(folder: Path, files: dict[str, bytes]) -> None:
    """A bag appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        partial = Path(scratch, "bag")
        (partial / "data").mkdir(parents=True)
        for name, data in files.items():
            (partial / name).write_bytes(data)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
