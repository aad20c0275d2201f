"""Serves the workbench's files. They are read once, so no request names a path on disk."""

import hashlib
import json
from pathlib import Path
from typing import get_args

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Route

from dd_harness.base.errors import Refused
from dd_harness.ledger.listing import State
from dd_harness.transport import http
from dd_sdk.contract import Status

STATIC = Path(__file__).parent / "static"
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
"""With no Trusted Types policy, the browser refuses to parse any string as markup."""
HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}


def _vocabulary() -> bytes:
    """The one module that is not a file: the words that the routes take, for the pages to offer."""
    lists = {"STATES": get_args(State), "STATUSES": get_args(Status)}
    return "".join(
        f"export const {n} = {json.dumps(words)};\n" for n, words in lists.items()
    ).encode()


def routes() -> list[BaseRoute]:
    paths = (path for path in STATIC.rglob("*") if path.suffix in _TYPES)
    files = {path.relative_to(STATIC).as_posix(): path.read_bytes() for path in paths}
    files["vocabulary.js"] = _vocabulary()
    tags = {name: f'"{hashlib.sha256(raw).hexdigest()[:32]}"' for name, raw in files.items()}

    async def get_file(request: Request) -> Response:
        if (name := request.path_params["name"] or "index.html") not in files:
            raise Refused("not-found", "the workbench has no such file")
        headers = HEADERS | {"ETag": tags[name]}
        if tags[name] in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(files[name], 200, headers, _TYPES[Path(name).suffix])

    async def enter(request: Request) -> Response:
        return RedirectResponse("workbench/")  # relative, so that a proxy's prefix stays

    return [
        Route("/", enter),
        Route("/workbench", enter),
        Route("/workbench/{name:path}", http.answering(get_file)),
    ]
