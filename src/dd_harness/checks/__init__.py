"""Pure functions from values to findings. Nothing here calls an agent or writes an entry.

`policy`, `budgets` and `second_person` say what is allowed. `grounding` and `citations` say whether
an answer rests on its evidence, and `verdict` sums them up. `detectors` finds personal data and
secrets, `privacy` applies a policy to a value, and `redaction` applies it to a run.
"""
