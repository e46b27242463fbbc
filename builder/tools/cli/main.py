"""Running a command: its exit status, and its errors and warnings as plain lines."""

import argparse
import contextlib
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from ... import __version__
from ...errors import ShardError, ShardWarning, UsageError, logger
from ...storage.address import without_passwords
from . import convert_commands, read_commands, write_commands
from .flags import Parser


def command_parser() -> Parser:
    parser = Parser(
        prog="pose-shards",
        description="Multi-view pose data in tar shards.",
        epilog="Exit status: 0 done, 1 a fault in the data or the transfer, 2 a wrong call.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(function: Callable[..., bool | None], text: str) -> Parser:
        command = commands.add_parser(function.__name__.replace("_", "-"), help=text, description=text)
        command.set_defaults(run=function)
        return command

    for module in (write_commands, read_commands, convert_commands):
        module.add_commands(add_command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return _run(command_parser().parse_args(argv))


def pack_and_upload(argv: Sequence[str] | None = None) -> int:
    """The command `pose-shards pack-and-upload`, for scripts/pack_and_upload.py."""
    return main(["pack-and-upload", *(sys.argv[1:] if argv is None else argv)])


def _run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    flags = vars(args)
    run = flags.pop("run")
    with warnings.catch_warnings(), _logging_to_stderr():
        warnings.simplefilter("default", ShardWarning)
        warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
        try:
            with contextlib.redirect_stdout(_Escaping(sys.stdout)):
                passed = run(**flags)
            sys.stdout.flush()
            return 1 if passed is False else 0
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


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler(_Escaping(sys.stderr))
    handler.setFormatter(logging.Formatter("Note: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _say(text: str) -> None:
    print(text, file=_Escaping(sys.stderr))


class _Escaping(io.StringIO):
    """A file's name must not be able to steer the terminal, and a URL's password must not reach a log."""

    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self._file = file

    def write(self, text: str) -> int:
        text = without_passwords(text)
        return self._file.write(
            re.sub(
                r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text
            )
        )

    def flush(self) -> None:
        self._file.flush()
