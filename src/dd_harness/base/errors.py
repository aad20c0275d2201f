"""The errors that people and callers are meant to read."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dd_harness.base.problems import PROBLEMS, problem
from dd_sdk.documents import Json

log = logging.getLogger(__name__)


class HarnessError(Exception):
    """A cause and a remedy, on one line. A command prints it and exits 2."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)


class ConfigError(HarnessError):
    """A mistake in a file or a variable."""

    def __init__(self, where: Path | str, line: int | None, cause: str, remedy: str = "") -> None:
        super().__init__(f"{where}:{line}: {cause}" if line else f"{where}: {cause}", remedy)


class Refused(HarnessError):
    """A request that is answered with an error, not with a run. `slug` is a key of `PROBLEMS`."""

    def __init__(self, slug: str, detail: str, metadata: Json | None = None) -> None:
        super().__init__(detail)
        self.slug = slug
        self.detail = detail
        self.metadata = metadata or {}
        self.status = PROBLEMS[slug].http
        self.problem = problem(slug, detail)


class Unanswered(Refused):
    """A refusal of a request whose run has begun, so that its agent may have acted."""

    def __init__(
        self, slug: str, invocation_id: str, cause: str = "", *, idempotent: bool = False
    ) -> None:
        cause = cause or PROBLEMS[slug].title.lower()
        detail = (
            f"{cause}, so the outcome of run {invocation_id} cannot be "
            "given. Its agent may have acted: read that run before you ask again"
        )
        said = problem(slug, detail, acted=True, idempotent=idempotent)
        retryable = str(said["retryable"]).lower()  # an ErrorInfo's metadata is all text
        named = {"dd.invocation_id": invocation_id, "effect": "unknown", "retryable": retryable}
        super().__init__(slug, detail, named)
        self.problem = said | {"invocation_id": invocation_id}
        if not said["retryable"]:
            self.status = 500  # clients and proxies take 429 and 503 as leave to send it again


@contextmanager
def once_begun(
    invocation_id: str, *passing: type[Exception], idempotent: bool = False
) -> Iterator[None]:
    """Report whatever goes wrong in the block, but for `passing`, as `Unanswered`."""
    try:
        yield
    except Unanswered as error:
        if error.problem["invocation_id"] == invocation_id:
            raise
        raise Unanswered(error.slug, invocation_id, idempotent=idempotent) from error
    except Refused as error:
        raise Unanswered(error.slug, invocation_id, idempotent=idempotent) from error
    except passing:
        raise
    except Exception as error:
        log.error("run %s could not be answered", invocation_id, exc_info=error)
        raise Unanswered("internal-error", invocation_id) from error
