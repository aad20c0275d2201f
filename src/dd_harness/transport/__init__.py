"""HTTP and A2A in and out: translation only, no decisions."""
