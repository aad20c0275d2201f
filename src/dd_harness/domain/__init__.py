"""The plain values that the other packages pass to one another.

A `principal` makes a `request`, which a `profile` governs with its `expressions`. An agent has a
`card` and yields `events`, which make an `answer` that rests on `evidence`. A check gives a
`finding` or a `failure`. `usage` counts tokens and cost, `limits` bounds concurrency, and `a2a` is
the protocol as JSON. `identifiers` finds DOIs, URLs and the like, in any spelling.
"""
