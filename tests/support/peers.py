"""Other people's software, installed once into a cache folder from the pins in `tests/peers`."""

import fcntl
import hashlib
import shutil
import subprocess
import sys

from support.processes import ROOT
from support.real_model import CACHE


def run(*arguments, cwd):
    done = subprocess.run(arguments, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(name, scratch):
    """A copy of `tests/peers/NAME`, with its `venv` and, if it has a package.json, its modules."""
    copy = shutil.copytree(ROOT / "tests" / "peers" / name, scratch / "peer")
    pins = sorted([copy / "requirements.txt", *copy.glob("package.json")])
    digest = hashlib.sha256(b"".join(pin.read_bytes() for pin in pins) + sys.version.encode())
    cached = CACHE / "peers" / digest.hexdigest()[:16]
    cached.mkdir(parents=True, exist_ok=True)
    with (cached / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cached / "complete").exists() or not (cached / "venv/bin/python").exists():
            _install(pins, cached)
            (cached / "complete").touch()
    for packages in (cached / "venv", *cached.glob("node_modules")):
        (copy / packages.name).symlink_to(packages)
    return copy


def _install(pins, folder):
    for file in pins:
        shutil.copy(file, folder)
    uv = sys.executable, "-m", "uv"
    run(*uv, "venv", "--clear", "--python", sys.executable, "venv", cwd=folder)
    run(*uv, "pip", "install", "--python", "venv/bin/python", "-r", "requirements.txt", cwd=folder)
    if (folder / "package.json").exists():
        run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder)
