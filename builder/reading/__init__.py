"""Everything that reads rows or members, without `datasets`."""
