"""A run in labelled lines, for `call`, `runs show` and `demo`: what it did, said and rests on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from textwrap import shorten

import orjson

from dd_harness.cli.shared import counted, one_line, party, when
from dd_harness.domain.answer import is_aside
from dd_harness.domain.attachments import without_bytes
from dd_harness.ledger.activity import Activity, activities
from dd_sdk.documents import Json

Row = tuple[str, str]

MAX_QUOTED = 240
"""The characters shown of a passage or of a tool's result. `--json` has them whole."""

_MESSAGE = "/payload/message_text"
_NOT_CHECKED = {
    "no-evidence": "the run had no evidence, so no sentence was checked",
    "too-large": "the answer or its evidence was too large, so no sentence was checked",
}
_VERDICT_WIDTH = len("unsupported") + 2


def in_columns(row: Row) -> str:
    return f"{row[0]:10} {row[1]}".rstrip().replace("\n", "\n" + " " * 11)


def call_lines(spans: Sequence[Json], tool_runs: Mapping[str, Json] | None = None) -> Iterator[Row]:
    """Each tool call and model call. `tool_runs` adds their arguments, and what came of them."""
    for one in activities(spans):
        if one.name is None:
            said = f"refused: {one.error}"
        elif one.kind == "model":
            said = _model_call(one)
        else:
            said = _tool_call(one, (tool_runs or {}).get(one.run or ""))
        yield one.kind, f"{one_line(said)}; tied by {one.tied_by}"


def _model_call(call: Activity) -> str:
    model = f" ({call.version})" if call.version not in (None, call.name) else ""
    operation = f" {call.operation}" if call.operation not in (None, "chat") else ""
    failed = f"failed ({call.error}), " if call.error else "declined, " * call.declined
    used, most = call.counted, call.at_most
    said = _spent(
        used.input_tokens, used.output_tokens, [used.cost.document()] if used.cost else []
    )
    ceiling = f" (charged at most {_money([most.cost.document()])})" if most.cost else ""
    return f"{call.name}{model}{operation}: {failed}{said}{ceiling}"


def _tool_call(call: Activity, run: Json | None) -> str:
    fate = f"failed ({call.error})" if call.error else "made"
    if call.waits:
        fate = "left for a steward"
        if run and run["state"] != "waiting":
            slug = (run["envelope"] or {}).get("problem", {}).get("type", "").rpartition("/")[2]
            fate += f", then {slug or run['state'].replace('completed', 'made')}"
    arguments = (
        f" {orjson.dumps(without_bytes(run['request']['input'])).decode()}"
        if run and run["request"]
        else ""
    )
    return f"{call.name}{arguments}: {fate}, in run {call.run}"


def cost_lines(envelope: Json) -> Iterator[Row]:
    if usage := envelope.get("usage"):
        said = _spent(usage["input_tokens"], usage["output_tokens"], usage["cost"])
        for bound in ("at_least", "at_most"):
            if cost := usage.get(bound, {}).get("cost"):
                said += f", {bound.replace('_', ' ')} {_money(cost)}"
        yield "usage", f"{counted(usage['model_calls'], 'model call')}: {said}"


def _spent(taken: int | None, given: int | None, cost: Sequence[Json] | None) -> str:
    tokens = ["unknown" if count is None else f"{count:,}" for count in (taken, given)]
    said = "tokens unknown" if taken is given is None else "{} tokens in, {} out".format(*tokens)
    return f"{said}, {_money(cost) if cost else 'cost unknown'}"


def _money(cost: Sequence[Json]) -> str:
    return " + ".join(f"{part['amount']} {part['currency']}" for part in cost)


def message_of(envelope: Json) -> str | None:
    """A plain agent's answer, or a tool's, as text."""
    text = (envelope.get("payload") or {}).get("message_text")
    return text if isinstance(text, str) and not envelope.get("grounding_mode") else None


def payload_of(envelope: Json) -> Json | None:
    """What `answer_lines` and `asides_of` leave out of the payload."""
    payload: Json | None = envelope.get("payload")
    if payload is None or message_of(envelope) is None:
        return payload
    parts = [part for part in payload.get("parts", ()) if not is_aside(part)]
    return {"parts": parts} if parts else None


