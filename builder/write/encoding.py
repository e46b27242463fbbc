"""The bytes of the files that `ShardWriter` and the imports make from values."""

import os
from typing import Any

from .. import limits
from ..codecs import npy
from ..codecs.encoders import is_whole
from ..codecs.registry import codec_for
from ..errors import UsageError
from ..format import layouts
from ..storage.local import read_file


def encode(name: str, value: Any) -> bytes:
    """The bytes of a file. Bytes and paths are stored as they are, and other values go through the name's codec."""
    codec = codec_for(layouts.extension(name))
    if isinstance(value, (bytes, bytearray, memoryview)):
        data = bytes(value)
    elif isinstance(value, os.PathLike) or (isinstance(value, str) and not codec.holds_text):
        data = read_file(value)
    else:
        data = codec.encode(name, value)
    limits.check_member(name, len(data))
    return data


def label_file(label: Any) -> tuple[str, bytes]:
    if is_whole(label):
        return "label.cls", encode("label.cls", label)
    refusal = UsageError(f"A label is an integer or an array of numbers, and this is {label!r}.")
    if isinstance(label, (bool, bytes, os.PathLike)):
        raise refusal
    data = encode("label.npy", label)
    if npy.header(data).dtype.kind not in "biuf":
        raise refusal
    return "label.npy", data
