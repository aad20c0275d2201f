"""`dd-harness login` and `whoami`."""

import threading
import webbrowser
from collections.abc import Iterator
from typing import Annotated

import typer

from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.urls import secure_url
from dd_harness.cli.access import Access, Remote
from dd_harness.cli.shared import AsJson, Commands, Config, labelled, plain, print_result, warn
from dd_harness.transport import saved_tokens
from dd_sdk.documents import Json

app = Commands()


@app.command()
def login(
    url: Annotated[
        str | None, typer.Option(help="The server. Default: the one running on this deployment.")
    ] = None,
    browser: Annotated[
        bool, typer.Option("--browser", help="Use a browser here, even if a device code would do.")
    ] = False,
    client_id: Annotated[
        str | None, typer.Option(help="At the provider. Default: the server's own.")
    ] = None,
    scope: Annotated[list[str] | None, typer.Option(help="Also ask for this scope.")] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For the browser's return. Default: any.")
    ] = 0,
    forget: Annotated[bool, typer.Option("--forget", help="Delete the kept token.")] = False,
    config: Config = None,
) -> None:
    """Sign in to a server. The other commands then use the token, unless $DD_TOKEN is set."""
    from dd_harness.transport.login import Provider, by_browser, by_device  # slow to import

    server = Remote(url or _server(Access(config=config)).url, token="")
    if forget:
        saved_tokens.path_for(server.url).unlink(missing_ok=True)
        print(plain(f"no token is kept for {server.url}"))
        return
    try:
        secure_url(server.url)
    except ValueError as error:
        raise ConfigError("--url", None, "a token would travel in the clear", str(error)) from None
    terms = server.get("/sign-in")
    if not (isinstance(terms, dict) and terms.get("issuer")):
        raise HarnessError(f"nobody signs in at {server.url}", "its commands need no token")
    client_id = client_id or terms.get("client_id")
    own = client_id == terms.get("client_id")
    if not client_id or not (own or terms.get("audience")):
        wanted = "give --client-id" if not client_id else "leave out --client-id"
        raise HarnessError(f"{server.url} takes no token of this client", wanted)
    provider = Provider.discover(terms["issuer"])
    session = provider.session(client_id, "id_token" if own else "access_token")
    asked = {"scope": " ".join([provider.usual_scope, *(scope or ())])}
    asked |= {} if own else {"audience": terms["audience"]}
    warn(f"Signing in to {server.url} through {terms['issuer']}.")
    if provider.takes_devices and not browser:
        session = by_device(provider, session, asked, _show_code)
    else:
        session = by_browser(provider, session, asked, port, _open)
    who = Remote(server.url, token=session.token).get("/whoami")  # a refused token is not kept
    path = saved_tokens.keep(server.url, session)
    print(plain("\n".join(_in_words(who))))
    warn(f"The token is kept in {path}.")


@app.command()
def whoami(at: Access, as_json: AsJson = False) -> None:
    """Say whom a server takes you for, with your tenant, roles and scopes."""
    who = _server(at).get("/whoami")
    print_result(who, as_json, _in_words(who))


def _server(at: Access) -> Remote:
    if (at.url or at.settings.runs) and at.server:
        return at.server
    if at.settings.harness_url:
        return Remote(at.settings.harness_url)
    raise HarnessError("no server is running on this deployment", "give one with --url")


def _in_words(who: Json) -> Iterator[str]:
    named = who["acting_for"]
    rows = {
        "id": named["principal_id"],
        "name": f"{named['name']} ({named['principal_kind']}, {named['assurance']})",
        "tenant": who["tenant"],
        "roles": ", ".join(who["roles"]) or "none",
        "scopes": ", ".join(who["scopes"]),
    }
    return labelled(rows.items(), 8)


def _show_code(page: str, code: str) -> None:
    warn(f"On any device, open {page} and enter the code {code}")


def _open(page: str) -> None:
    warn(f"If no browser opens, open {page}")
    threading.Thread(target=webbrowser.open, args=(page,), daemon=True).start()  # it may block
