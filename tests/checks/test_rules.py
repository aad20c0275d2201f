"""The profile's rules, budgets and denial circuit, and apps that act for their users."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from support.accounts import MIT, REF, account, ask, citing, rules, say, the_input
from support.parts import make_conductor

from dd_harness import HarnessError, Principal, Refused, Request
from dd_harness.base import clock
from dd_harness.conductor import opening
from dd_harness.domain.profile import Profile
from dd_harness.ledger import listing
from dd_harness.ledger.erasure import Erasure, erase
from dd_harness.testing import PERMISSIVE, ScriptedAgent

ADA = Principal("ada", "Ada", tenant="north")
BOB = Principal("bob", "Bob", tenant="north")
CY = Principal("cy", "Cy", tenant="south")
PORTAL = Principal("portal", "Portal", "service", "authenticated", "north", frozenset({"steward"}))
KIOSK = replace(PORTAL, id="kiosk", roles=frozenset())
AUDITOR = Principal("auditor", "Auditor", tenant="north", roles=frozenset({"auditor"}))


def rule(when, then="deny", id="r", **more):
    return {"id": id, "when": when, "then": then, "reason": f"Because of {id}.", **more}


NO_SECRETS = rule("input.message_text == 'no'")


def echoing(name="agent"):
    """Its payload repeats the input's fields."""

    def answer(call):
        given = dict(call.message["parts"][0]["data"]["input"])
        del given["schema_class"]
        return account([the_input(call)], **given)

    return ScriptedAgent(name, answer, grounding_mode="input_only")


def asking(agent="agent", **fields):
    return Request(agent, {"schema_class": "Question", **fields})


def governed(runs, *agents, **profile):
    agents = agents or [ScriptedAgent("agent", "done")]
    return make_conductor(runs, *agents, profile={**PERMISSIVE, **profile})


def outcome(run):
    return run.envelope.problem.slug if run.envelope.problem else run.envelope.outcome.status


async def outcomes(conductor, texts, who=ADA, **more):
    return [outcome(await conductor.invoke(say(text, **more), who)) for text in texts]


def for_user(user):
    return {"message": {"metadata": {"dd.on_behalf_of": user}}}


async def test_the_first_rule_that_holds_decides_and_gives_its_reason(tmp_path):
    ordered = [
        rule("true", id="elsewhere", agents=["other"]),
        rule("'steward' in principal.roles", "allow", "stewards"),
        rule("input.gb > 100", "deny", "huge", instead="split it"),
        rule("input.gb > 10 && action_class == 'advise' && agent == 'agent'", "refer", "large"),
    ]
    agent = echoing()
    async with governed(tmp_path, agent, rules=ordered, roles={"steward": ["bob"]}) as conductor:
        small, large, huge = [await conductor.invoke(asking(gb=gb), ADA) for gb in (1, 50, 500)]
        assert len(agent.calls) == 1
        stewards = await conductor.invoke(asking(gb=500), BOB)
    assert outcome(small) == outcome(stewards) == "succeeded"
    assert (large.state, large.envelope.outcome.statement) == ("waiting", "Because of large.")
    assert huge.state == "rejected"
    assert "Because of huge." in huge.document["problem"]["detail"]
    assert huge.document["problem"]["instead"] == "split it"
    assert "terminal_basis" not in huge.document["problem"]
    assert [noted["rule"] for noted in stewards.document["checks"]["rules"]] == ["stewards"]


async def test_a_rule_that_allows_does_not_lift_an_action_s_need_for_approval(tmp_path):
    profile = {"rules": [rule("true", "allow")], "actions_requiring_approval": ["advise"]}
    async with governed(tmp_path, **profile) as conductor:
        assert await outcomes(conductor, ["x"]) == ["referred"]


@pytest.mark.parametrize(("then", "stopped"), [("deny", "policy-denied"), ("refer", "referred")])
async def test_a_result_that_a_rule_stops_is_not_released(tmp_path, then, stopped):
    embargo = rule("payload.months > 24", then, on="result")
    async with governed(tmp_path, echoing(), rules=[embargo]) as conductor:
        short, long = [await conductor.invoke(asking(months=m)) for m in (24, 36)]
    assert (outcome(short), short.envelope.payload["months"]) == ("succeeded", 24)
    assert (outcome(long), long.envelope.payload) == (stopped, None)


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("payload.months > 24", "abstained"),
        ("payload.months > 24 || outcome.status == 'abstained'", "policy-denied"),
    ],
)
async def test_an_abstention_has_no_payload_for_a_rule_to_miss(tmp_path, when, expected):
    abstains = {"result": {"outcome": {"status": "abstained", "statement": "No."}}, "spans": []}
    agent = ScriptedAgent("agent", abstains, grounding_mode="input_only")
    async with governed(tmp_path, agent, rules=[rule(when, on="result")]) as conductor:
        assert outcome(await conductor.invoke(ask())) == expected


