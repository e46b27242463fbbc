"""Two epochs on each rank under each framework, with default settings. It writes the keys that every step saw."""

import copy
import json
import os
import sys
from unittest import mock

import accelerate
import lightning
import torch
import transformers
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

import pose_shards as ps

reader = ps.ShardReader("shards", columns=[])


def source(kind):
    if "stream" not in kind:
        return reader
    options = {} if "unordered" in kind else {"shuffle": 0, "even": "pad"}
    stream = ps.load_dataset(reader, streaming=True, **options)
    if "split" in kind:
        stream = split_dataset_by_node(stream, int(os.environ["RANK"]), 4 if "four" in kind else 2)
    return stream.map(lambda row: row) if "mapped" in kind else stream


def loader(kind):
    options = {"rank": int(os.environ["RANK"]), "world_size": 2} if kind == "ranked sampler" else {}
    sampler = ps.Sampler(reader, **options) if "sampler" in kind else None
    workers = {"num_workers": 1, "persistent_workers": "persistent" in kind} if "worker" in kind else {}
    return DataLoader(source(kind), 3, sampler=sampler, collate_fn=numbers, **workers)


def numbers(rows):
    return {"rows": torch.tensor([row["pose_id"] * 3 + int(row["view"][-1]) for row in rows])}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, rows):
        self.seen += rows.tolist()
        return {"loss": self.weight.sum()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def under_lightning(kind, model):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, **quiet).fit(model, loader(kind))


def prepared(kind, batches):
    config = accelerate.DataLoaderConfiguration(
        dispatch_batches=False if "undispatched" in kind else None, use_stateful_dataloader="stateful" in kind
    )
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(batches)


def under_accelerate(kind, model):
    batches = prepared(kind, loader(kind))
    with mock.patch.dict(vars(accelerate.data_loader), {"__name__": "accelerate.other"} if "renamed" in kind else {}):
        for _ in range(2):
            for batch in batches:
                model(**batch)


def under_resumes(kind, model):
    """One epoch under accelerate, which is stopped after each step and resumed from a saved state."""
    state = None
    for is_last in (False, False, True):
        plain = loader(kind)
        batches = prepared(kind, plain)
        keeper = batches if "stateful" in kind else plain.dataset
        if state:
            keeper.load_state_dict(state)
        for batch in batches:
            model(**batch)
            state = copy.deepcopy(keeper.state_dict())
            if not is_last:
                break


def under_transformers(kind, model):
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=3, max_steps=6, remove_unused_columns=False, disable_tqdm=True
    )
    transformers.Trainer(model, arguments, numbers, source(kind)).train()


found = {}
for case in sys.argv[1:]:
    framework, _, kind = case.partition(" ")
    try:
        globals()[f"under_{framework}"](kind, model := Model())
        found[case] = model.seen
    except ps.UsageError as error:
        found[case] = str(error)
with open(f"seen.{os.environ['RANK']}", "w") as file:
    json.dump(found, file)
