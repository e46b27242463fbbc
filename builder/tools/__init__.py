"""Tools for people: verify, check, diff, the viewer and the command."""
