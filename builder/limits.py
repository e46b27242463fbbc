"""Limits on what one file may ask of memory. docs/reliability.md states them for users."""

from .errors import LimitError

MEMBER_BYTES = 2_000_000_000  # One read and one Arrow value both end a little above this.
INFLATED_BYTES = 1 << 30
PICKLE_DEPTH = 64
PICKLE_STEPS = 5_000_000
YAML_ALIAS_VALUES = 100_000  # How many values the aliases of one document may add to it.


def check_member(name: str, size: int) -> None:
    if size > MEMBER_BYTES:
        raise LimitError(f"{name} has {size:,} bytes, and the limit for one file is {MEMBER_BYTES:,}. Split the file.")


def check_inflated(size: int) -> None:
    if size > INFLATED_BYTES:
        raise LimitError(f"it would decompress to {size:,} bytes, and the limit is {INFLATED_BYTES:,}")
