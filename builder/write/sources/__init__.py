"""From file names to poses, views and columns."""
