"""The table of small fields: Parquet files that answer queries without a tar."""
