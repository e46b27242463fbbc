"""Running a command: its exit status, and its errors and warnings as plain lines."""

import argparse
import contextlib
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import TextIO

from ..errors import ShardError, ShardWarning, UsageError
from . import arguments, commands, geometry_commands, hub_commands


def main(argv: Sequence[str] | None = None) -> int:
    return _run(arguments.command_parser().parse_args(argv))


def pack_and_upload(argv: Sequence[str] | None = None) -> int:
    return _run(arguments.upload_parser().parse_args(argv))


def _run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    name = args.command.replace("-", "_")
    run = next(getattr(module, name) for module in (commands, geometry_commands, hub_commands) if hasattr(module, name))
    with warnings.catch_warnings():
        warnings.simplefilter("default", ShardWarning)
        warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
        try:
            with contextlib.redirect_stdout(_Escaping(sys.stdout)):
                found = run(args)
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
        except MemoryError:
            _say("Error: Out of memory. A file must fit in memory a few times over; try fewer --workers.")
            return 1
        except Exception as error:
            if os.environ.get("POSE_SHARDS_DEBUG"):
                raise
            _say(f"Error: {type(error).__name__}: {error}. This is a bug; POSE_SHARDS_DEBUG=1 shows where it happened.")
            return 1


def _say(text: str) -> None:
    print(text, file=_Escaping(sys.stderr))


class _Escaping(io.StringIO):
    """A file's name must not be able to steer the terminal."""

    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self._file = file

    def write(self, text: str) -> int:
        return self._file.write(
            re.sub(
                r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text
            )
        )

    def flush(self) -> None:
        self._file.flush()
