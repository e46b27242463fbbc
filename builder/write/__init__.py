"""The transaction, and every writer behind it."""
