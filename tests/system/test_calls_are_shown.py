"""The commands, the crate and the trace show an unchanged agent's tool calls and model calls."""

import json
import re
from decimal import Decimal

import pytest
from ledger.test_provenance import validate  # noqa: F401
from rocrate.rocrate import ROCrate
from support.helpdesk import PRICE, RETENTION, TIDY, helpdesk
from support.processes import eventually
from transport.test_trace_export import Collector, about

from dd_agents.library import POLICIES
from dd_agents.stand_in import FALSEHOOD

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:rdflib")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("helpdesk")
    with (
        Collector().serving() as collector,
        helpdesk(folder, price=PRICE, **collector.variables) as site,
    ):
        site.collector, site.read, site.tidied = collector, site.ask(RETENTION), site.ask(TIDY)
        yield site


@pytest.fixture
def says(cli, site):
    return lambda *arguments: cli(*arguments, "--config", site.config).out


def labels(output):
    return re.findall(r"^\S+", output, re.M)


def test_call_shows_each_call_the_cost_and_each_sentence_beside_its_passage(says):
    output = says("call", "helpdesk", "--text", RETENTION)
    assert labels(output)[:5] == ["model", "tool", "model", "usage", "succeeded"]
    assert labels(output)[5:] == ["answer", "read", "run"]
    assert output.count("; tied by the agent's only run") == 3
    taken, given, cost = re.search(r"calls: (\d+) tokens in, (\d+) out, (\S+) EUR", output).groups()
    assert Decimal(cost) == Decimal(int(taken) + 2 * int(given)) / 1000
    true, false = re.split(r"\n +unsupported +", output.partition("\nread")[0])
    assert re.search(f"unchecked +{POLICIES['retention']}", true)
    assert false.startswith(FALSEHOOD) and f'compared with "{POLICIES["retention"]}"' in false


def test_call_says_when_there_was_no_evidence(says):
    assert "the run had no evidence" in says("call", "helpdesk", "--text", "Hello")


def test_runs_show_has_the_arguments_with_or_without_a_server(cli, says, site):
    run = site.read["invocation_id"]
    output = says("runs", "show", run)
    assert 'library.search_policies {"query":"retention"}: made' in output
    assert "the result of library.search_policies, witnessed" in output
    assert re.search(f"unsupported +{FALSEHOOD}", output)
    assert cli("runs", "show", run, "--url", site.url).out == output


def test_a_waiting_call_is_named_and_its_review_shows_what_led_to_it(says, site):
    [review] = site.tidied["awaits"]
    assert f"review     {review}" in says("call", "helpdesk", "--text", TIDY)
    assert "left for a steward, in run" in says("runs", "show", site.tidied["invocation_id"])
    output = says("review", "show", review)
    assert re.search(r"^tool +library.delete_dataset \w{64}\ncalled by +helpdesk$", output, re.M)
    arguments, led_by = re.search(r"\narguments(.*)\nled by(.*)", output, re.S).groups()
    assert json.loads(arguments) == {"dataset": "ds-2"}
    assert TIDY in led_by and site.tidied["invocation_id"] in led_by


def test_check_advises_traced_only_once_the_calls_carry_their_handle(says, site):
    assert re.search(r"✓ key of helpdesk .* one run at a time$", says("check"), re.M)
    site.passes_on("tracestate")
    site.ask(RETENTION)
    assert re.search(r"! key of helpdesk .*`traced: true`.* lifts the limit$", says("check"), re.M)
    site.passes_on()
    site.ask(RETENTION)
    assert "lifts the limit" not in says("check")


def test_the_crate_has_each_call_and_is_valid(says, site, validate, tmp_path):  # noqa: F811
    says("crate", site.read["invocation_id"], "--out", tmp_path / "read")
    says("crate", site.tidied["invocation_id"], "--out", tmp_path / "tidied")
    assert validate(tmp_path / "read") == []
    crate = ROCrate(tmp_path / "read")
    [run], calls = crate.get_by_type("CreateAction"), crate.get_by_type("ActivateAction")
    names = [call["instrument"]["name"] for call in calls]
    assert names == ["gemma", "library.search_policies", "gemma"]
    assert all(call["isPartOf"] == run and "only run" in call["description"] for call in calls)
    assert calls[1]["result"] in run["object"]
    assert calls[1]["result"]["sha256"] == site.read["evidence"][0]["content_hash"]
    whole, *parts = (Decimal(one["resourceUsage"][2]["value"]) for one in (run, *calls[::2]))
    assert whole == sum(parts) > 0
    waiting = ROCrate(tmp_path / "tidied").get_by_type("ActivateAction")[1]
    assert waiting["actionStatus"].endswith("/PotentialActionStatus")
    assert [waiting["identifier"]] == site.tidied["awaits"]


def test_the_trace_has_each_call_once_and_none_of_its_content(site):
    def exported():
        spans = site.collector.spans(site.read["telemetry"]["trace_id"])
        return any(span.name == "invoke_agent helpdesk" for span in spans) and spans

    spans = eventually(exported)
    named = {span.name: about(span) for span in spans}
    operations = sorted(filter(None, (about(s).get("gen_ai.operation.name") for s in spans)))
    assert operations == ["chat", "chat", "execute_tool", "invoke_agent"]
    call, own = (named[f"{how} library.search_policies"] for how in ("execute_tool", "tools/call"))
    assert [call["dd.invocation_id"]] == [own["dd.invocation_id"]] == site.read["children"]
    assert call["dd.tied_by"] == named["chat gemma3"]["dd.tied_by"] == "only-run"
    assert named["chat gemma3"]["dd.cost.currency"] == "EUR"
    assert "retention" not in str(spans)
