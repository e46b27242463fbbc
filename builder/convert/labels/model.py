"""What every reader of a labelling tool's files gives."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...errors import MissingError
from ...write.photos import Exif
from ..orientation import Size
from ..values import BadValue
from .videos import VideoFile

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
    video: VideoFile | None = None  # For the frame of a video.
    listed_size: Size | None = None  # The size of the image that was labelled, if the tool recorded it.
    split: str | None = None
    is_negative: bool = False  # Somebody has said that it shows no animal.
    view: str | None = None  # The name of its camera, if it is one of several that show this moment.
    camera: dict[str, Any] = dataclasses.field(default_factory=dict)  # Then K, R, t and distortion.

    def take_from(self, video: VideoFile, number: int) -> None:
        if not video.has(number):
            raise BadValue(f"{video.path} has no frame {number}")
        self.video, self.file, self.number = video, video.path, number


@dataclasses.dataclass
class LabelledSet:
    skeleton: Any  # A `sleap_io.Skeleton`, with the joints of all animals.
    frames: list[Frame]
    classes: dict[int, str] = dataclasses.field(default_factory=dict)
    flip_pairs: Sequence[tuple[int, int]] | None = None  # If the tool lists all of them.
    pixel_center: float = 0.0
    in_fractions: bool = False  # Positions are fractions of the image's width and height, and not pixels.
    usual_exif: Exif = None  # How the tool shows a photo with an EXIF orientation.
    lists_joints: bool = True  # If not, the skeleton has just those that are labelled somewhere.
    ignores_joints_off_image: bool = False
    joints_of_class: dict[int, list[str]] = dataclasses.field(
        default_factory=dict
    )  # Where each class has its own names.


def skeleton(joints: Iterable[str], bones: Iterable[Sequence[str]] = (), twins: Iterable[Sequence[str]] = ()) -> Any:
    """Each joint, bone and pair of twins is kept once, in the order given."""
    made = sleap_io().Skeleton(list(dict.fromkeys(joints)))
    for one, other in dict.fromkeys(map(tuple, bones)):
        made.add_edge(one, other)
    for one, other in twins:
        made.add_symmetry(one, other)
    return made
