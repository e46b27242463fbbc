"""The dataset card, and the other files of a set that are for people."""
