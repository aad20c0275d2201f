"""Copies the workbench's view library, unmodified, from its npm packages. It needs `npm`.

With --check it writes nothing, and exits 1 if a copy differs from its package.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VENDOR = Path(__file__).parents[1] / "src/dd_harness/workbench/static/vendor"
# The UMD builds, since the modules import "preact" by name, and that needs an inline import map.
PACKAGES = {
    "preact@10.29.8": {
        "dist/preact.umd.js": "preact.umd.js",
        "hooks/dist/hooks.umd.js": "hooks.umd.js",
        "LICENSE": "preact.LICENSE.txt",
    },
    "htm@3.1.1": {"dist/htm.umd.js": "htm.umd.js", "LICENSE": "htm.LICENSE.txt"},
}


def published():
    for package, files in PACKAGES.items():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["npm", "pack", "--silent", package], cwd=folder, check=True)
            with tarfile.open(next(Path(folder).iterdir())) as archive:
                for member, name in files.items():
                    yield VENDOR / name, archive.extractfile(f"package/{member}").read()


if __name__ == "__main__":
    for path, content in published():
        if "--check" not in sys.argv:
            path.write_bytes(content)
        elif path.read_bytes() != content:
            sys.exit(f"{path.name} differs from its package")
