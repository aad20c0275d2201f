"""`Client` and `AsyncClient`, each against a served harness."""

import asyncio
import re
import threading
from contextlib import ExitStack

import httpx
import pytest
from pydantic import BaseModel
from support.doubles import serving
from support.issuer import issuer
from support.processes import ROOT, Deployment, free_port

import dd_sdk
from dd_sdk import AsyncClient, CallError, Client, Pending

RELEASE = threading.Event()


class Question(BaseModel):
    text: str


class Echo(dd_sdk.Grounded):
    text: str


@dd_sdk.agent("echo", grounding_mode="none")
async def echo(question: Question, run: dd_sdk.Run) -> Echo:
    while question.text == "hold" and not RELEASE.is_set():
        await asyncio.sleep(0.01)
    if question.text == "which?":
        return dd_sdk.Answer(statement="say more", status="suspended")
    return Echo(text=question.text, grounded_on=[run.cite_input()])


HELLO, HOLD = Question(text="hello"), Question(text="hold")


@pytest.fixture(scope="module")
def idp():
    with issuer() as double:
        yield double


@pytest.fixture(scope="module")
def harness(tmp_path_factory, idp):
    with serving(lambda url: dd_sdk.asgi_app(echo)) as url:
        agents = dict.fromkeys(("echo", "licence-advisor", "barred"), url)
        profile = {"agents": {"echo": "advise", "licence-advisor": "advise"}}
        limits = {"max_body_bytes": 4096, "max_per_principal": 1}
        folder = tmp_path_factory.mktemp("client")
        with Deployment(folder, agents, profile=profile, **limits, **idp.settings) as served:
            yield served


class Awaited:
    """An `AsyncClient` with its methods run to their end, so that one test serves both kinds."""

    def __init__(self, runner, client):
        self._runner, self._client = runner, client

    def __getattr__(self, name):
        return lambda *a, **k: self._runner.run(getattr(self._client, name)(*a, **k))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    with asyncio.Runner() as runner, ExitStack() as stack:

        def connect(*arguments, **options):
            if request.param == "sync":
                return stack.enter_context(Client(*arguments, **options))
            client = Awaited(runner, AsyncClient(*arguments, **options))
            stack.callback(client.close)
            return client

        RELEASE.clear()
        yield connect
        RELEASE.set()


@pytest.fixture
def token(idp, request):
    return idp.token(request.node.name)


@pytest.fixture
def client(connect, harness, token):
    return connect(harness.url, token)


def refusal(attempt, *arguments, **options):
    with pytest.raises(CallError) as refused:
        attempt(*arguments, **options)
    return refused.value


def test_a_call_gives_a_typed_envelope_with_its_task_and_receipt(client, harness, token):
    result = client.call("echo", HELLO, context_id="talk")
    assert isinstance(result, dd_sdk.Envelope)
    assert (result.outcome.status, result.state) == ("succeeded", "completed")
    assert (result.payload["text"], result.context_id) == ("hello", "talk")
    headers = {"Authorization": f"Bearer {token}"}
    task = harness.rpc("GetTask", {"id": result.task_id}, headers=headers)["result"]
    assert result.document == task["artifacts"][0]["parts"][0]["data"]
    assert result.receipt == task["metadata"]["dd.receipt"]


def test_a_rejected_run_is_a_result_with_a_problem(client):
    result = client.call("barred", HELLO)
    assert (result.state, result.problem.slug) == ("rejected", "agent-not-permitted")


def test_an_idempotency_key_returns_the_same_run_for_the_same_input_only(client):
    first = client.call("echo", HELLO, idempotency_key="k")
    same = {"schema_class": "Question", "text": "hello"}
    assert client.call("echo", same, idempotency_key="k") == first
    assert refusal(client.call, "echo", HOLD, idempotency_key="k").slug == "idempotency-conflict"


def test_a_background_call_is_waited_for(client):
    pending = client.call("echo", HOLD, background=True)
    assert isinstance(pending, Pending)
    with pytest.raises(TimeoutError, match=pending.task_id):
        client.wait(pending, timeout=0.05)
    RELEASE.set()
    result = client.wait(pending, timeout=60)
    assert (result.invocation_id, result.payload["text"]) == (pending.invocation_id, "hold")
    assert client.wait(pending.task_id) == result


def test_a_running_call_is_cancelled(client):
    result = client.cancel(client.call("echo", HOLD, background=True))
    assert (result.state, result.problem.slug) == ("canceled", "run-cancelled")


def test_a_paused_task_is_answered(client):
    asked = client.call("echo", Question(text="which?"))
    assert (asked.outcome.status, asked.state) == ("suspended", "input-required")
    answered = client.call("echo", HELLO, task_id=asked.task_id)
    assert (answered.task_id, answered.state) == (asked.task_id, "completed")
    assert answered.invocation_id != asked.invocation_id


