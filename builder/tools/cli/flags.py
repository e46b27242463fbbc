"""The parser, and the flags that several commands share.

A flag is spelled as the library's keyword is, and a command's function gets each flag as a keyword argument.
"""

import argparse
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import TransferError, UsageError, logger

MOST_IN_A_RANGE = 10**7


class Parser(argparse.ArgumentParser):
    """A parser that guesses no flag from its start."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def flag(self, name: str, text: str, **options: Any) -> None:
        self.add_argument(name, help=text, **options)

    def switch(self, name: str, text: str) -> None:
        self.flag(name, text, action="store_true")

    def pairs(self, name: str, text: str, form: str, example: str) -> None:
        """A flag that takes any number of NAME=VALUE, and gives a list of pairs."""

        def pair(word: str) -> tuple[str, str]:
            key, equals, value = word.partition("=")
            if not equals:
                raise argparse.ArgumentTypeError(f"{word!r} should be {form}, as in {example}")
            return key.strip(), value

        self.flag(name, text, type=pair, nargs="+", action="extend", metavar=form)


# Adds the command that a function runs, with its help text. The function returns False for a fault in the data.
AddCommand = Callable[[Callable[..., bool | None], str], Parser]


def add_workers(parser: Parser) -> None:
    parser.flag("--workers", "processes; default: one for each core", type=int, metavar="N")


def add_scheduler(parser: Parser) -> None:
    parser.flag("--scheduler", "run on this Dask cluster, which shares the file system", metavar="ADDRESS")


def add_writing(
    parser: Parser, layout: str = "webdataset on the Hub and tree elsewhere", split: str | None = "train"
) -> None:
    parser.flag("--poses-per-shard", "default: as stored, or else 500", type=int, metavar="N")
    parser.flag("--layout", f"default: as stored, or else {layout}", choices=("tree", "webdataset"))
    parser.flag("--split", f"default: {split or 'as the files are named'}", default=split)
    parser.switch("--replace", "replace poses that are there with other content, and bring removed ones back")
    add_workers(parser)


def add_taken_ids(parser: Parser) -> None:
    parser.switch("--update", "add or replace single files of poses that are there, and keep the rest")
    parser.switch("--renumber", "give free ids to poses whose ids are taken")


def add_visibility(parser: Parser) -> None:
    group = parser.add_mutually_exclusive_group()
    text = "refuse a repo that is public; a new one is private in any case"
    group.add_argument("--private", help=text, action="store_const", const=True)
    group.add_argument("--public", help="make a new repo public", action="store_const", const=False, dest="private")
    parser.switch("--allow-gps", "write photos with a GPS position to a public repo")


def add_exif(parser: Parser) -> None:
    text = "whether the labels of photos with an EXIF orientation were made on the upright or the stored pixels"
    parser.flag("--exif", text, choices=("upright", "stored"))


def add_token(parser: Parser) -> None:
    parser.flag("--token", "for the Hub; default: HF_TOKEN, or the one from `hf auth login`")


def add_destination(parser: Parser) -> None:
    parser.add_argument("dest", help="a folder, hf://datasets/user/repo[@branch] or s3://bucket/prefix")
    add_token(parser)


def add_access(parser: Parser) -> None:
    parser.flag("--revision", "a tag or a revision; on the Hub also a branch")
    add_token(parser)


def add_source(parser: Parser) -> None:
    parser.add_argument("source", help="a folder of shards, one tar, a Hub id or a URL")
    add_access(parser)


def located(source: str, options: dict[str, Any]) -> Any:
    """The source that the flags of `add_source` name. They are taken out of `options`."""
    from ...storage.source import locate

    return locate(source, options.pop("revision"), options.pop("token"))


def add_json(parser: Parser) -> None:
    parser.flag("--json", "print JSON", action="store_true", dest="as_json")


def add_geometry(parser: Parser) -> None:
    parser.flag("--geometry", "a YAML file with the arguments of Geometry; default: the declared one", metavar="FILE")


def geometry_in(file: str | None) -> Any:
    """The geometry that --geometry names, or None."""
    from .geometry_file import read

    return read(file) if file else None


def add_poses(parser: Parser, text: str) -> None:
    parser.add_argument("--pose", "--poses", dest="poses", help=text, nargs="+", action="extend", metavar="ID")


def pose_list(words: list[str] | None) -> list[int | str] | None:
    """The ids and names that --pose gives, with ranges such as 3-5 spelled out."""
    if not words:
        return None
    poses: list[int | str] = []
    for word in name_list(words) or ():
        poses += id_range(word) or [word]
    return poses


def id_range(word: str) -> range | None:
    """The ids that a word such as 12, pose_12 or 3-5 stands for, or None for any other word."""
    match = re.fullmatch(r"(?:pose_)?([0-9]{1,18})(?:-([0-9]{1,18}))?", word)
    if not match:
        return None
    ids = range(int(match[1]), int(match[2] or match[1]) + 1)
    return ids if 0 < len(ids) <= MOST_IN_A_RANGE else None


def name_list(words: list[str] | None) -> list[str] | None:
    """Names that are separated by spaces or by commas."""
    if words is None:
        return None
    names = [name.strip() for name in ",".join(words).split(",")]
    return [name for name in names if name]


@contextlib.contextmanager
def executor_at(address: str | None) -> Iterator[Any]:
    """The executor of the Dask cluster that --scheduler names, or None."""
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise UsageError("--scheduler needs Dask: install pose-shards with the extra `dask`.") from None
    try:
        client = distributed.Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise TransferError(f"No Dask scheduler answers at {address}: {error}.") from None
    with client:
        yield client.get_executor(pure=False)


def print_report(dest: str, report: Any, dry_run: bool) -> None:
    from ...write.reports import size_advice

    print(report if dry_run else f"{dest}: {report}")
    advice = size_advice(report)
    if advice:
        logger.info("%s", advice)
