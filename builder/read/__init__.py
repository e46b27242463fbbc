"""From a row table to values: fetching, decoding, the queries that look at values, and `ShardReader`."""
