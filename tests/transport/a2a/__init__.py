"""A2A as callers meet it, through one served harness."""
