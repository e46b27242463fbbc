"""The library behind `pose_shards`. It imports nothing here, so that the command starts quickly."""

__version__ = "0.2.0"
