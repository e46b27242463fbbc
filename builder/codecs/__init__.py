"""A file's bytes to its value and back, by its extension."""
