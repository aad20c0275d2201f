"""How the harness proves itself to a server that it calls."""
