"""Row tables, queries, decoding and `ShardReader`."""
