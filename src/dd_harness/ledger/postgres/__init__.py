"""The ledger in PostgreSQL, for replicas. Import it only where a database is configured.

`database` connects and migrates, `reader` and `store` read and write, `verify` takes a snapshot to
check, `maintenance` moves, dumps and reindexes, and `release_files` keeps the files of releases.
"""
