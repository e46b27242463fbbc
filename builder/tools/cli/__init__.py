"""The command `pose-shards`."""
