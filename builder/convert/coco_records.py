"""What the records of a COCO file mean, in all the forms that tools write them. Import and export share this."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from . import wholebody
from .values import BadValue, number, numbers

Record = dict[str, Any]

_MOST_JOINTS = 10_000


def id_text(value: Any) -> str:
    """The same for 7, 7.0 and "7"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()


class Ids:
    """Finds the id that a reference means, also if only one of the two is written as text."""

    def __init__(self, ids: Iterable[Any]) -> None:
        self._ids = {known: known for known in ids}
        self._by_text = {id_text(known): known for known in self._ids}

    def get(self, reference: Any) -> Any:
        if type(reference) not in (int, float, str):
            return None
        return self._ids.get(reference, self._by_text.get(id_text(reference)))


def joint_names(category: Record) -> list[str]:
    """Some tools give only the number of joints."""
    names = category.get("keypoints") or []
    if type(names) is int and 0 < names <= _MOST_JOINTS:
        return [f"joint_{joint}" for joint in range(names)]
    if not isinstance(names, list) or not all(type(name) in (str, int) and name != "" for name in names):
        raise BadValue("its keypoints are not a list of the joints' names")
    return list(map(str, names))


def bones(category: Record) -> list[tuple[int, int]]:
    """The skeleton, counted from 0. COCO counts from 1, so a skeleton counts from 0 only if it has a 0."""
    names, skeleton = joint_names(category), category.get("skeleton") or []
    if not isinstance(skeleton, list) or not all(isinstance(bone, list) and len(bone) == 2 for bone in skeleton):
        raise BadValue("its skeleton is not a list of pairs")
    ends = [end for bone in skeleton for end in bone]
    if all(isinstance(end, str) and end in names for end in ends):
        joints = [names.index(end) for end in ends]
    else:
        given = numbers("skeleton", ends)
        joints = [int(end) if 0 in given else int(end) - 1 for end in given if math.isfinite(end) and end == int(end)]
    if len(joints) < len(ends) or not all(0 <= joint < len(names) for joint in joints):
        raise BadValue(f"its skeleton names a joint that is not among its {len(names)}")
    return list(zip(joints[::2], joints[1::2], strict=True))


def standard_category(category: Record) -> Record:
    """With a list of names and a skeleton from 1, as every reader of COCO files expects."""
    standard = dict(category)
    with contextlib.suppress(BadValue):
        if type(category.get("keypoints")) is int:
            standard["keypoints"] = joint_names(category)
        if category.get("skeleton"):
            standard["skeleton"] = [[one + 1, other + 1] for one, other in bones(category)]
    return standard


def standard_annotation(record: Record, joints: int | None) -> Record:
    """With numbers in the place of their texts, and flat keypoints. `joints` is the count of its category."""
    changes: Record = {}
    if record.get("bbox"):
        changes["bbox"] = numbers("bbox", record["bbox"])
        if len(changes["bbox"]) != 4:
            raise BadValue("its bbox is not four numbers")
    for key in ("area", "iscrowd", "num_keypoints"):
        if isinstance(record.get(key), str) and record[key].strip():
            changes[key] = number(key, record[key])
    if changes.get("iscrowd", record.get("iscrowd")) not in (None, "", 0, 1):
        raise BadValue("its iscrowd is not 0 or 1")
    if record.get("keypoints"):
        changes["keypoints"] = _flat_keypoints("keypoints", record["keypoints"], joints)
    for part in wholebody.PARTS:
        if record.get(part.key):
            changes[part.key] = _flat_keypoints(part.key, record[part.key], len(part.names))
            if len(changes[part.key]) != 3 * len(part.names):
                raise BadValue(f"its {part.key} has {len(changes[part.key]) // 3} points, and not {len(part.names)}")
    record.update(changes)  # A file can be larger than half of the memory, so there is no room for copies.
    return record


