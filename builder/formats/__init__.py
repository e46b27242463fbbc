"""File formats: bytes in, values out, with no knowledge of poses."""
