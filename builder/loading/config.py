"""The config of the `datasets` builder. All of its fields go into the key of the Arrow cache."""

import dataclasses

import datasets

from ..errors import UsageError, one_of
from ..read.rows.options import ReadOptions
from ..read.rows.row_table import RowTable
from .encoded_rows import RowEncoder
from .ranks import Even
from .slices import RowRanges


@dataclasses.dataclass(eq=False)
class PoseShardsConfig(datasets.BuilderConfig, ReadOptions):
    """The `ReadOptions`, and the further options of `load_dataset`, which describes them."""

    images: str = "pil"
    arrays: str = "numpy"
    indexed: bool = True
    shuffle: int | None = None
    even: Even = None
    splits: tuple[str, ...] | None = None  # Only these are prepared.
    row_ranges: RowRanges | None = None  # Only these rows of them are prepared.
    identity: str = ""  # It changes with the data, the decoders and the package, and so renews the cache.

    def check(self) -> None:
        one_of("images", self.images, ("pil", "numpy"))
        one_of("arrays", self.arrays, ("numpy", "arrow"))
        one_of("even", self.even, ("pad", "drop", None))
        if self.shuffle is not None and type(self.shuffle) is not int:
            raise UsageError(f"shuffle is {self.shuffle!r}, but must be a seed, as in shuffle=0.")

    @property
    def is_ordered(self) -> bool:
        """Whether a stream has the order and the ranks of `Sampler`."""
        return self.shuffle is not None or self.even is not None

    def encoder(self, table: RowTable) -> RowEncoder:
        return RowEncoder(table, self.images, self.arrays, skipping=self.on_bad_files != "error")
