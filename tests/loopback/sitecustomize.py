"""Python runs this at start-up when the folder is on PYTHONPATH, which conftest.py sets for every child process."""

import loopback_only  # noqa: F401
