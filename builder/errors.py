"""The errors and the warning of pose-shards. Each takes one message, so it crosses process borders whole."""

import errno
import logging
import warnings
from collections.abc import Sequence
from typing import Any

# Waits and advice go here. Nothing that is logged bears on whether a result is right.
logger = logging.getLogger("pose_shards")


class ShardError(Exception):
    """A fault in the data or in its transfer. Every other error here is one of these."""


class DamagedError(ShardError):
    """A shard, index or manifest is cut, changed, or not the one that was recorded."""


class DecodeError(ShardError):
    """A member arrived whole, but is not what its extension says."""


class NamingError(ShardError):
    """File names do not make rows, or could make them in more than one way."""


class LimitError(ShardError):
    """A member is past a limit on size or nesting."""


class MissingError(ShardError):
    """A source, a shard, or a package that is needed to read it is not there."""


class SetupError(MissingError):
    """This process lacks a package, memory or file descriptors. The data may be sound, so nothing skips it."""


class RevisionError(MissingError):
    """A set has no such tag or revision, or has it no longer."""


class VersionError(ShardError):
    """A later release wrote the shards, in a format that this one does not know."""


class ConflictError(ShardError):
    """Going on would overwrite or drop data, or somebody else changed it in the meantime."""


class ReplacedError(ConflictError):
    """A shard that was being read has been replaced. A writer then plans again."""


class WriteError(ShardError):
    """Writing failed, for example on a full disk."""


class TransferError(ShardError):
    """A server refused a transfer, or failed it on every try."""


class UsageError(ShardError, ValueError):
    """The call itself is wrong."""


class ShardWarning(UserWarning):
    """Something was left out, or will not read as one might expect."""


def is_exhaustion(error: BaseException) -> bool:
    """Whether the process has run out of memory or file descriptors, which says nothing about the file it was at."""
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return isinstance(error, MemoryError)


def unreadable(message: str, error: OSError) -> MissingError:
    """The error for a file that cannot be opened or read."""
    if is_exhaustion(error):
        return SetupError(f"{message} Close files or use fewer workers, or raise the limit with `ulimit`.")
    return MissingError(message)


def warn(message: str) -> None:
    warnings.warn(message, ShardWarning, stacklevel=3)


def abbreviate(items: Sequence[object], most: int = 5) -> str:
    """The first few items, for a message."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def one_of(option: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise UsageError(f"{option} is {value!r}, but must be one of {', '.join(map(repr, choices))}.")


def at_least(option: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{option} is {value!r}, but must be a whole number of at least {least}.")


def raise_if_about_setup(error: BaseException) -> None:
    """For the catch-all around another library's decoder: a lack of a package, memory or descriptors is no bad file."""
    if isinstance(error, MissingError):
        raise error
    if isinstance(error, ImportError) or is_exhaustion(error):
        raise SetupError(f"this process lacks something that it needs ({type(error).__name__}: {error})") from error
