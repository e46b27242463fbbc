"""What every reader of a labelling tool's files gives."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ...errors import MissingError
from ..orientation import Exif, Size

Point = tuple[float, float, float]  # x, y, and COCO's flag: 1 for hidden, 2 for visible.
Box = tuple[float, float, float, float]  # x, y, width and height.
VISIBLE = 2.0


def sleap_io() -> Any:
    try:
        import sleap_io
    except ImportError:
        raise MissingError("import-labels needs sleap-io: install pose-shards with the extra `labels`.") from None
    return sleap_io


class Animal(NamedTuple):
    """One instance in one frame."""

    points: dict[str, Point]  # Its labelled joints, by name.
    individual: str = ""
    class_number: int | None = None
    box: Box | None = None
    is_predicted: bool = False


@dataclasses.dataclass
class Frame:
    where: str  # As the user would find it in the file.
    name: str  # For its pose: sequence/frame, where the tool knows those.
    file: str  # The image or the video.
    animals: list[Animal]
    number: int | None = None  # Its place in `file`, if that is a video.
    read_png: Callable[[], bytes] | None = None  # For the frame of a video.
    listed_size: Size | None = None  # The size of the picture that was labelled, if the tool recorded it.
    split: str | None = None


@dataclasses.dataclass
class LabelledSet:
    skeleton: Any  # A `sleap_io.Skeleton`, with the joints of all animals.
    frames: list[Frame]
    classes: dict[int, str] = dataclasses.field(default_factory=dict)
    flip_pairs: Sequence[tuple[int, int]] | None = None  # If the tool lists all of them.
    pixel_center: float = 0.0
    in_fractions: bool = False  # Positions are fractions of the picture's width and height, and not pixels.
    usual_exif: Exif = None  # How the tool shows a photo with an EXIF orientation.


def skeleton(joints: Iterable[str], bones: Iterable[Sequence[str]] = (), twins: Iterable[Sequence[str]] = ()) -> Any:
    """Each joint, bone and pair of twins is kept once, in the order given."""
    made = sleap_io().Skeleton(list(dict.fromkeys(joints)))
    for one, other in dict.fromkeys(map(tuple, bones)):
        made.add_edge(one, other)
    for one, other in twins:
        made.add_symmetry(one, other)
    return made
