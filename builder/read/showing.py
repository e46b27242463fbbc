"""The rows that go on a contact sheet."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from ..errors import UsageError
from ..shards.shard import Shard
from . import contact_sheet, fetching
from .columns import outputs_of
from .rows import RowMaker
from .selection import Selection

Poses = int | str | Sequence[int | str] | None
_FLAT_SAMPLES = 8


def picture(selection: Selection, poses: Poses, keypoints: str | None, epoch: int) -> Image.Image:
    marked = outputs_of(selection.schema, {contact_sheet.KEYPOINTS: keypoints} if keypoints else {}, selection.shards)
    maker, groups = RowMaker((*selection.maker.outputs, *marked), by_pose=False), []
    for shard, lines in _shown(selection, poses, epoch):
        get = fetching.getter(shard, maker.members(shard.index, lines))
        groups.append([maker.make(shard, [line], get) for line in lines])
    return contact_sheet.draw(groups)


def _shown(selection: Selection, poses: Poses, epoch: int) -> Iterator[tuple[Shard, Sequence[int]]]:
    if poses is None:
        if not len(selection):
            raise UsageError("There are no rows to show.")
        shard, number = selection.locate(0)
        if selection.flat:
            requests = map(selection.locate, range(min(len(selection), _FLAT_SAMPLES)))
            yield shard, [line for holder, line in requests if holder is shard]
            return
        poses = shard.index.pose_of[selection.lines(shard, number, epoch)[0]]
    for pose in [poses] if isinstance(poses, (int, str, np.integer)) else poses:
        try:
            yield selection.pose_lines(selection.pose_id(pose), epoch)
        except KeyError as error:
            raise UsageError(error.args[0]) from None
