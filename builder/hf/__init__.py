"""The `datasets` builder, its features and its streams."""
