"""A shard set, its splits and their shards."""
