"""Reading rows: fetching their bytes, decoding them, and `ShardReader`."""
