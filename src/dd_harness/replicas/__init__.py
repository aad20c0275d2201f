"""Several processes on one PostgreSQL database. docs/replicas.md gives the rules."""
