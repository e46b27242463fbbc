"""The contact sheet that a card on the Hub shows."""

import warnings

from ..errors import UsageError
from ..read.reader import ShardReader
from ..shards.shard import DATA_FAULTS
from ..storage.source import Source
from .card import documents


def draw(source: Source, split: str) -> bytes | None:
    """A PNG of the first pose, or None if there is nothing to see. Damage is left for the upload to name."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return documents.sheet_bytes(ShardReader(source, split).show())
    except (UsageError, *DATA_FAULTS):
        return None
