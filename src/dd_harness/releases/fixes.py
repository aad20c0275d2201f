"""Checks the claim that a release fixed a reported mistake."""

from dd_harness.errors import Refused
from dd_harness.evaluation import stored
from dd_harness.identity.principal import Principal
from dd_harness.releases import history
from dd_harness.store.protocol import Reader


async def check_fix(
    store: Reader, steward: Principal, feedback: str, release: str, evaluation: str
) -> str:
    """The release's id, if it went live and the evaluation is of it and passed the correction."""
    described = await history.describe(store, await history.find(store, release))
    verdict = await store.holder(history.trial_of_evaluation(evaluation))
    if verdict is None or verdict.facts["release"] != described.id:
        raise Refused("not-shown", f"that is not an evaluation of the release {described.id}")
    if feedback not in (verdict.body or {})["corrections"]:
        raise Refused("not-shown", "the correction was not among that evaluation's cases")
    if not await stored.case_passed(store, steward, evaluation, feedback):
        raise Refused("not-shown", "the correction's case did not pass in that evaluation")
    if described.state in ("proposed", "withdrawn"):
        raise Refused("not-shown", f"the release is {described.state}, so it has fixed nothing")
    return described.id
