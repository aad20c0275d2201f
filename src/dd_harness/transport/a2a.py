"""The A2A routes, at both doors: the harness itself, and each agent as itself."""

from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from dd_harness.transport import http
from dd_harness.transport.cards import Cards
from dd_harness.transport.httpjson import VERBS, HttpJson
from dd_harness.transport.jsonrpc import JsonRpc
from dd_harness.transport.push.notifier import Notifier
from dd_harness.transport.service import Service
from dd_harness.transport.visit import Visit


def routes(site: http.Site) -> list[BaseRoute]:
    async def visitor(request: Request) -> Visit:
        return Visit(await site.caller(request), request.path_params.get("name"), request.headers)

    async def delegator(request: Request) -> Visit:
        grant = site.grant(request)
        return Visit(grant.run.case.principal, None, {}, grant=grant)

    cards = Cards(site)
    service = Service(site.conductor, cards, Notifier(site.conductor, site.settings.push_hosts))
    rpc, rest = JsonRpc(site, service, visitor), HttpJson(site, service, visitor)
    doors = ("", "/agents/{name}")
    return [
        *(Route(door + "/a2a", rpc, methods=["POST"]) for door in doors),
        Route(f"{http.GRANT_PATH}/a2a", JsonRpc(site, service, delegator), methods=["POST"]),
        *(Route(door + "/a2a/", rpc, methods=["POST"]) for door in doors),
        *(Route(door + "/a2a/{path:path}", rest.answer, methods=VERBS) for door in doors),
        *(
            Route(door + "/.well-known/agent-card.json", http.answering(cards.answer))
            for door in doors
        ),
    ]
