"""Looking at a set: verify, info, diff, unpack and the demo."""
