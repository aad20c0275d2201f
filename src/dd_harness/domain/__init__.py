"""The plain values that the other packages pass to one another.

A `principal` makes a `request`, which a `profile` governs with its `expressions`. An agent has a
`card` and yields `events`, which make an `answer`. Checks judge a `case` and give a `finding`.
`usage` counts tokens and cost, `limits` bounds concurrency, and `a2a` is the protocol as JSON.
"""
