"""Lightning, accelerate and transformers' Trainer, each on two ranks."""

import json
from pathlib import Path

import pytest
from torch.utils.data import ConcatDataset, Subset

import pose_shards as ps

from checks import ROOT, torchrun

WORKING = [
    "lightning sampler", "lightning ranked sampler", "lightning stream", "lightning stream in a worker",
    "lightning stream in a persistent worker", "lightning reader",
    "accelerate sampler", "accelerate stream", "accelerate undispatched stream",
    "accelerate split stream", "accelerate split stream in a worker", "accelerate undispatched split stream",
    "accelerate renamed sampler", "accelerate renamed stream",
    "transformers reader", "transformers stream",
]  # fmt: skip
RESUMED = ["resumes stateful undispatched stream", "resumes stateful undispatched unordered stream"]
REFUSED = {
    "accelerate ranked sampler": "Leave out rank and world_size",
    "resumes undispatched stream": "use_stateful_dataloader=True",
    "accelerate undispatched stream split in four": "Leave out split_dataset_by_node",
}


def test_an_epoch_sees_each_row_once_and_the_next_has_a_new_order(shards):
    torchrun(ROOT / "tests/system/trainers.py", *WORKING, *RESUMED, *REFUSED)
    first, second = (json.loads(Path(f"seen.{rank}").read_text()) for rank in (0, 1))
    for case in WORKING:
        epochs = [first[case][:9] + second[case][:9], first[case][9:] + second[case][9:]]
        assert (list(map(sorted, epochs)), epochs[0] != epochs[1]) == ([list(range(18))] * 2, True), case
    for case in RESUMED:
        assert sorted(first[case] + second[case]) == list(range(18)), case
    for case, remedy in REFUSED.items():
        assert remedy in first[case], case


def test_a_sampler_over_torchs_wrappers_keeps_its_guarantees(shards):
    readers = [ps.ShardReader(shards, rows="pose", views=1) for _ in range(2)]
    sampler = ps.Sampler(ConcatDataset([Subset(readers[0], [4, 1, 2]), readers[1]]))
    sampler.set_epoch(3)
    assert (sorted(sampler), [reader.epoch for reader in readers]) == (list(range(9)), [3, 3])
    with pytest.raises(ps.UsageError, match="other data"):
        ps.Sampler(ConcatDataset([Subset(readers[0], [4, 1, 3]), readers[1]])).load_state_dict(sampler.state_dict())
