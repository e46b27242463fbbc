"""Row tables: which rows exist, in what order, and where their members are. Nothing here decodes a file."""