@pytest.mark.parametrize("then", ["allow", "refer", "deny"])
async def test_a_rule_that_cannot_be_evaluated_denies_and_quotes_no_value(tmp_path, then):
    conditions = [
        "input.absent > 1",
        "input.absent > 1 || false",
        "input.absent > 1 && true",
        "!(input.absent > 1)",
        "input.text > 1",
        "input.nothing > 1",
        "input.text",
        "input.files[5].gb > 1",
        "input.files.exists(f, f.gb > 5)",
        "input.files.all(f, f.gb < 5)",
        "input.files[0][input.text] == 1",
        "1 / (input.n - 30) > 0",
        "input.text.matches('(')",
        "input.n.trim() == ''",
        "now.getHours(input.text) > 0",
    ]
    agents = [echoing(f"a{n}") for n in range(len(conditions))]
    listed = [rule(when, then, f"r{n}", agents=[f"a{n}"]) for n, when in enumerate(conditions)]
    fields = {"text": "Secret", "nothing": None, "n": 30, "files": [{"gb": 1}, {}]}
    async with governed(tmp_path, *agents, rules=[*listed, rule("true", "allow")]) as conductor:
        for agent, when in zip(agents, conditions, strict=True):
            run = await conductor.invoke(asking(agent.name, **fields))
            assert "could not be evaluated" in run.document["problem"]["detail"], when
            assert (outcome(run), agent.calls) == ("policy-denied", [])
            assert "Secret" not in str(run.document)


@pytest.mark.parametrize(
    ("when", "holds"),
    [
        ("input.absent > 1 && false", False),  # whatever the missing fact is
        ("input.absent > 1 || true", True),
        ("has(input.absent) && input.absent > 1", False),
        ("input.a + 1 == 31 && input.b + 1 == 31 && input.a / 4 == input.b / 4", True),
        ("double(input.b) * 1.5 == 45.0 && input.half > 0 && input.half < 1", True),
        ("input.text.trim().lowerAscii() == 'a (b'", True),
        ("size(input) == 5 && 'a' in input && input['b'] == 30 && input.a == 30", True),
        ("input.text != '.all(x, (' // input.l.map(y,\n && r'\\' != ''", True),
        ("timestamp('2026-07-01T22:30:00Z').getDayOfWeek('Europe/Berlin') == 4", True),
        ("timestamp('2026-07-01T22:30:00Z').getDayOfWeek() == 3", True),
        ("now > timestamp('2020-01-01T00:00:00Z') && principal.tenant == 'north'", True),
    ],
)
async def test_conditions_mean_what_they_say(tmp_path, when, holds):
    async with governed(tmp_path, echoing(), rules=[rule(when, "refer")]) as conductor:
        run = await conductor.invoke(asking(a=30, b=30.0, half=0.5, text=" A (B "), ADA)
    assert outcome(run) == ("referred" if holds else "succeeded")


@pytest.mark.parametrize(
    ("when", "length", "cause"),
    [
        ("input.n > 1", 50_000, None),
        ("input.l.exists(x, x < 0)", 9999, None),
        ("input.l.exists(x, x < 0)", 10_000, "10,000 turns"),
        ("input.l.all(x, input.l.all(y, true)) || true", 100, "10,000 turns"),
        ("-1 in input.l", 15_000, None),
        ("input.l.exists(x, x < 0)", 50_000, "over 20,000 values"),
        ("input.l.filter(x, x < 0).size() > 0", 1000, None),
        ("input.l.exists(x, string(x).matches('^a'))", 500, None),
        ("input.l.exists(x, string(x).matches('^a'))", 501, "4,000,000 steps"),
        ("input.l.map(x, x).size() < 0", 15_000, "4,000,000 steps"),
        ("input.l.exists(x, -x - 1 in input.l)", 15_000, "4,000,000 steps"),
        ("input.l.all(x, input.l.all(y, input.l.all(z, true)))", 1000, "4,000,000 steps"),
    ],
)
async def test_a_rule_s_work_is_bounded_before_it_begins(tmp_path, when, length, cause):
    agent = ScriptedAgent("agent", lambda c: account([the_input(c)]), grounding_mode="input_only")
    async with governed(tmp_path, agent, rules=[rule(when)]) as conductor:
        run = await conductor.invoke(asking(n=1, l=list(range(length))))
    assert cause in run.envelope.problem.detail if cause else outcome(run) == "succeeded"


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ("input.a >", "not CEL"),
        ("inputs.a > 1", "'inputs'"),
        ("payload.a > 1", "'payload'"),
        ("input.a.startswith('x')", "did you mean 'startsWith'"),
        ("'admin' in principal.role", "no 'role'"),
        ("input.l.all(input, input > 1)", "hides the variable"),
        ("(" * 500 + "true" + ")" * 500, "nest deeper"),
        ("1 * " * 40 + "1 > 0", "group a long chain"),
        ("true || " * 600 + "true", "at most 4096"),
    ],
)
def test_a_wrong_condition_is_refused_at_start_up_with_its_line(tmp_path, when, cause):
    path = tmp_path / "profile.yaml"
    lines = f'- id: r\n  then: deny\n  reason: No.\n  when: "{when}"\n'
    path.write_text(f"profile_id: p\nversion: 1\nrules:\n{lines}")
    with pytest.raises(HarnessError, match=rf"profile.yaml:7: .*{cause}"):
        Profile.load(path)


