"""A real nginx on loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

from support.processes import eventually


@contextmanager
def nginx(folder, http, port):
    """Its process, once `port` answers. `http` goes in the block of that name."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "this test needs nginx"
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
    user = "user root;" if os.geteuid() == 0 else ""  # or its worker could not enter the folder
    (folder / "nginx.conf").write_text(
        f"daemon off; {user} pid {folder}/nginx.pid; error_log {folder}/error.log notice;\n"
        f"events {{}}\nhttp {{ access_log off; {scratch}\n{http}}}"
    )
    process = subprocess.Popen([program, "-e", "stderr", "-c", folder / "nginx.conf"])

    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listening)
        yield process
    finally:
        process.terminate()
        process.wait(60)
