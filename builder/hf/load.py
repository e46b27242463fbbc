"""What `load_dataset` does: find the source, and drive the builder as `datasets` would if it still ran scripts."""

import os
import re
from typing import Any

from ..errors import UsageError
from ..storage.local import PathLike
from ..storage.source import is_hub_id, locate
from .builder import ShardBuilder

_SCRIPT = "pose_shards.py"
_OF_PREPARING = ("num_proc", "download_mode", "verification_mode", "download_config")


def load(
    builder_class: type[ShardBuilder],
    path: PathLike,
    name: str | None,
    data_dir: PathLike | None,
    split: Any,
    streaming: bool,
    options: dict[str, Any],
) -> Any:
    options.pop("trust_remote_code", None)  # No script is run.
    preparing = {key: options.pop(key) for key in _OF_PREPARING if key in options}
    in_memory, revision = bool(options.pop("keep_in_memory", False)), options.pop("revision", None)
    source = locate(_source(path, data_dir), revision, options.get("token"), options.get("storage_options"))
    builder = builder_class(config_name=name, data_dir=source, splits=_split_names(split), **options)
    if streaming:
        if isinstance(split, (list, tuple)):
            return [builder.as_streaming_dataset(str(each)) for each in split]
        if "[" in str(split):
            raise UsageError(
                f"A stream cannot be sliced as {split}. Use its take() and skip(), or load without streaming."
            )
        return builder.as_streaming_dataset(split and str(split))
    builder.download_and_prepare(**preparing)
    return builder.as_dataset(split, in_memory=in_memory)


def _source(path: PathLike, data_dir: PathLike | None) -> PathLike:
    text = os.fspath(path)
    if os.path.basename(text) == _SCRIPT:
        return data_dir or os.path.abspath(os.path.dirname(text))
    if text.endswith(".py") and not os.path.isdir(text):
        raise UsageError(
            f"{text} is a script, and only {_SCRIPT} is known here. Give a folder, a tar, a Hub id or a URL."
        )
    if data_dir is None:
        return path
    return os.path.join(f"hf://datasets/{text}" if is_hub_id(path) else text, data_dir)


def _split_names(split: Any) -> tuple[str, ...] | None:
    """The splits that an expression such as "train[:10%]+validation" needs, or None for all."""
    parts = split.values() if isinstance(split, dict) else split if isinstance(split, (list, tuple)) else [split]
    names = {name.strip("() ") for part in parts for name in re.sub(r"\[.*?\](\(\w+\))?", "", str(part)).split("+")}
    return None if split is None or "all" in names else tuple(sorted(names))
