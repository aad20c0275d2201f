"""The shape of the catalogue, and the names of the built-in gates."""

from typing import Literal

from pydantic import BaseModel, Field

from dd_harness.models.targets import ModelCall
from dd_sdk.documents import Json

LINTER, SOURCE_CHECK = "gate:grounding-linter", "gate:source-check"
IDENTIFIERS, PRIVACY = "gate:identifiers", "gate:privacy"


class Check(BaseModel):
    by: str = Field(description="`profile`, `schema`, `steward`, or the name of a gate.")
    rules: list[str] = []
    mode: Literal["enforce", "observe"] = "enforce"


class LogicPath(BaseModel):
    name: str = Field(description="The schema class that takes this path.")
    model_call: ModelCall
    emits: list[str]


class Entry(BaseModel):
    name: str
    kind: Literal["agent", "workflow", "gate"]
    tier: Literal["witnessed", "contract", "plain", "unknown", "deterministic", "judgement"]
    description: str | None = None
    version: str | None = None
    available: bool = Field(True, description="False if the agent's card cannot be had.")
    action_class: str | None = None
    applies_to: list[str] = Field([], description="For a gate, the agents that it checks.")
    applied_layers: list[str] = []
    consumes: list[str] = []
    emits: list[str] = []
    logic_paths: list[LogicPath] = []
    knowledge_packs: list[Json] = []
    logic_packs: list[Json] = []
    model_io: Json | None = None
    model_targets: list[Json] = []
    input_verification: list[Check] = []
    output_verification: list[Check] = []
    privacy_boundaries: Json = {}
    workflow: Json | None = None
    prompt_sets: list[Json] = []
    knowledge_flow: Json | None = None
    model_fit: Json | None = None


class Catalogue(BaseModel):
    items: list[Entry]
    policy_bundle_ref: str
    policy_digest: str
