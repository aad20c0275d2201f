"""Pure functions from values to findings. Nothing here calls an agent or writes an entry.

Checks read a `case` and fill a `decision`. `policy`, `budgets` and `second_person` say what is
allowed. `answers` reads an agent's reply, and `grounding`, `citations` and `fields` say whether it
rests on its evidence. `claims` compares `sentences` with `passages` of evidence, by their `terms`
and `subjects`, and `verdicts` applies it to a run. `detectors` finds personal data and secrets,
`privacy` applies a policy to a value, and `redaction` applies it to a run.
"""
