"""The ledger in PostgreSQL, for replicas. Import it only where a database is configured."""