def test_waiting_outlasts_a_restart_and_ends_with_the_review(tmp_path):
    profile, port = {"actions_requiring_approval": ["advise"]}, free_port()
    with serving(lambda url: dd_sdk.asgi_app(echo)) as url:
        harness = Deployment(tmp_path, {"echo": url}, profile=profile).start(port=port)
        try:
            with Client(harness.url) as client:
                interim = client.call("echo", HELLO)
                assert (interim.state, interim.outcome.final) == ("auth-required", False)
                with pytest.raises(TimeoutError, match="waits for a steward"):
                    client.wait(interim, timeout=0.05)
                harness.stop()

                def restart():
                    harness.start(port=port).rpc("CancelTask", {"id": interim.task_id})

                (thread := threading.Thread(target=restart)).start()
                try:
                    assert client.wait(interim, timeout=90).problem.slug == "run-cancelled"
                finally:
                    thread.join()
        finally:
            harness.stop()


def test_refusals_carry_their_slug_and_status(connect, client, harness):
    def said(error):
        return error.slug, error.status, error.retryable, error.retry_after_s

    anonymous, long = connect(harness.url), Question(text="x" * 5000)
    assert said(refusal(anonymous.call, "echo", HELLO)) == ("unauthenticated", 401, False, None)
    assert said(refusal(client.call, "echo", long)) == ("too-large", 413, False, None)
    assert said(refusal(client.call, "nobody", HELLO)) == ("unknown-agent", 200, False, None)
    assert said(refusal(client.wait, "no-such-task")) == ("task-not-found", 200, False, None)
    client.call("echo", HOLD, background=True)
    assert said(refusal(client.call, "echo", HELLO)) == ("too-many-requests", 429, True, 1)


@pytest.mark.parametrize("value", [float("nan"), 2**53, "\ud800", b"bytes"])
def test_input_that_json_would_change_is_refused(client, value):
    document = {"schema_class": "Question", "text": "hello", "extra": value}
    assert refusal(client.call, "echo", document).slug == "invalid-params"


def test_a_harness_that_is_absent_or_late_is_told_apart(connect, harness, token):
    absent = refusal(connect(f"http://127.0.0.1:{free_port()}").call, "echo", HELLO)
    late = refusal(connect(harness.url, token, timeout=0.3).call, "echo", HOLD)
    assert (absent.slug, late.slug) == ("unreachable", "no-reply")
    assert absent.retryable and "may have acted" in str(late)


@pytest.mark.parametrize(
    ("status", "body"), [(502, "<html>"), (200, "[]"), (200, '{"result": {}}'), (404, "null")]
)
def test_a_reply_from_something_else_is_named_as_such(connect, status, body):
    transport = httpx.MockTransport(lambda request: httpx.Response(status, text=body))
    error = refusal(connect("http://127.0.0.1", transport=transport).call, "echo", HELLO)
    assert (error.slug, error.status, error.retryable) == ("unexpected-reply", status, False)
    assert error.effect == ("unknown" if status == 502 else None)
    client = connect("http://127.0.0.1", transport=transport)
    keyed = refusal(lambda: client.call("echo", HELLO, idempotency_key="k"))
    assert keyed.retryable == (status == 502)


@pytest.mark.parametrize("url", ["127.0.0.1:8100", "", "http://", "http://a:b@127.0.0.1"])
def test_a_malformed_url_is_refused_at_once(url):
    assert refusal(Client, url).slug == "invalid-url"


@pytest.mark.parametrize("ending", ["/", "/a2a"])
def test_a_url_and_token_work_as_people_paste_them(connect, harness, token, ending):
    assert connect(harness.url + ending, f"{token}\r\n").call("echo", HELLO).state == "completed"


def test_a_broken_token_is_not_quoted(connect, harness):
    error = refusal(connect(harness.url, "secret\nsecret").call, "echo", HELLO)
    assert error.slug == "unauthenticated" and "secret" not in str(error)


def test_a_token_source_is_asked_for_each_request(connect, harness, idp):
    client = connect(harness.url, map(idp.token, ["ada", "bob"]).__next__)
    assert [client.call("echo", HELLO).acting_for.name for _ in "ab"] == ["ada", "bob"]


async def test_an_async_token_source_serves_concurrent_calls(harness, idp):
    names = iter("abcde")

    async def source():
        return idp.token(next(names))

    async with AsyncClient(harness.url, source) as client:
        results = await asyncio.gather(*(client.call("echo", HELLO) for _ in range(5)))
    assert [result.acting_for.name for result in results] == list("abcde")


def test_the_manuals_first_example_runs(harness, token, monkeypatch, capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/calling.md").read_text(), re.S)[1]
    monkeypatch.setenv("DD_TOKEN", token)
    exec(example.replace("http://127.0.0.1:8100", harness.url), {})
    assert capsys.readouterr().out.startswith("succeeded {")


def test_the_manuals_http_request_is_answered(harness, idp):
    body = re.search(r"-d '(.*?)'", (ROOT / "docs/calling.md").read_text(), re.S)[1]
    headers = {"Content-Type": "application/json", "A2A-Version": "1.0", **idp.headers("reader")}
    reply = httpx.post(f"{harness.url}/a2a", content=body, headers=headers, timeout=60).json()
    assert reply["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
