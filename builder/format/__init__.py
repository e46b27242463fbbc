"""The files of a shard set: tars, indexes, the manifest and the CSV. See docs/format.md."""
