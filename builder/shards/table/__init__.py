"""The metadata table: the small fields of all rows as Parquet files."""
