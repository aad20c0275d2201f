"""The reference agents. They import `dd_sdk` and nothing of the harness."""
