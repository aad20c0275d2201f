"""The tokens that `dd-harness login` keeps: one file for each server, for its owner alone."""

import fcntl
import hashlib
import os
import time
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

from dd_harness.base.errors import HarnessError
from dd_harness.base.files import replacing
from dd_harness.base.urls import origin

EARLY_S = 30
"""A token is renewed this long before it expires."""

TokenKind = Literal["id_token", "access_token"]


class Session(BaseModel):
    token_endpoint: str
    client_id: str
    kind: TokenKind
    secret_by: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    public: bool = False
    """The client sends no secret, unless the provider turns out to want it."""
    token: str = Field("", repr=False, pattern=r"^[!-~]*$")
    refresh_token: str | None = Field(None, repr=False)
    expires: float = 0


def path_for(url: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    server = origin(url) + urlsplit(url).path.rstrip("/").removesuffix("/a2a")
    return Path(state, "dd-harness", f"{hashlib.sha256(server.encode()).hexdigest()[:32]}.json")


def keep(url: str, session: Session) -> Path:
    path = path_for(url)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, mode=0o600) as file:
            file.write(session.model_dump_json().encode())
    except OSError as error:
        cause = f"{path} cannot be written ({error.strerror})"
        raise HarnessError(cause, "set XDG_STATE_HOME to a folder that can") from None
    return path


def kept_token(url: str) -> str | None:
    """The token for this very server, renewed if it is about to expire."""
    path = path_for(url)
    if not os.access(path, os.F_OK):
        return None
    try:
        # A refresh token may be good only once, so commands that run together take turns.
        with path.with_name("lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            session = Session.model_validate_json(path.read_bytes())
            if session.expires - EARLY_S < time.time() and session.refresh_token:
                from dd_harness.transport.login import renewed  # aiohttp is slow to import

                keep(url, session := renewed(session))
    except (OSError, ValidationError):
        raise HarnessError(
            f"{path} cannot be read", f"run `dd-harness login --url {url}`"
        ) from None
    except HarnessError as error:
        cause = f"the sign-in cannot be renewed: {error}"
        raise HarnessError(cause, f"run `dd-harness login --url {url}`") from None
    return session.token
