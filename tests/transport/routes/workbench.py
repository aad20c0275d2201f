"""Figures, sources and the profile."""

from transport.routes import OVERSEERS, SIGNED_IN, Row

DENYING = {"profile_id": "strict", "version": "1"}


async def a_source(world):
    return {"id": "re3data:northern"}


ROWS = [
    Row("GET /overview", SIGNED_IN, private=True),
    Row("GET /sources", OVERSEERS | {"outsider"}, private=True),
    Row("GET /sources/{id:path}/records", OVERSEERS, a_source),
    Row("GET /sources/{id:path}/changes", OVERSEERS, a_source),
    Row("GET /profile", OVERSEERS | {"publisher"}),
    Row("POST /profile/replay", OVERSEERS | {"outsider"}, body={"profile": DENYING}, private=True),
]
