"""A research project's way to deposit, as an append-only log of events.

`service` is what commands and routes call. A project is a `log`, kept by `storage` or `postgres`,
with an `inventory` of files and the `requirements` of its repository.
"""
