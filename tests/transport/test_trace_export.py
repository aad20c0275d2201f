"""Traces as a collector gets them, and the tokens and cost of the same runs."""

import asyncio
import json
import threading
from contextlib import ExitStack, contextmanager

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from support.accounts import ISC, QUESTION, REF
from support.doubles import serving
from support.processes import Deployment, eventually
from support.providers import Holding, provider_double
from support.watched import SCRAPE_TOKEN, Scrape, call, envelope_in, post
from support.wire_agent import WireAgent

import dd_sdk

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector:
    def __init__(self):
        self.requests, self.headers, self.status = [], {}, 200
        self.answering = threading.Event()
        self.answering.set()

    @contextmanager
    def serving(self):
        routes = [Route("/v1/traces", self._take, methods=["POST"])]
        with serving(lambda _: Starlette(routes=routes)) as url:
            self.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": 20}
            yield self

    async def _take(self, request):
        self.headers = request.headers
        self.requests.append(ExportTraceServiceRequest.FromString(await request.body()))
        while not self.answering.is_set():
            await asyncio.sleep(0.01)
        return Response(status_code=self.status)

    def spans(self, trace_id):
        scopes = [s for r in self.requests for each in r.resource_spans for s in each.scope_spans]
        return [span for s in scopes for span in s.spans if span.trace_id.hex() == trace_id]