def asides_of(envelope: Json) -> list[Json]:
    """A framework's thoughts, and its own account of its tool calls. They are not the answer."""
    parts = envelope["payload"].get("parts", ()) if message_of(envelope) is not None else ()
    return list(filter(is_aside, parts))


def answer_lines(envelope: Json, brief: bool = False) -> Iterator[Row]:
    """A plain answer in full, with a verdict before each claim. Of any other, the claims alone."""
    checks, message = envelope["checks"], message_of(envelope) or ""
    claims = checks.get("claims") or []
    if inside := [claim for claim in claims if message and claim["place"] == _MESSAGE]:
        rows, done = list[str](), 0
        for claim in inside:
            rows += *_marked("", message[done : claim["start"]]), *_claim_rows(claim)
            done = claim["end"]
        yield "answer", "\n".join([*rows, *_marked("", message[done:])])
    elif message:
        yield "answer", message
    others = [claim for claim in claims if not inside or claim["place"] != _MESSAGE]
    shown = [claim for claim in others if not brief or claim["verdict"] != "unchecked"]
    yield from claim_lines(shown)
    if left := len(others) - len(shown):
        yield "unchecked", f"{counted(left, 'sentence')}, in which the exact check found no fault"
    if why := _NOT_CHECKED.get(checks.get("claims_check", {}).get("status")):
        yield "unchecked", why
    elif "claims_check" not in checks and checks["sources"] and "problem" not in envelope:
        yield "unchecked", "the answer's sentences; only the records that it cites were checked"


def claim_lines(claims: Sequence[Json]) -> Iterator[Row]:
    if claims:
        yield "sentences", "\n".join(row for claim in claims for row in _claim_rows(claim))


def _claim_rows(claim: Json) -> Iterator[str]:
    yield from _marked(claim["verdict"], claim["text"])
    notes = [claim["cause"]] if claim.get("cause") else []
    if claim.get("score") is not None:
        notes.append(f"a model's judgement, with the score {claim['score']:.2f}")
    if passage := claim.get("passage"):
        name = claim.get("source_id") or ""
        source = f"{name}: " if name and not name.startswith(("invocation:", "input:")) else ""
        notes.append(f"compared with {source}{_quoted(_nearest(passage, claim['text']))}")
    for note in notes:
        yield from _marked("", f"  {one_line(note)}")


def _marked(verdict: str, text: str) -> list[str]:
    """An answer's own lines stay right of the verdicts, so that none can pass for one."""
    lines = [line for line in text.strip().split("\n") if line.strip()]
    return [f"{'' if n else verdict:{_VERDICT_WIDTH}}{line}" for n, line in enumerate(lines)]


def _nearest(passage: str, text: str) -> str:
    """Of a passage too long to show, the sentence that shares most words with the text."""
    if len(passage) <= MAX_QUOTED:
        return passage
    words = set(re.findall(r"\w+", text.lower()))
    sentences = re.split(r"(?<=[.!?])\s+", passage.strip())
    best = max(sentences, key=lambda one: len(words.intersection(re.findall(r"\w+", one.lower()))))
    return "… " * (best != sentences[0]) + best + " …" * (best != sentences[-1])


def _quoted(text: str) -> str:
    cut = shorten(text[: MAX_QUOTED * 4], MAX_QUOTED, placeholder=" …")
    return f'"{cut if cut != "…" else text[:MAX_QUOTED] + " …"}"'


def evidence_lines(envelope: Json) -> Iterator[Row]:
    """The tools' results that the agent read."""
    for item in envelope.get("evidence", ()):
        if tool := item.get("tool"):
            content = item.get("content") or {}
            text = content.get("text") or orjson.dumps(content.get("data", "")).decode()
            shown = f": {_quoted(text)}" if content else ""
            yield "read", one_line(f"the result of {tool}, {item['retrieval']}{shown}")


def decision_lines(decisions: Sequence[Json]) -> Iterator[Row]:
    for one in decisions:
        who = party(one["by"]) if "by" in one else f"{one['assessor']} (the assessor)"
        done = {"approve": "approved", "reject": "rejected", "revoke": "revoked"}[one["decision"]]
        yield done, f"by {who} at {when(one['at'])} UTC: {one['reason']}"


def review_lines(envelope: Json) -> Iterator[Row]:
    for review in envelope.get("awaits", ()):
        yield "review", f"{review} (`dd-harness review show` has the call that was left waiting)"
