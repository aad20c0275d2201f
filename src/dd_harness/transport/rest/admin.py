"""The routes that look after a deployment: reloading, erasing, exporting, keys and checkpoints."""

from pydantic import BaseModel, Field
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute

from dd_harness.audit import retention
from dd_harness.audit.export import MEDIA_TYPES, Export, export
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.build import fingerprints
from dd_harness.domain.principal import Principal
from dd_harness.ledger.erasure import Erased, Erasure, Reason, deed, erase
from dd_harness.transport import http
from dd_harness.transport.rest.operations import Given, Operations

ADMIN = frozenset({"admin"})
WRITES = ("ledger-unavailable",)


class Nothing(Given):
    """An empty object. Asking for JSON keeps a web page from sending the request."""


class Reloaded(BaseModel):
    policy_bundle_ref: str
    policy_digest: str
    warnings: list[str]


class Rotation(Given):
    reason: Reason | None = None


class Loaded(BaseModel):
    files: dict[str, str] | None = Field(
        description="A keyed hash of each part. Null where a release is in force, and no files."
    )
    settings: str | None = Field(description="Likewise of `harness.yaml`, if one was read.")


class Rotated(BaseModel):
    kid: str = Field(description="The key that signs from now on.")


class Checkpoint(BaseModel):
    checkpoint: str = Field(description="A compact JWS that names every chain's head.")


def routes(site: http.Site) -> list[BaseRoute]:
    api, harness, store = Operations(site), site.harness, site.harness.store

    @api.route("GET", "/checkpoint", "Get a checkpoint", who="principal", reply=Checkpoint)
    async def get_checkpoint() -> Checkpoint:
        """Kept elsewhere, it shows any later change to the entries written so far."""
        return Checkpoint(checkpoint=await store.checkpoint())

    @api.route(
        "POST",
        "/exports",
        "Export runs",
        who="principal",
        reply=MEDIA_TYPES["jsonl"],
        refuses=WRITES,
    )
    async def export_runs(caller: Principal, body: Export) -> Response:
        """The runs that the caller may read, oldest first, as JSONL or CSV: recorded and signed."""
        lines = await export(store, body, caller)
        headers = {"Content-Disposition": f'attachment; filename="runs.{body.format}"'}
        return StreamingResponse(lines, 200, headers, MEDIA_TYPES[body.format])

    @api.route(
        "POST",
        "/admin/erase",
        "Erase runs",
        who=ADMIN,
        reply=Erased,
        refuses=[*WRITES, "not-found"],
    )
    async def erase_runs(caller: Principal, body: Erasure) -> Erased:
        """Ended runs of the caller's tenant, with their other turns, parents and children."""
        lives = harness.replicas.holds if harness.replicas else None
        return await erase(store, site.settings.path("runs"), body, caller, lives=lives)

    @api.route(
        "POST",
        "/runs/{id}/cancel",
        "Cancel a run",
        who=ADMIN,
        reply=retention.Cancelled,
        refuses=[*WRITES, "task-not-found", "task-not-cancelable"],
    )
    async def cancel_run(
        caller: Principal, id: str, body: retention.Cancellation
    ) -> retention.Cancelled:
        """Ends the task of any run of the caller's tenant, such as one that blocks an erasure."""
        return await retention.cancel(harness, id, caller, body.reason)

    @api.route("GET", "/loaded", "Ask which files are loaded", who="public", reply=Loaded)
    async def get_loaded() -> Loaded:
        """For `dd-harness check`. The hashes say nothing to anyone without the ledger's keys."""
        snapshot = harness.snapshot
        files = None if snapshot.release else await fingerprints(snapshot, store.keys)
        return Loaded(files=files, settings=site.settings.fingerprint())

    @api.route(
        "POST", "/admin/rotate-key", "Rotate the key", who=ADMIN, reply=Rotated, refuses=WRITES
    )
    async def rotate_key(caller: Principal, body: Rotation) -> Rotated:
        """The retired key stays published, so its receipts still verify."""
        entry = await store.rotate_key(*deed(store, caller, reason=body.reason))
        return Rotated(kid=entry.facts["jwk"]["kid"])

    @api.route(
        "POST", "/admin/reload", "Reload the files", who=ADMIN, reply=Reloaded, refuses=WRITES
    )
    async def reload(caller: Principal, body: Nothing) -> Reloaded:
        """The profile, the agents and the sources: all of them or, on any mistake, none.

        Every other replica then reloads its own files, before its next call.
        """
        try:
            await harness.conductor.reload()
        except HarnessError as error:
            raise Refused("invalid-params", f"the old configuration stays: {error}") from None
        await harness.snapshots.announce_reload(*deed(store, caller))
        profile = harness.snapshot.profile
        return Reloaded(
            policy_bundle_ref=profile.ref,
            policy_digest=profile.digest,
            warnings=harness.snapshot.warnings(),
        )

    return api.routes