def about(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


class Question(BaseModel):
    text: str


class Answer(dd_sdk.Grounded):
    said: str = "the private answer"


@dd_sdk.agent("reader", grounding_mode="retrieval")
async def reader(question: Question, run: dd_sdk.Run) -> Answer:
    record = await run.read(REF, ISC["id"])
    return Answer(grounded_on=[record.quoting(ISC["name"])])


@dd_sdk.agent("lead", grounding_mode="delegation")
async def lead(question: Question, run: dd_sdk.Run) -> Answer:
    child = await run.delegate("reader", {"schema_class": "Question", "text": question.text})
    return Answer(grounded_on=[run.cite_input(), child.reference])


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with ExitStack() as stack:
        collector = stack.enter_context(Collector().serving())
        provider = stack.enter_context(provider_double())
        urls = {
            agent.name: stack.enter_context(serving(lambda _, a=agent: dd_sdk.asgi_app(a)))
            for agent in (reader, lead)
        }
        price = {"input_per_million": "1000000", "output_per_million": "2000000", "version": "a"}
        usual = {"transport": "openai", "boundary": "local", "url": f"{provider.url}/v1"}
        targets = [
            {"name": name, "model": f"{name}-1", **usual, "price": price | {"currency": name}}
            for name in ("EUR", "USD")
        ]
        terms = {"reader": {}, "lead": {}, "agent": {"models": ["EUR", "USD"]}}
        variables = collector.variables | {"OTEL_EXPORTER_OTLP_HEADERS": "x-key=k"}
        variables["DD_METRICS_TOKEN"] = SCRAPE_TOKEN
        folder, models = tmp_path_factory.mktemp("otlp"), {"targets": targets}
        made = stack.enter_context(
            Holding.serving(folder, models, terms, urls, sources={REF: [ISC]}, **variables)
        )
        made.collector = collector
        yield made


def ended(harness, envelope):
    def spans():
        found = harness.collector.spans(envelope["telemetry"]["trace_id"])
        ids = [about(span).get("dd.invocation_id") for span in found]
        return envelope["invocation_id"] in ids and found

    return eventually(spans)


def test_a_trace_has_its_steps_and_children_under_the_callers_span_and_no_content(harness):
    headers = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
    envelope = harness.envelope("lead", QUESTION | {"text": "a private question"}, headers=headers)
    spans = ended(harness, envelope)
    names = {span.span_id: span.name for span in spans} | {bytes.fromhex(CALLER): "caller"}
    steps = ("admit", "call", "check", "record")
    assert {(names[span.parent_span_id], span.name) for span in spans} == {
        ("caller", "invoke_agent lead"),
        ("invoke_agent lead", "invoke_agent reader"),
        ("call", f"retrieval {REF}"),
        *((f"invoke_agent {agent}", step) for agent in ("lead", "reader") for step in steps),
    }
    assert all(0 < span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
    said = str(harness.collector.requests)
    assert "private" not in said and "researcher" not in said and '"dd-harness"' in said
    assert harness.collector.headers["x-key"] == "k"


def test_a_trace_that_its_caller_did_not_sample_is_left_out_whole(harness):
    unsampled = "a" * 32
    harness.envelope("lead", QUESTION, headers={"traceparent": f"00-{unsampled}-{CALLER}-00"})
    ended(harness, harness.envelope("reader", QUESTION))
    assert harness.collector.spans(unsampled) == []


def test_model_calls_are_spans_and_their_cost_is_kept_by_currency(harness):
    with harness.grant() as held:
        for model in ("EUR", "EUR", "USD"):
            held.ask(model, "a private prompt")
    (chat,) = (about(span) for span in ended(harness, held.envelope) if span.name == "chat USD-1")
    assert (chat["gen_ai.usage.input_tokens"], chat["dd.origin"]) == (11, "witnessed")
    assert "private" not in str(harness.collector.requests)
    scrape = Scrape(harness)
    assert [scrape("dd_tokens_total", type=kind) for kind in ("input", "output")] == [33, 21]
    assert [scrape("dd_cost_total", currency=name) for name in ("EUR", "USD")] == [50, 25]
    assert scrape("dd_model_calls_total", usage="priced") == 3


def test_a_claimed_span_is_marked_and_keeps_none_of_the_agents_words(harness, tmp_path):
    inner = {"reader": f"{harness.url}/agents/reader"}  # what it witnesses is a claim to the outer
    outer = Deployment(tmp_path, inner, sources={REF: [ISC]})
    try:
        outer.start(**harness.collector.variables | {"OTEL_BSP_SCHEDULE_DELAY": 600_000})
        envelope = outer.envelope("reader", QUESTION)
    finally:
        assert outer.stop() == 0  # which sends what is left
    (claimed,) = (about(span) for span in ended(harness, envelope) if span.name == "retrieval")
    assert claimed == {"dd.origin": "claimed", "gen_ai.operation.name": "retrieval"}


def test_a_collector_that_hangs_or_refuses_keeps_no_caller_waiting(harness):
    collector = harness.collector
    before = len(collector.requests)
    collector.answering.clear()
    collector.status = 400
    try:
        harness.envelope("reader", QUESTION)
        eventually(lambda: len(collector.requests) > before)
        assert harness.envelope("reader", QUESTION)["outcome"]["status"] == "succeeded"
    finally:
        collector.answering.set()
    eventually(lambda: "the collector takes no traces" in harness.log)
    collector.status = 200
    ended(harness, harness.envelope("reader", QUESTION))
    eventually(lambda: "takes traces again" in harness.log)


def test_without_the_extra_one_line_says_what_to_install(harness, tmp_path):
    hidden = json.dumps("opentelemetry.sdk.resources")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules[{hidden}] = None\n")
    with WireAgent().serving() as wire:
        bare = Deployment(tmp_path, {"agent": wire.url})
        try:
            bare.start(PYTHONPATH=tmp_path, **harness.collector.variables)
            assert post(bare, call("agent")).status_code == 200
        finally:
            bare.stop()
    assert bare.log.count("pip install '.[telemetry]'") == 1


def test_a_referred_run_is_exported_as_it_waits_and_again_as_it_ends(harness, tmp_path):
    profile = {"agents": {"agent": "deposit"}, "actions_requiring_approval": ["deposit"]}
    with WireAgent().serving() as wire:
        served = Deployment(tmp_path, {"agent": wire.url}, profile=profile)
        try:
            served.start(**harness.collector.variables)
            reply = post(served, call("agent"))
            envelope = envelope_in(reply)
            ended(harness, envelope)
            served.rpc("CancelTask", {"id": reply.json()["result"]["task"]["id"]})
        finally:
            served.stop()
    waiting, ending = (s for s in ended(harness, envelope) if s.name == "invoke_agent agent")
    assert (about(waiting)["dd.outcome"], about(ending)["error.type"]) == (
        "referred",
        "run-cancelled",
    )
    assert ending.parent_span_id == waiting.span_id != ending.span_id
