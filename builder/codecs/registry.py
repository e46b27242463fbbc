"""One `Codec` for each file extension. Nothing else decides how a file is decoded, encoded or described."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import (
    DecodeError,
    LimitError,
    MissingError,
    ShardError,
    UsageError,
    is_exhaustion,
    one_of,
    raise_if_about_setup,
)
from . import encoders, exr, fields, images, npy, npz, pickles
from .fields import Fields, Picker

Decoders = Mapping[str, str | Callable[[bytes], Any]]  # By extension: a codec's name, or a function of the bytes.
Feature = Literal["image", "member", "string", "int64", "binary"]


def _bytes_only(value: Any) -> bytes:
    raise ValueError("this extension takes only bytes or a path")


@dataclass(frozen=True)
class Codec:
    name: str
    decode: Callable[[bytes], Any]
    encoder: Callable[[Any], bytes] = _bytes_only
    feature: Feature = "member"  # In `datasets`. A "member" keeps the file's bytes, and decodes them on access.
    describer: Callable[[bytes], Fields] | None = None  # Faster than decoding, where headers are enough.
    opener: Callable[[bytes], Picker] | None = None  # Decodes only what a path leads to.
    holds_text: bool = False  # A `str` is the file's content, and not its path.

    @property
    def is_image(self) -> bool:
        return self.feature == "image"

    @property
    def gives_pixels(self) -> bool:
        """Whether the values are worth keeping in a cache of pixels."""
        return self.is_image or self.name == "exr"

    def encode(self, name: str, value: Any) -> bytes:
        """The bytes of the file `name`. A value that would read back changed is refused."""
        try:
            return self.encoder(value)
        except MissingError as error:
            raise type(error)(f"{name} cannot be written: {error}.") from None
        except (ValueError, TypeError, OSError, OverflowError, RecursionError, ShardError) as error:
            raise UsageError(f"{name} cannot hold {encoders.described(value)}: {str(error).rstrip('.')}.") from None

    def describe(self, data: bytes) -> Fields:
        """The dtype and shape of each value in a file, for the schema."""
        try:
            return self.describer(data) if self.describer else fields.of_value(self.decode(data))
        except (DecodeError, LimitError, MissingError) as error:
            if error.__cause__ and is_exhaustion(error.__cause__):  # The schema must not call a sound file unreadable.
                raise
            return (((), fields.UNREADABLE, ()),)

    def open(self, data: bytes) -> Picker:
        """For reading several paths inside one file. It is parsed again only where two would share a value."""
        if self.opener:
            return self.opener(data)
        whole = self.decode(data)
        taken: list[str] = []

        def at(path: str) -> Any:
            overlaps = any(f"{path}.".startswith(other) or other.startswith(f"{path}.") for other in taken)
            taken.append(f"{path}.")
            return fields.pick(self.decode(data) if overlaps else whole, path)

        return at


def _from_text(parse: Callable[[str], Any], what: str, encoding: str, data: bytes) -> Any:
    try:
        return parse(data.decode(encoding))
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"it is not {what} ({str(error)[:200]})") from None


def _integer(text: str) -> int:
    value = int(text)
    if not -(1 << 63) <= value < 1 << 63:
        raise ValueError("it is too large for 64 bits")
    return value


def _text(
    name: str, parse: Callable[[str], Any], what: str, encoder: Callable[[Any], bytes], feature: Feature
) -> Codec:
    decode = functools.partial(_from_text, parse, what, "utf-8" if name == "txt" else "utf-8-sig")
    return Codec(name, decode, encoder, feature, holds_text=True)


def _image(kind: str) -> Codec:
    return Codec("image", images.decode, functools.partial(encoders.to_image, kind=kind), "image", images.fields_of)


@functools.cache
def photo_codec(as_rgb: bool) -> Codec:
    """Return the codec for images that a crop interpolates. The indices of a palette cannot be interpolated."""
    return Codec(
        "photo as RGB" if as_rgb else "photo",
        functools.partial(images.decode_photo, as_rgb=as_rgb),
        feature="image",
        describer=functools.partial(images.photo_fields, as_rgb=as_rgb),
    )


def _exr_fields(data: bytes) -> Fields:
    return (((), "exr", ()),)  # The same with and without OpenEXR, so that the manifest is too.


BYTES = Codec("bytes", bytes, feature="binary")
_BY_EXTENSION: dict[str, Codec] = {
    **{extension: _image(kind) for extension, kind in images.FORMATS.items()},
    "exr": Codec("exr", exr.decode, encoders.to_exr, describer=_exr_fields),
    "npz": Codec("npz", npz.loads, encoders.to_npz, describer=fields.of_npz, opener=fields.open_npz),
    "npy": Codec("npy", npy.loads, encoders.to_npy, describer=fields.of_npy, holds_text=True),
    "pyd": Codec("pickle", pickles.loads),
    "json": _text("json", json.loads, "JSON in UTF-8", encoders.to_json, "member"),
    "txt": _text("txt", str, "UTF-8 text", encoders.to_txt, "string"),
    "cls": _text("cls", _integer, "a whole number", encoders.to_cls, "int64"),
}
BY_NAME = {codec.name: codec for codec in (*_BY_EXTENSION.values(), BYTES)}
FUNCTION = "function"  # The name of a codec that the user brought.
_DECODING = 2  # Goes up whenever some file decodes to other values than before.
_LIBRARIES = ("imagecodecs", "kornia-rs", "OpenEXR", "pillow", "tifffile")


@functools.cache
def decoder_version() -> str:
    """Changes with our decoding and with the libraries behind it, so that a cache of pixels can tell."""
    import importlib.metadata

    versions = [str(_DECODING)]
    for name in _LIBRARIES:
        library = next(iter(importlib.metadata.distributions(name=name)), None)
        if library:
            versions.append(f"{library.name}-{library.version}")
    return ",".join(versions)


def codec_for(extension: str) -> Codec:
    """An unknown extension stays bytes."""
    return _BY_EXTENSION.get(extension, BYTES)


def codecs_for(extensions: Iterable[str], decoders: Decoders | None = None) -> dict[str, Codec]:
    """The codec of each extension, where the user's `decoders` come first."""
    chosen = {extension.lower().lstrip("."): decoder for extension, decoder in (decoders or {}).items()}
    for extension, decoder in chosen.items():
        if not callable(decoder):
            one_of(f"The decoder for {extension}, if it is no function,", decoder, sorted(BY_NAME))
    return {
        extension: _codec_of_user(chosen[extension]) if extension in chosen else codec_for(extension)
        for extension in extensions
    }


def _codec_of_user(decoder: str | Callable[[bytes], Any]) -> Codec:
    return Codec(FUNCTION, functools.partial(_with_function, decoder)) if callable(decoder) else BY_NAME[decoder]


def _with_function(decoder: Callable[[bytes], Any], data: bytes) -> Any:
    try:
        return decoder(data)
    except Exception as error:  # The user's function may raise anything.
        raise_if_about_setup(error)
        raise DecodeError(f"its decoder raised {type(error).__name__}: {error}") from error


def feature_of(codecs: Iterable[Codec]) -> Feature:
    """For a column with these codecs. One that mixes kinds of file keeps each file's bytes."""
    features = {codec.feature for codec in codecs}
    return features.pop() if len(features) == 1 else "member"


def holds_images(column: Mapping[str, Any]) -> bool:
    """Whether every file of a schema's column is an image."""
    return feature_of(map(codec_for, column["endings"])) == "image"
