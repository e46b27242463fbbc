"""Tables of rows, and the queries that make one table from another."""
