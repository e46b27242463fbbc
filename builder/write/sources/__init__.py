"""Where the poses of a pack come from: folders, patterns and other sets."""