def _flat_keypoints(key: str, given: Any, joints: int | None) -> list[Any]:
    """x, y and a flag for each joint. A joint with no flag is visible, and one with a null is unlabelled."""
    if not isinstance(given, list):
        raise BadValue(f"its {key} are not a list of x, y, v")
    if any(isinstance(item, list) for item in given):
        points = [item or [None, None] for item in given]
    elif joints and len(given) == 2 * joints:
        points = [given[start : start + 2] for start in range(0, len(given), 2)]
    elif None not in given and not len(given) % 3:
        return numbers(key, given)
    else:
        points = [given[start : start + 3] for start in range(0, len(given), 3)]
        if len(points[-1]) < 3:
            raise BadValue(f"its {key} are not a list of x, y, v")
    flat: list[Any] = []
    for point in points:
        if not isinstance(point, list) or len(point) not in (2, 3):
            raise BadValue(f"its {key} are not a list of x, y, v")
        is_unlabelled = None in point or point == [0, 0]
        flat += [0, 0, 0] if is_unlabelled else [*point, 2][:3]
    return numbers(key, flat)


def has_parts(record: Record) -> bool:
    return any(record.get(part.key) for part in wholebody.PARTS)


def keypoints_of(record: Record, joints: int, with_parts: bool) -> np.ndarray:
    """As (joints, 3). A shorter skeleton is padded with unlabelled joints, and the parts of WholeBody come last."""
    keypoints = np.zeros((joints, 3))
    body = (record.get("keypoints") or ())[: 3 * joints]
    keypoints.ravel()[: len(body)] = body
    start = joints - wholebody.JOINTS
    for part in wholebody.PARTS if with_parts else ():
        if record.get(part.key) and record.get(part.valid_key, True):
            keypoints[start : start + len(part.names)] = np.reshape(record[part.key], (-1, 3))
        start += len(part.names)
    return keypoints


def keypoint_fields(keypoints: np.ndarray, body_joints: int, with_parts: bool) -> Record:
    """The reverse of `keypoints_of`."""
    fields: Record = {"keypoints": _flat(keypoints[:body_joints])}
    start = len(keypoints) - wholebody.JOINTS
    for part in wholebody.PARTS if with_parts else ():
        points = keypoints[start : start + len(part.names)]
        fields |= {part.key: _flat(points), part.valid_key: bool((points[:, 2] > 0).any())}
        start += len(part.names)
    return fields


def _flat(keypoints: np.ndarray) -> list[Any]:
    flat: list[Any] = keypoints.ravel().tolist()
    flat[2::3] = [int(flag) if float(flag).is_integer() else flag for flag in flat[2::3]]
    return flat


def box_around(keypoints: np.ndarray) -> np.ndarray:
    """x, y, width and height around the labelled joints, or zeros if there are none."""
    points = keypoints[(keypoints[:, 2] > 0) & np.isfinite(keypoints).all(1), :2]
    return np.r_[points.min(0), np.ptp(points, axis=0)] if len(points) else np.zeros(4)


def box_of(record: Record, keypoints: np.ndarray) -> np.ndarray:
    """The record's own box, or else the one around its outline, or around its joints."""
    if any(record.get("bbox") or ()):
        return np.array(record["bbox"], float)
    outline = polygons(record)
    if not outline:
        return box_around(keypoints)
    points = np.concatenate(outline)
    return np.r_[points.min(0), np.ptp(points, axis=0)]


def polygons(record: Record) -> list[np.ndarray]:
    """The outline as arrays of corners. A mask, or a value that is no outline, gives none."""
    outline = record.get("segmentation")
    if not isinstance(outline, list) or not outline:
        return []
    try:
        rings = outline if isinstance(outline[0], list) else [outline]
        return [np.array(ring, float).reshape(-1, 2) for ring in rings if ring]
    except (TypeError, ValueError, OverflowError):
        return []


def outline_area(record: Record) -> float | None:
    """The area of the record's polygons or of its mask, if it has either."""
    mask = record.get("segmentation")
    if isinstance(mask, dict):
        counts = _run_lengths(mask["counts"]) if isinstance(mask.get("counts"), str) else mask.get("counts")
        if not isinstance(counts, list) or not all(type(count) is int for count in counts):
            return None
        return sum(counts[1::2]) or None
    doubled = [abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) for x, y in (ring.T for ring in polygons(record))]
    return float(sum(doubled)) / 2 or None


def _run_lengths(text: str) -> list[int]:
    """Each character of a compressed mask has five bits of a number, and a sixth that says whether more follow."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - ord("0")
        value |= (bits & 0x1F) << shift
        shift += 5
        if bits & 0x20:
            continue
        if bits & 0x10:  # The number is negative.
            value -= 1 << shift
        counts.append(value + counts[-2] if len(counts) > 2 else value)  # Later ones are differences.
        value = shift = 0
    return counts
