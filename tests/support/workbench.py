"""A deployment that serves the workbench."""

from contextlib import contextmanager


@contextmanager
def with_workbench(deployment):
    try:
        yield deployment.start("--workbench")
    finally:
        deployment.stop()
