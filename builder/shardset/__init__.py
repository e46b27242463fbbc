"""A shard set: which members make a row, how they decode, and where their bytes lie."""
