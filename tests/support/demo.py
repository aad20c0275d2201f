"""`dd-harness demo` as a process that a test can watch and stop."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager, suppress

from support.processes import COMMAND, environment, eventually


class Demo:
    """It leads a process group, so anything that it leaves behind can be found."""

    def __init__(self, folder, *arguments, **variables):
        self.scratch, self._log = folder / "tmp", folder / "demo.log"
        self.scratch.mkdir()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "demo", *map(str, arguments)],
                env=environment(TMPDIR=self.scratch, **variables),
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def url(self):
        def serving():
            assert self.process.poll() is None, self.output
            return re.search(r"Serving on (\S+) ", self.output)

        return eventually(serving, timeout=240)[1]

    def left_nothing(self):
        try:
            os.killpg(self.process.pid, 0)
        except ProcessLookupError:
            return not list(self.scratch.iterdir()) and "Traceback" not in self.output
        return False


@contextmanager
def running_demo(folder, *arguments, **variables):
    demo = Demo(folder, *arguments, **variables)
    try:
        yield demo
    finally:
        demo.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            demo.process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(demo.process.pid, signal.SIGKILL)
