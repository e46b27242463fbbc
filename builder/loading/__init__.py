"""The path that published loading scripts import the builder from."""
