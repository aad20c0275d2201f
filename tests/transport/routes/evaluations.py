"""Evaluations."""

from transport.routes import MARK, ROLES, Row

CASE = {"id": "one", "input": {"schema_class": "Message", "message_text": "hello"}}
ORDER = {"dataset": {"name": "set", "agent": "nobody", "cases": [CASE]}}


async def an_evaluation(world):
    order = {"dataset": ORDER["dataset"] | {"name": MARK, "agent": "agent"}}
    made = await world.send("steward", "POST", "/evaluations", order)
    return {"id": made.raise_for_status().json()["id"]}


ROWS = [
    Row("POST /evaluations", {"steward", "publisher", "admin", "outsider"}, body=ORDER),
    Row("GET /evaluations", {*ROLES, "outsider"}, private=True),
    Row("GET /evaluations/{id}", set(ROLES), an_evaluation),
    Row("POST /evaluations/{id}/cancel", {"steward", "publisher", "admin"}, an_evaluation, {}),
]
