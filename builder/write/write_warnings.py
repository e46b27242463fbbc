"""What a write warns of, besides conflicts: files that will not read as expected, and shards rewritten too often."""

from collections.abc import Sequence

from ..errors import abbreviate, warn
from ..format.field_table import size_text
from ..format.versions import Manifests
from .card import plain_features
from .jobs import Job, JobKey
from .staging import Staged

_MOST_SHARED_REWRITES = 3
_MOST_WASTE = 4  # Poses written for each new one. Filling the gaps of a set once stays below this.


class WriteWarnings:
    """It lives as long as a transaction, so that some things are said only once."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._warned_of_rotation = False
        self._own_ids: dict[JobKey, set[int]] = {}
        self._shared_rewrites = 0
        self._rewritten_bytes = 0
        self._rewritten_poses = 0
        self._new_poses = 0  # In those shards.
        self._warned_of_interleaving = False

    def landed(self, shards: Sequence[tuple[Job, Staged]]) -> None:
        unreadable = [name for _, staged in shards for name in staged.unreadable]
        if unreadable:
            warn(
                f"{len(unreadable)} files cannot be decoded, and are stored as they are: {abbreviate(unreadable)}. "
                "Reading them will raise."
            )
        rotated = [name for _, staged in shards for name in staged.rotated]
        if rotated and not self._warned_of_rotation:
            self._warned_of_rotation = True
            warn(
                f"Photos such as {rotated[0]} have an EXIF orientation. Rows give the pixels as stored, not rotated "
                "as a viewer shows them, so check that masks and keypoints were made for those."
            )
        for job, staged in shards:
            if not self._warned_of_interleaving:
                self._watch_for_interleaving(job, staged)

    def _watch_for_interleaving(self, job: Job, staged: Staged) -> None:
        """Count the shards that were rewritten to put this writer's poses between those of another."""
        new_ids = job.comparison.new if job.comparison else staged.ids
        if not new_ids or not staged.entry:
            return
        own = self._own_ids.setdefault(job.key, set())
        own.update(new_ids)
        stored = job.comparison.stored if job.comparison else []
        others = set(stored) - own
        if others and min(others) < max(own) and min(own) < max(others):
            self._shared_rewrites += 1
            self._rewritten_bytes += staged.entry.bytes
            self._rewritten_poses += staged.entry.poses
            self._new_poses += len(new_ids)
        if self._shared_rewrites > _MOST_SHARED_REWRITES and self._rewritten_poses > _MOST_WASTE * self._new_poses:
            self._warned_of_interleaving = True
            self._own_ids.clear()
            warn(
                f"The ids of this write are interleaved with those of others in {self._label}, so the same shards are "
                f"rewritten again and again ({size_text(self._rewritten_bytes)} so far). Give each job its own block "
                "of ids, in multiples of poses_per_shard, and flush less often."
            )


def warn_of_plain_loaders(before: Manifests, after: Manifests) -> None:
    troubles = []
    for split, manifest in after.items():
        old_schema = before[split].schema if split in before else {}
        if manifest.layout == "webdataset" and manifest.schema != old_schema:
            known = plain_features.troubles(old_schema)
            troubles += [trouble for trouble in plain_features.troubles(manifest.schema) if trouble not in known]
    if troubles:
        warn(
            "Plain datasets.load_dataset and the Hub's viewer cannot give these exactly: "
            f"{abbreviate(list(dict.fromkeys(troubles)))}. pose_shards reads them."
        )
