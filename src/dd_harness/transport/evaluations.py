from starlette.routing import BaseRoute

from dd_harness.transport import http


def routes(site: http.Site) -> list[BaseRoute]:
    return []
