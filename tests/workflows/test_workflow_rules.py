"""The pure parts of workflows: pools, votes and routes."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dd_harness.workflows import engine, pools, routing
from dd_harness.workflows.pools import Pull, Weights

SHARES = st.floats(0, 1)


@given(st.booleans(), SHARES, st.none() | st.floats(0, 1e6), st.none() | st.integers(0), SHARES)
def test_rewards_lie_in_0_to_1_and_confidence_never_raises_one(right, said, taken, tokens, risk):
    with_it, without = (
        pools.reward(
            Pull("a", pools.quality(right, confidence), taken, tokens, None, risk), Weights()
        )
        for confidence in (said, None)
    )
    assert 0 <= with_it <= without <= 1


def test_a_reward_is_the_scaled_utility():
    pull = Pull("a", 1, latency_s=15, tokens=1000, risk=0.5)
    assert pools.reward(pull, Weights()) == pytest.approx((1 - 0.05 - 0.05 - 0.1 + 0.5) / 1.5)


@pytest.mark.parametrize(
    ("known", "chosen"),
    [
        ({}, "b"),
        ({"b": [5, 1.0]}, "a"),
        ({"a": [5, 0.5], "b": [5, 0.5]}, "b"),
        ({"a": [1, 0.6], "b": [99, 0.9]}, "a"),
        ({"a": [30, 0.6], "b": [70, 0.9]}, "b"),
    ],
)
def test_ucb1_tries_everyone_then_weighs_mean_and_doubt_and_breaks_ties_by_order(known, chosen):
    assert pools.choose(["b", "a"], known, Weights()) == chosen


def ballots(*cast):
    return [engine.Ballot(str(n), Decimal(w), list(r)) for n, (w, r) in enumerate(cast)]


@pytest.mark.parametrize(
    ("method", "cast", "choice", "undecided"),
    [
        ("majority", [(3, "x"), (1, "y"), (1, "y")], "x", None),
        ("majority", [("0.1", "x"), ("0.2", "x"), ("0.3", "y")], None, "tie"),
        ("majority", [(2, "x"), (1, "y"), (1, "z")], None, "majority"),
        ("majority", [(9, "x")], None, "quorum"),
        ("majority", [(1, [1]), (1, [1.0]), (1, [True])], 1, None),
        ("borda", [(3, "xyz"), (2, "yzx"), (1, "zyx")], "y", None),
        ("borda", [(1, "xy"), (1, "yx")], None, "tie"),
        ("borda", [(1, "x"), (1, "yxz")], "x", None),
    ],
)
def test_ballots_are_counted(method, cast, choice, undecided):
    count = engine.count_ballots(ballots(*cast), method, quorum=2)
    assert (count.choice, count.undecided) == (choice, undecided)


@pytest.mark.parametrize("said", [None, "x", [], ["x", "x"]])
def test_a_borda_ballot_that_is_no_ranking_is_spoilt(said):
    assert engine.ranking_of(said, "borda") is None


@pytest.mark.parametrize(
    ("goal", "chosen"),
    [("WHICH LICENSE?", "licence"), ("データを削除したい", "delete"), ("", None), ("zzz", None)],
)
def test_routing_bears_spelling_and_scripts_without_spaces(goal, chosen):
    router = routing.Router({"licence": ["Which licence fits?"], "delete": ["データを削除する"]})
    assert routing.chosen(router.shares(goal), routing.THRESHOLD) == chosen


def test_a_lone_candidate_or_a_tie_does_not_win_by_default():
    assert routing.chosen(routing.Router({"only": ["delete it"]}).shares("sunny"), 0.5) is None
    assert routing.chosen(routing.Router({"a": ["same"], "b": ["same"]}).shares("same"), 0) is None
