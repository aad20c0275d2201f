"""How long the workbench's pages take to open in Chromium, with many runs stored.

usage: python benchmarks/workbench.py [RUNS]
"""

import statistics
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from stored_runs import multiply
from support.browser import Visitor, chromium
from support.processes import Deployment
from support.wire_agent import WireAgent
from support.workbench import with_workbench

ROUNDS = 7
# From the change of address to the frame after the one in which the content stands.
OPENING = """async ([address, content]) => {
    const began = performance.now();
    location.hash = address;
    while (!document.querySelector(content)) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    return performance.now() - began;
}"""


def main(folder, total):
    with WireAgent().serving() as agent:
        roles = {"roles": {"steward": ["urn:test:researcher"]}}
        with Deployment(folder, {"agent": agent.url}, profile=roles) as deployment:
            asked = {"schema_class": "Message", "message_text": "When is high tide?"}
            oldest = deployment.envelope("agent", asked)["invocation_id"]
        multiply(deployment.runs, total)
        pages = {
            "overview": ".chart",
            "runs": "tbody tr",
            "runs?agent=agent&status=succeeded": "tbody tr",
            "runs?status=failed": ".empty",
            f"runs/{oldest}": ".waterfall",
            "conversations": "tbody tr",
            "reviews": ".empty",
        }
        with with_workbench(deployment), chromium() as browser:
            visitor = Visitor(browser, deployment.url)
            print(f"{total:,} runs; ms to open, of {ROUNDS}")
            for address, content in pages.items():
                times = [
                    visitor.open("profile").page.evaluate(OPENING, [f"#/{address}", content])
                    for _ in range(ROUNDS)
                ]
                print(
                    f"{address:44} median {statistics.median(times):4.0f}  most {max(times):4.0f}"
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, int(sys.argv[1]) if sys.argv[1:] else 100_000)
