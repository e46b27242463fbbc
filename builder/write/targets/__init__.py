"""Where changes land: a folder, a branch on the Hub, or a bucket."""
