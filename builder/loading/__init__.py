"""Rows for training: the `datasets` builder, `Sampler` and `Loader`."""