async def test_an_accent_matches_however_it_is_composed(tmp_path):
    spelt = "caf\u00e9", "cafe\u0301"
    for n, word in enumerate(spelt):
        async with governed(
            tmp_path / str(n), rules=[rule(f"input.message_text == '{word}'")]
        ) as c:
            assert await outcomes(c, spelt) == ["policy-denied"] * 2


async def test_an_observed_rule_records_what_it_would_have_done(tmp_path):
    watched = [
        rule("true", "allow", "lenient", mode="observe"),
        rule("input.absent", id="broken", mode="observe"),
        rule("true", "refer", "late", mode="observe", on="result"),
        NO_SECRETS,
    ]
    async with governed(tmp_path, rules=watched) as conductor:
        run = await conductor.invoke(say("yes"))
        assert await outcomes(conductor, ["no"]) == ["policy-denied"]
    noted = [(n["rule"], n["mode"], n["decision"]) for n in run.document["checks"]["rules"]]
    assert outcome(run) == "succeeded"
    assert noted == [
        ("lenient", "observe", "allow"),
        ("broken", "observe", "deny"),
        ("late", "observe", "refer"),
    ]


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ({"since": "2020-01-01", "until": "2999-01-01T00:00:00+02:00"}, "succeeded"),
        ({"since": "2999-01-01"}, "policy-denied"),
        ({"until": "2020-01-01"}, "policy-denied"),
    ],
)
async def test_a_profile_permits_nothing_outside_its_window(tmp_path, window, expected):
    async with governed(tmp_path, effective=window) as conductor:
        assert await outcomes(conductor, ["x"]) == [expected]


async def test_a_role_goes_when_the_profile_that_gave_it_does():
    giving = Profile.model_validate({**PERMISSIVE, "roles": {"admin": ["auditor"]}})
    stored = giving.with_roles(AUDITOR).stored()
    assert stored["roles"] == ["admin", "auditor"]
    later = Profile.model_validate(PERMISSIVE).with_roles(Principal.restored(stored))
    assert later.roles == {"auditor"}


@pytest.mark.parametrize(
    ("per", "afterwards"),
    [("principal", [False, True, True]), ("tenant", [False, False, True]), ("agent", [False] * 3)],
)
async def test_a_budget_of_calls_holds_under_concurrency_and_restarts(tmp_path, per, afterwards):
    budgets = [{"per": per, "window": "month", "calls": 5, "agents": ["agent"]}]
    agents = ScriptedAgent("agent", [0.01, "done"]), ScriptedAgent("free", "done")
    async with governed(tmp_path, *agents, budgets=budgets) as conductor:
        runs = await asyncio.gather(*(conductor.invoke(say("x"), ADA) for _ in range(20)))
    assert sorted(map(outcome, runs)) == ["budget-exceeded"] * 15 + ["succeeded"] * 5
    assert len(agents[0].calls) == 5
    for index in tmp_path.rglob("*.sqlite*"):
        index.unlink()
    async with governed(tmp_path, *agents, budgets=budgets) as conductor:
        later = [await outcomes(conductor, "x", who) == ["succeeded"] for who in (ADA, BOB, CY)]
        assert await outcomes(conductor, "x", agent="free") == ["succeeded"]
    assert later == afterwards


