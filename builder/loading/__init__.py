"""The `datasets` builder. No other package of the library imports `datasets`."""
