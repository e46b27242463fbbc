"""The command `pose-shards`. Each command imports what it needs when it runs, so that all start fast."""
