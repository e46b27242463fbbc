"""The places that can be written to: a folder, a Hub branch and a bucket."""
