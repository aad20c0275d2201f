"""What the tests share: processes, deployments and doubles, all on loopback."""
