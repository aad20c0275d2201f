"""The record of every run: hash-chained entries, in files or in PostgreSQL.

`entries` is the stored form, and `once` keeps repeats out of it. `kinds` gives the types of the
entries of runs and of the ledger's own, and `feature_kinds` those of the rest. `store` is the
interface, which `jsonl` (over `segments`, `index` and `runs_directory`) and `postgres` implement;
`backends` opens either. `keys`, `receipts` and `verify` prove what was written. `record`, `view`
and `listing` read runs, and `lookup` finds what a typed id or name means. `crates` packs runs,
`tallies` says what each adds to a report, and `erasure` removes them. `activity` reads a run's
tool and model calls, and `manifests` holds what a release froze.
"""
