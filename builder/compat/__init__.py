"""The calls of older scripts."""
