"""The set that a card describes, and where that set is."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...format import schema as schemas
from ...format.manifest import Manifest

LOCAL_PATH = "path/to/this/folder"  # A card does not name the author's own paths.


@dataclass(frozen=True)
class Address:
    """Where readers find a set."""

    source: str = LOCAL_PATH  # A path, a URL, or the id of a repo on the Hub.
    on_hub: bool = False
    branch: str | None = None  # If that is not main.


@dataclass(frozen=True)
class Subject:
    splits: Mapping[str, Manifest]  # Those that have shards, each with the set's geometry.
    address: Address
    has_sheet: bool = False

    @property
    def schema(self) -> schemas.Schema:
        return schemas.merge(manifest.schema for manifest in self.splits.values())

    @property
    def rows(self) -> int:
        return sum(manifest.rows for manifest in self.splits.values())

    @property
    def first_split(self) -> str:
        return next(iter(self.splits))

    @property
    def is_flat(self) -> bool:
        return self.splits[self.first_split].shards[0].pose_start is None

    @property
    def is_plain(self) -> bool:
        """Whether plain `datasets` and `webdataset` can read it."""
        return self.is_flat or all(manifest.layout == "webdataset" for manifest in self.splits.values())
