"""Where bytes are stored: local files, HTTP, the Hub, fsspec and the cache."""