async def test_a_budget_counts_calls_that_go_on_and_begins_anew_each_window(tmp_path, monkeypatch):
    moment = datetime(2030, 1, 31, 23, 59, 59, tzinfo=UTC)
    monkeypatch.setattr(opening, "now", lambda: moment)
    profile = {
        "rules": [NO_SECRETS],
        "budgets": [{"per": "principal", "window": "day", "calls": 1}],
    }
    async with governed(tmp_path, **profile) as conductor:
        first = await outcomes(conductor, ["no", "x", "x"])
        moment += timedelta(seconds=1)
        second = await outcomes(conductor, ["x", "x"])
    assert first == ["policy-denied", "succeeded", "budget-exceeded"]
    assert second == ["succeeded", "budget-exceeded"]


async def test_one_denial_has_no_safe_continuation_and_leaves_the_circuit_closed(tmp_path):
    async with governed(tmp_path, rules=[NO_SECRETS]) as conductor:
        denied = await conductor.invoke(say("no"), ADA)
        assert await outcomes(conductor, ["yes"]) == ["succeeded"]
    assert denied.document["problem"]["terminal_basis"] == "no_safe_continuation"


async def test_three_denials_in_a_row_stop_that_caller_at_that_agent(tmp_path):
    agents = ScriptedAgent("agent", "done"), ScriptedAgent("other", "done")
    async with governed(tmp_path, *agents, rules=[NO_SECRETS]) as conductor:
        assert (await outcomes(conductor, ["no", "no", "x", "no", "no", "x"]))[-1] == "succeeded"
        assert await outcomes(conductor, ["no"] * 3) == ["policy-denied"] * 3
    async with governed(tmp_path, *agents, rules=[NO_SECRETS]) as conductor:
        stopped = await conductor.invoke(say("x"), ADA)
        assert await outcomes(conductor, "x", BOB) == ["succeeded"]
        assert await outcomes(conductor, "x", agent="other") == ["succeeded"]
    assert outcome(stopped) == "circuit-open"
    assert stopped.document["problem"]["terminal_basis"] == "denial_circuit"


@pytest.mark.parametrize(("between", "expected"), [(32, "circuit-open"), (33, "succeeded")])
async def test_ten_denials_in_the_last_fifty_decisions_open_it(tmp_path, between, expected):
    async with governed(tmp_path, rules=[NO_SECRETS]) as conductor:
        texts = [*["no", "x"] * 8, "no", *["x"] * between, "no", "x"]
        *before, last = await outcomes(conductor, texts)
    assert "circuit-open" not in before
    assert last == expected


async def test_malformed_requests_neither_count_nor_break_a_row(tmp_path):
    async with governed(tmp_path, rules=[NO_SECRETS]) as conductor:
        assert await outcomes(conductor, [7] * 4 + ["x"]) == ["input-not-accepted"] * 4 + [
            "succeeded"
        ]
        ends = await outcomes(conductor, ["no", "no", *[7] * 210, "no", "x"])
    assert ends[-2:] == ["policy-denied", "circuit-open"]


async def test_the_circuit_cools_down_and_then_counts_afresh(tmp_path):
    async with governed(tmp_path, rules=[NO_SECRETS], denial_circuit={"cool_down_s": 0.3}) as c:
        denied = await asyncio.gather(*(c.invoke(say("no"), ADA) for _ in range(6)))
        assert "policy-denied" in map(outcome, denied)
        ((_, trip),) = await c.parts.store.scan("circuit")
        async with asyncio.timeout(30):
            while await outcomes(c, ["no"]) == ["circuit-open"]:
                await asyncio.sleep(0.02)
        assert clock.stamp() >= trip.facts["until"]
        assert await outcomes(c, ["no", "x"]) == ["policy-denied", "succeeded"]


@pytest.mark.parametrize(
    ("options", "fourth"), [({}, "succeeded"), ({"enabled": True}, "circuit-open")]
)
async def test_callers_who_share_a_principal_do_not_stop_each_other(tmp_path, options, fourth):
    async with governed(tmp_path, rules=[NO_SECRETS], denial_circuit=options) as conductor:
        ends = [outcome(await conductor.invoke(say(text))) for text in ("no", "no", "no", "yes")]
    assert ends == ["policy-denied"] * 3 + [fourth]


async def test_the_circuit_can_be_switched_off(tmp_path):
    async with governed(tmp_path, rules=[NO_SECRETS], denial_circuit={"enabled": False}) as c:
        assert (await outcomes(c, ["no"] * 5 + ["x"]))[-1] == "succeeded"


