"""A pool against simpler ways to choose, among agents of known quality and cost.

    python benchmarks/pools.py [--rounds N] [--seeds N] [--live]

The best agent gets worse halfway. Regret is the expected reward lost against always asking
whoever is best at the time. `--live` takes the pool's choices from runs of a real workflow.
Exits 1 unless the pool has under half the regret of random and round-robin, and moves away.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
from collections import deque

from pydantic import BaseModel

from dd_harness import Request
from dd_harness.testing import make_conductor
from dd_harness.workflows import pools
from dd_harness.workflows.agent import Workflow
from dd_sdk import Grounded, Run, agent

AGENTS = {  # the chance of a right answer before and after halfway, and the price of a call
    "cheap": (0.50, 0.50, 0.001),
    "fading": (0.92, 0.35, 0.004),
    "steady": (0.80, 0.80, 0.004),
    "dear": (0.85, 0.85, 0.020),
}
NAMES = list(AGENTS)
WEIGHTS = pools.Weights(full_cost=0.02)


def pull(name, quality):
    return pools.Pull(name, quality, latency_s=0, cost=AGENTS[name][2])


def chance(name, turn, rounds):
    return AGENTS[name][2 * turn >= rounds]


def expected(name, turn, rounds):
    return pools.reward(pull(name, chance(name, turn, rounds)), WEIGHTS)


def simulated(rounds, dice):
    recent, chosen = deque(maxlen=WEIGHTS.window), []
    for turn in range(rounds):
        name = pools.choose(NAMES, pools.standings(recent, WEIGHTS), WEIGHTS)
        recent.append(pull(name, float(dice.random() < chance(name, turn, rounds))))
        chosen.append(name)
    return chosen


class Turn(BaseModel):
    number: int


class Guess(Grounded):
    right: bool
    confidence: float = 1.0


async def live(rounds, dice):
    chosen = []

    def member(name):
        @agent(name, grounding_mode="none")
        async def guess(turn: Turn, run: Run) -> Guess:
            chosen.append(name)
            right = dice.random() < chance(name, turn.number, rounds)
            return Guess(right=right, grounded_on=[run.cite_input()])

        return guess

    pool = {"members": NAMES, "weights": {"full_cost": WEIGHTS.full_cost}}
    step = {"id": "guess", "pool": pool, "verify": [{"holds": "payload.right"}]}
    prices = {name: str(price) for name, (_, _, price) in AGENTS.items()}
    workflow = Workflow.restored(
        {"name": "pool", "accepts": "Turn", "steps": [step], "prices": prices, "output": {}}
    )
    with tempfile.TemporaryDirectory() as runs:
        async with make_conductor(runs, workflow, *map(member, NAMES)) as conductor:
            for turn in range(rounds):
                await conductor.invoke(Request("pool", {"schema_class": "Turn", "number": turn}))
    return chosen


def measure(chosen):
    rounds, quarter = len(chosen), len(chosen) // 4
    regret = sum(
        max(expected(other, turn, rounds) for other in NAMES) - expected(name, turn, rounds)
        for turn, name in enumerate(chosen)
    )
    right = statistics.mean(chance(name, turn, rounds) for turn, name in enumerate(chosen))
    faded = [
        part.count("fading") / quarter for part in (chosen[quarter:][:quarter], chosen[-quarter:])
    ]
    return regret, sum(AGENTS[name][2] for name in chosen), right, *faded


def main():
    options = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    options.add_argument("--rounds", type=int, default=2000)
    options.add_argument("--seeds", type=int, default=20)
    options.add_argument("--live", action="store_true")
    given = options.parse_args()
    rounds = given.rounds
    fixed = min(NAMES, key=lambda name: measure([name] * rounds)[0])
    ways = {
        "pool": lambda d: asyncio.run(live(rounds, d)) if given.live else simulated(rounds, d),
        "random": lambda dice: dice.choices(NAMES, k=rounds),
        "round-robin": lambda _: [NAMES[turn % len(NAMES)] for turn in range(rounds)],
        f"best fixed ({fixed})": lambda _: [fixed] * rounds,
    }
    print("| Choice | Regret (sd) | Cost | Right | To `fading`, 2nd quarter | Last quarter |")
    print("|---|---|---|---|---|---|")
    means = {}
    for way, choose in ways.items():
        each = [measure(choose(random.Random(seed))) for seed in range(given.seeds)]
        means[way] = regret, cost, right, before, after = [
            *map(statistics.mean, zip(*each, strict=True))
        ]
        spread = statistics.pstdev(one[0] for one in each)
        shares = f"{right:.0%} | {before:.0%} | {after:.0%}"
        print(f"| {way} | {regret:.0f} ({spread:.0f}) | {cost:.2f} | {shares} |")
    regret, _, _, before, after = means["pool"]
    clearly = 2 * regret < min(means["random"][0], means["round-robin"][0])
    return int(not (clearly and after < 0.15 and before > 0.5))


if __name__ == "__main__":
    sys.exit(main())
