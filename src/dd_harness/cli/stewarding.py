"""Takes a steward's command to its route, on a server or in this process, and prints the reply."""

import asyncio
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from dd_harness.cli import ledger
from dd_harness.cli.remote import Remote, RemoteRefusal, sendable
from dd_harness.cli.shared import plain, print_json, print_table, settings_from
from dd_harness.errors import HarnessError
from dd_harness.settings import Settings, build_conductor, build_identity
from dd_sdk.documents import Json

if TYPE_CHECKING:
    import httpx

Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's invocation id.")]
Reason = Annotated[str, typer.Option(help="Why. It is recorded.")]
Limit = Annotated[int, typer.Option(help="How many to show, up to 200.")]
Cursor = Annotated[str | None, typer.Option(help="Go on where a list ended.")]

_POLL_S = 0.05
_MAX_IDLE_S = 10


def ask(url: str | None, settings: Settings, method: str, path: str, given: Json) -> Any:
    """`given` is the query of a GET or the body of a POST. What is `None` is left out."""
    given = sendable(given)
    server = Remote.writing(url, settings)
    if server is None:
        return asyncio.run(_here(settings, method, path, given))
    try:
        return server.get(path, given) if method == "GET" else server.post(path, given)
    except RemoteRefusal as refusal:
        if refusal.status != 403 or url or settings.principal is None:
            raise
        why = "a server without sign-in acts for its own principal, so stop it to act as another"
        raise HarnessError(str(refusal), why) from None


def ask_with(url: str | None, config: Path | None, method: str, path: str, given: Json) -> Any:
    return ask(url, settings_from(config), method, path, given)


def path_of(collection: str, name: str) -> str:
    if not name.strip(". "):
        raise HarnessError(f"{name!r} is no id", "copy one from the list")
    return f"/{collection}/{quote(name.strip(), safe='', errors='replace')}"


def print_lines(whole: Json, as_json: bool, lines: Iterable[tuple[str, object]]) -> None:
    if as_json:
        print_json(whole)
        return
    shown = [(label, value) for label, value in lines if value]
    width = max([10, *(len(label) for label, _ in shown)]) + 1  # a project's fields are labels too
    for label, value in shown:
        text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
        print(label.ljust(width) + plain(text).replace("\n", "\n" + " " * width))


def print_page(
    page: Json,
    as_json: bool,
    empty: str,
    headings: Sequence[str],
    row: Callable[[Json], Sequence[object]],
) -> None:
    if as_json:
        print_json(page)
    elif page["items"]:
        print_table(headings, map(row, page["items"]))
        if page.get("next"):
            print(f"there are more: add --cursor {plain(page['next'])}", file=sys.stderr)
    else:
        print(empty, file=sys.stderr)


def party(named: Json | None) -> str:
    if named is None:
        return "(erased)"
    via = f" through {party(named['via'])}" if named.get("via") else ""
    return f"{named['name']} ({named['principal_id']}, {named['assurance']}){via}"


async def _here(settings: Settings, method: str, path: str, given: Json) -> Any:
    """Holds the ledger's lock. A decided review is followed until its run ends or waits again."""
    import httpx  # a command that reaches a server starts faster without these
    from starlette.applications import Starlette

    from dd_harness.server import serving_grants
    from dd_harness.transport import feedback, http, releases, reviews

    if not path.startswith("/releases"):  # one can be proposed before any call
        ledger.require(settings)
    token = os.environ.get("DD_TOKEN", "").strip()
    identity, conductor = build_identity(settings), build_conductor(settings)
    site = http.Site(conductor, identity, "", settings.model_copy(update={"review_webhook": None}))
    app = Starlette(routes=[r for m in (reviews, releases, feedback) for r in m.routes(site)])
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(app),
        base_url="http://localhost",
        headers={b"Authorization": b"Bearer " + os.fsencode(token)},
    )
    try:
        if method == "GET":
            return _answer(await client.get(path, params=given))
        if path.endswith("/evaluate"):
            async with serving_grants(conductor, settings):
                return _answer(await client.post(path, json=given))
        if not (path.startswith("/reviews/") and "decision" in given):
            return _answer(await client.post(path, json=given))
        # The conductor closes first, since runs that it took up still need their grants.
        async with serving_grants(conductor, settings), conductor:
            review, idle_s = _answer(await client.post(path, json=given)), 0.0
            # An approved step stays "working" for as long as its workflow cannot go on.
            while (review["state"] == "working" or conductor.live.runs) and idle_s < _MAX_IDLE_S:
                await asyncio.sleep(_POLL_S)
                idle_s = 0 if conductor.live.runs else idle_s + _POLL_S
                review = _answer(await client.get(path))
            return review
    finally:
        await conductor.close()
        await identity.close()


def _answer(reply: "httpx.Response") -> Any:
    if reply.is_success:
        return reply.json()
    is_problem = "json" in reply.headers.get("content-type", "")
    cause = plain(reply.json()["detail"]) if is_problem else "there is nothing with this id"
    raise HarnessError(cause, "set DD_TOKEN to a valid token" if reply.status_code == 401 else "")
