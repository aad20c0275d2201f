"""Reviews, exceptions and circuits."""

from transport.routes import MARK, OVERSEERS, READERS, SIGNED_IN, Row

DECISION = {"decision": "reject", "reason": MARK}
PROPOSAL = {
    "rule": "no",
    "principal": "urn:p",
    "days": 1,
    "uses": 1,
    "reason": "r",
    "evidence": ["e"],
}


async def a_review(world):
    return {"id": (await world.call(f"ask {MARK}")).id}


async def a_claimed_review(world):
    review = await a_review(world)
    (await world.send("steward", "POST", f"/reviews/{review['id']}/claim", {})).raise_for_status()
    return review


async def an_exception(world):
    made = await world.send("proposer", "POST", "/exceptions", PROPOSAL | {"reason": MARK})
    return {"id": made.raise_for_status().json()["id"]}


async def an_open_circuit(world):
    runs = [await world.call("no", "colleague") for _ in range(3)]
    return {"id": runs[-1].id}


ROWS = [
    Row("GET /reviews", SIGNED_IN, private=True),
    Row("GET /reviews/{id}", READERS, a_review),
    Row("POST /reviews/{id}", {"steward"}, a_review, DECISION),
    Row("POST /reviews/{id}/claim", {"steward"}, a_review, {}),
    Row("POST /reviews/{id}/release", {"steward"}, a_claimed_review, {}),
    Row("GET /exceptions", OVERSEERS | {"outsider"}, private=True),
    Row("POST /exceptions", {"steward", "outsider"}, body=PROPOSAL),
    Row("GET /exception-choices", {"steward", "outsider"}, private=True),
    Row("GET /exceptions/{id}", OVERSEERS, an_exception),
    Row("POST /exceptions/{id}", {"steward"}, an_exception, DECISION),
    Row("GET /circuits", OVERSEERS | {"outsider"}, private=True),
    Row("POST /circuits/{id}/reset", {"steward"}, an_open_circuit, {"reason": "Mended."}),
]
