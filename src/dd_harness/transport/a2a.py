"""The A2A routes."""

from starlette.routing import BaseRoute, Route

from dd_harness.transport import http
from dd_harness.transport.cards import Cards
from dd_harness.transport.jsonrpc import JsonRpc
from dd_harness.transport.service import Service


def routes(site: http.Site) -> list[BaseRoute]:
    rpc, cards = JsonRpc(site, Service(site.conductor)), Cards(site)
    return [
        Route("/a2a", rpc.answer, methods=["POST"]),
        Route("/agents/{name}/a2a", rpc.answer, methods=["POST"]),
        Route("/.well-known/agent-card.json", http.answering(cards.own)),
    ]