async def test_an_app_s_user_is_asserted_has_no_roles_and_owns_the_run(tmp_path):
    profile = {
        "apps": ["portal", "kiosk"],
        "roles": {"auditor": ["ada"]},
        "rules": [rule("principal.app == 'portal' && size(principal.roles) == 0", "allow")],
    }
    async with governed(tmp_path, **profile) as conductor:
        run = await conductor.invoke(say("x", **for_user({"id": "ada", "name": "Ada L"})), PORTAL)
        user = conductor.parts.snapshot.profile.end_user
        assert await conductor.read(run.id, user(PORTAL, "ada"))
        for stranger in (user(PORTAL, "bob"), user(KIOSK, "ada"), KIOSK, BOB):
            assert await conductor.read(run.id, stranger) is None
        with pytest.raises(Refused, match="act for others"):
            await conductor.invoke(say("x", **for_user("ada")), BOB)
        for wrong in ("", " ", 7, "x" * 257, {"name": "Ada"}, ["ada"]):
            with pytest.raises(Refused, match="1 to 256"):
                await conductor.invoke(say("x", **for_user(wrong)), PORTAL)
    named = run.document["acting_for"]
    assert (named["principal_id"], named["name"], named["assurance"]) == (
        "ada",
        "Ada L",
        "asserted",
    )
    assert (named["via"]["principal_id"], named["via"]["assurance"]) == ("portal", "authenticated")
    assert run.document["checks"]["rules"][0]["decision"] == "allow"


@pytest.mark.parametrize(
    ("texts", "stopped"), [(["x"], "budget-exceeded"), (["no"] * 3, "circuit-open")]
)
async def test_budgets_and_the_circuit_follow_the_user_within_the_app(tmp_path, texts, stopped):
    budgets = [{"per": "principal", "window": "month", "calls": 1}]
    async with governed(
        tmp_path, apps=["portal", "kiosk"], budgets=budgets, rules=[NO_SECRETS]
    ) as c:
        assert (await outcomes(c, [*texts, "x"], PORTAL, **for_user("ada")))[-1] == stopped
        others = [(PORTAL, for_user("bob")), (KIOSK, for_user("ada")), (PORTAL, {}), (ADA, {})]
        for who, named in others:
            assert await outcomes(c, "x", who, **named) == ["succeeded"]


async def test_an_app_s_user_is_found_and_erased_by_the_two_ids(tmp_path):
    async with governed(tmp_path, apps=["portal", "kiosk"]) as conductor:
        theirs = await conductor.invoke(say("x", **for_user("ada")), PORTAL)
        await conductor.invoke(say("x", **for_user("ada")), KIOSK)
        await conductor.invoke(say("x"), ADA)
        store, search = conductor.parts.store, listing.Search(principal="ada", app="portal")
        assert [
            r["invocation_id"] for r in (await listing.page(store, AUDITOR, search))["items"]
        ] == [theirs.id]
        assert (await listing.page(store, ADA, search))["items"] == []
        wanted = Erasure(principal="ada", app="portal", reason="Asked for.")
        assert (await erase(store, tmp_path, wanted, AUDITOR)).runs == [theirs.id]
        with pytest.raises(Refused, match="give both"):
            await erase(store, tmp_path, Erasure(before="2999-01-01", app="x", reason="r"), AUDITOR)


async def test_an_evaluation_s_runs_spend_no_budget_and_are_not_in_the_operator_s_list(tmp_path):
    budgets = [{"per": "agent", "window": "month", "calls": 1}]
    async with governed(tmp_path, budgets=budgets) as conductor:
        assert await outcomes(conductor, "xx", replace(ADA, evaluation="e")) == ["succeeded"] * 2
        real = await conductor.invoke(say("x"), ADA)
        listed = (await listing.page(conductor.parts.store, None, listing.Search()))["items"]
    assert [(run["invocation_id"], run["status"]) for run in listed] == [(real.id, "succeeded")]


async def test_a_source_of_another_tenant_is_as_if_it_were_not_pinned(tmp_path):
    async def cited(name, sources):
        agent = ScriptedAgent("agent", citing(MIT), grounding_mode="retrieval")
        async with make_conductor(tmp_path / name, agent, sources=sources) as conductor:
            return [await conductor.invoke(ask(), who) for who in (ADA, CY)]

    own, foreign = await cited("a", {REF: {"records": [MIT], "tenants": ["north"]}})
    _, unpinned = await cited("b", {})
    assert (outcome(own), rules(foreign)) == ("succeeded", {"S3"})
    assert foreign.document["checks"] == unpinned.document["checks"]
