"""`dd-harness init`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from dd_harness.base.errors import HarnessError
from dd_harness.cli.shared import plain, write_files

STARTER_FILES = (
    "harness.yaml",
    "profiles/default.yaml",
    "agents.yaml",
    "sources.yaml",
    "data/spdx.jsonl",
    "data/repositories.jsonl",
    "data/README.md",
    "evals/licence-advisor.jsonl",
)
STARTER_FOLDERS = ("repositories", "workflows")
SCHEMAS = {
    "harness.yaml": "schemas/harness",
    "agents.yaml": "schemas/agents",
    "sources.yaml": "schemas/sources",
    "profiles/default.yaml": "../schemas/profile",
}
"""The schema that an editor uses to complete each file."""

app = typer.Typer()


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is not there.")],
) -> None:
    """Write a starter deployment. No file is overwritten."""
    for name in write_starter(folder):
        print(plain(f"wrote {folder / name}"))
    harness, python = program("dd-harness"), program("python")
    print(
        f"\nNext:\n  cd {plain(shlex.quote(str(folder)))}\n"
        "  export DD_CONFIG=$PWD/harness.yaml\n"
        f"  {python} -m dd_agents &\n"
        f"  {harness} check\n"
        f"  {harness} call licence-advisor --text 'cc by 4'\n"
        f"  {harness} serve\n\n"
        "Then put your own agents in agents.yaml, and permit them in profiles/default.yaml."
    )


def write_starter(folder: Path) -> list[str]:
    """Copy the reference deployment: a wheel holds it, and a checkout has it at its root."""
    from dd_harness.cli.schemas import schema_files

    package = Path(__file__).parents[1]
    origin = package / "deployment" if (package / "deployment").is_dir() else package.parents[1]
    files = {name: (origin / name).read_bytes() for name in STARTER_FILES}
    for path in sorted(path for name in STARTER_FOLDERS for path in (origin / name).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            files[path.relative_to(origin).as_posix()] = path.read_bytes()
    files |= {f"schemas/{name}": content for name, content in schema_files().items()}
    for name, schema in SCHEMAS.items():
        files[name] = (
            f"# yaml-language-server: $schema={schema}.schema.json\n".encode() + files[name]
        )
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        cause = f"{folder} already has {', '.join(taken)}"
        raise HarnessError(cause, "nothing was written, so choose another folder")
    if not os.path.lexists(folder / ".gitignore"):
        files[".gitignore"] = b"# The ledger, with its keys.\n/runs/\n/projects/\n/deposits/\n"
    write_files(folder, files)
    return list(files)


def program(name: str) -> str:
    """How to type one of this installation's programs, which need not be on the PATH."""
    beside = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(beside):
        return name
    if beside.exists():
        return shlex.quote(str(beside))
    return shlex.quote(sys.executable) if name == "python" else name
