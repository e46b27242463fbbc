"""Row tables: which rows exist, in what order, and where their files are."""
