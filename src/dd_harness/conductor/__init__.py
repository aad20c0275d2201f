"""Takes each call through its checks, and keeps the runs that are under way.

Start at `pipeline`, which has the steps of a call. The `conductor` opens a `run` (`opening`, with
`idempotency`, `tasks`, `slots` and a `snapshot`) and takes it through them. Its `effects` ask
`guards` and reach the agent (`calling`, with `grants`), and it ends in `envelopes` and `recorder`.
Through its grant an agent reads, calls tools and makes `model_calls`; `turns` gives one run at a
time to an agent whose calls name none, and `local_grant` serves agents in this process.
Stewards act through `reviews`, `approvals`, `notices`, `exceptions` and `circuits`. `sealing`
encrypts what a waiting run needs, and `metering` says whose spending a budget can count.
`recovery`, `reload` and `pauses` work in the background, and `replicas` and `relay` join several
processes. `harness` holds all the parts, and `lifetime` starts and stops them. `refusals` counts
the calls that made no run.
"""
