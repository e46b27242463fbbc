"""The dataset card, README.md."""
