"""Everything that writes shards, indexes, manifests and cards."""
