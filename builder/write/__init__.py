"""Every change to a set: sources, `Transaction`, targets, the card and `publish`."""
