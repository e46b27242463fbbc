"""Stream the demo data, and print a row. Run `pose-shards demo` in the same folder first."""

import numpy as np

from pose_shards import load_dataset

row = next(iter(load_dataset("pose_shards.py", split="train", streaming=True)))

print(row["key"], "label", row["label"])
for name in ("rgb", "seg", "depth"):
    print(f"  {name}: {row[name].mode} image, {row[name].width} x {row[name].height}")
for name, array in row["npz"].items():
    print(f"  npz.{name}: {array.dtype} {array.shape}")

npz = row["npz"]
pixels = (npz["keypoints3d"] @ npz["R"].T + npz["t"]) @ npz["K"].T
error = np.abs(pixels[:, :2] / pixels[:, 2:] - npz["keypoints2d"]).max()
print(f"The camera projects the 3D keypoints onto the 2D ones within {error:.1g} pixels.")
