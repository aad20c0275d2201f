"""Takes each call through its checks, and keeps the runs that are under way.

Start at `conductor`. A `run` begins in `opening` (with `tasks`, `slots` and a `snapshot`), passes
`admission` and `guards`, reaches its agent in `calling` (with `grants`), and ends in `envelopes`
and `recorder`. Stewards act through `reviews`, `approvals`, `notices`, `exceptions` and `circuits`.
`idempotency` recognises a repeated request, `sealing` encrypts what a waiting run needs, and
`metering` says whose spending a budget can count. `recovery`, `reload` and `pauses` work in the
background, and `replicas` and `relay` join several processes.
"""
