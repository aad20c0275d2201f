"""The profile's decisions about a run, with the little I/O that surrounds them."""

from collections.abc import Callable
from dataclasses import replace

from dd_harness.checks.policy import Admission, admit_request, admit_result
from dd_harness.checks.verdict import Verdict
from dd_harness.conductor.exceptions import Exceptions
from dd_harness.conductor.run import Run
from dd_harness.domain.case import Case, Failure, Referral


class Gatekeeper:
    def __init__(self, exceptions: Exceptions) -> None:
        self._exceptions = exceptions

    async def request(self, run: Run) -> Failure | Referral | None:
        with run.trace.step("admit"):
            return await self._decide(run, admit_request)

    async def result(self, run: Run, verdict: Verdict) -> Failure | Referral | None:
        """Only for an answer that has passed its checks."""
        if verdict.withheld or not verdict.outcome or not run.case.rules_on_results:
            return None
        return await self._decide(run, lambda case: admit_result(case, verdict.all_said))

    async def _decide(
        self, run: Run, admit: Callable[[Case], Admission]
    ) -> Failure | Referral | None:
        """An exception's last use may go to another run. The decision is then made without it."""
        while True:
            admission = admit(run.case)
            relied_on = [] if isinstance(admission.stop, Failure) else admission.ruling.exceptions
            lost = [name for name in relied_on if not await self._exceptions.spend(name, run.id)]
            if not lost:
                run.rulings += admission.ruling.noted
                return admission.stop
            standing = run.case.standing
            left = {rule: name for rule, name in standing.exceptions.items() if name not in lost}
            run.case = replace(run.case, standing=replace(standing, exceptions=left))
