"""Running a command: its exit status, and its errors and warnings as plain lines."""

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence

from ..errors import ShardError, ShardWarning, UsageError
from . import arguments, commands


def main(argv: Sequence[str] | None = None) -> int:
    return _run(arguments.command_parser().parse_args(argv))


def pack_and_upload(argv: Sequence[str] | None = None) -> int:
    return _run(arguments.upload_parser().parse_args(argv))


def _run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", ShardWarning)
        warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
        try:
            found = getattr(commands, args.command.replace("-", "_"))(args)
            sys.stdout.flush()
            return 1 if found is False else 0
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
            return 141
        except (ShardError, OSError) as error:
            _say(f"Error: {error}")
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            _say("Interrupted. What was finished is kept, and the same command goes on from there.")
            return 130


def _say(text: str) -> None:
    """A file's name must not be able to steer the terminal."""
    print(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text), file=sys.stderr)
