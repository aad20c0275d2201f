"""Calling, reading, administering and signing in."""

from transport.routes import ANYONE, MARK, OVERSEERS, READERS, SIGNED_IN, Row
from transport.routes.reviews import a_review

ADMINS = {"admin", "outsider"}
LIST_TASKS = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {}}


async def a_run(world):
    return {"id": (await world.call(MARK)).id}


async def a_conversation(world):
    return {"id": (await world.call(MARK)).context_id}


def at(**parameters):
    async def fixed(world):
        return parameters

    return fixed


ROWS = [
    *(
        Row(f"POST {door}/a2a{slash}", SIGNED_IN, at(name="agent"), LIST_TASKS, private=True)
        for door in ("", "/agents/{name}")
        for slash in ("", "/")
    ),
    *(
        Row(
            f"{verb} {door}/a2a/{{path:path}}",
            SIGNED_IN if verb == "GET" else set(),  # the operations have a test of their own
            at(name="agent", path="tasks"),
            private=True,
        )
        for door in ("", "/agents/{name}")
        for verb in ("GET", "POST", "PUT", "PATCH", "DELETE")
    ),
    Row("POST /grant/a2a", set(), body=LIST_TASKS),
    Row("GET /grant/record", set()),
    Row("GET /grant/search", set()),
    Row("POST /grant/v1/chat/completions", set(), body={}),
    Row("POST /grant/v1/responses", set(), body={}),
    Row("POST /grant/v1/embeddings", set(), body={}),
    Row("GET /grant/v1/models", set()),
    Row("GET /.well-known/agent-card.json", ANYONE, private=True),
    Row("GET /agents/{name}/.well-known/agent-card.json", ANYONE, at(name="agent"), private=True),
    Row("GET /.well-known/jwks.json", ANYONE),
    Row("GET /healthz", ANYONE, private=True),
    Row("GET /readyz", ANYONE, private=True),
    Row("GET /openapi.json", ANYONE),
    Row("GET /problems/{slug}", ANYONE, at(slug="forbidden")),
    Row("GET /loaded", ANYONE, private=True),
    Row("GET /sign-in", ANYONE),
    Row("GET /whoami", SIGNED_IN),
    Row("GET /api/harnesses", SIGNED_IN, private=True),
    Row("GET /metrics", OVERSEERS | {"outsider"}, private=True),
    Row("GET /runs", SIGNED_IN, private=True),
    Row("GET /report", SIGNED_IN, private=True),
    Row("GET /runs/{id}", READERS, a_run),
    Row("GET /runs/{id}/crate", READERS, a_run),
    Row("GET /runs/{id}/withheld", OVERSEERS, a_run),
    Row("GET /conversations", SIGNED_IN, private=True),
    Row("GET /conversations/{id:path}", READERS, a_conversation),
    Row("GET /checkpoint", SIGNED_IN),
    Row("POST /exports", SIGNED_IN, body={}, private=True),
    Row(
        "POST /admin/erase",
        ADMINS,
        body={"before": "2999-01-01", "reason": "Old.", "dry_run": True},
        private=True,
    ),
    Row("POST /runs/{id}/cancel", {"admin"}, a_review, {"reason": "To erase it."}),
    Row("POST /admin/rotate-key", ADMINS, body={}),
    Row("POST /admin/reload", ADMINS, body={}),
]
