"""MXNet RecordIO sets: their writers, and the way to and from shards."""
