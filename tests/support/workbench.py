"""A deployment that serves the workbench."""

from contextlib import contextmanager


@contextmanager
def with_workbench(deployment, **variables):
    try:
        yield deployment.start("--workbench", **variables)
    finally:
        deployment.stop()
