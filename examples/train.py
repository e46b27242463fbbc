"""Fit a tiny keypoint model to the demo data, on one process or many, and resume in the middle of an epoch.

python examples/train.py data
torchrun --nproc-per-node 2 examples/train.py data --checkpoint run.pt
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

import pose_shards as ps


def example(row):
    image = torch.from_numpy(row["rgb"]).permute(2, 0, 1).float() / 255
    return row["key"], image, torch.from_numpy(row["npz"]["keypoints2d"]).float().flatten() / image.shape[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--checkpoint", help="resume from this file if it exists, and write it after each step")
    parser.add_argument("--steps", type=int, help="stop after this many steps, as a time limit would")
    parser.add_argument("--keys", help="note the rows that each rank trains on, in KEYS.<rank>")
    args = parser.parse_args()
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")

    rows = ps.ShardReader(args.source, columns=["rgb", "npz"], transform=example)
    train, validation = rows.partition([0.8, 0.2], by="pose", seed=0)
    sampler = ps.Sampler(train, seed=0)
    loader = DataLoader(train, batch_size=8, sampler=sampler, num_workers=1)

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 5, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, len(train[0][2])))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    if args.checkpoint and os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint, weights_only=True)
        for name, part in (("model", model), ("optimizer", optimizer), ("sampler", sampler)):
            part.load_state_dict(saved[name])
    shared = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model

    steps = 0
    for epoch in range(sampler.epoch, args.epochs):
        sampler.set_epoch(epoch)
        consumed = 0  # The loader takes indices ahead of this loop, so count the rows that were really used.
        for keys, images, points in loader:
            optimizer.zero_grad()
            nn.functional.l1_loss(shared(images), points).backward()
            optimizer.step()
            consumed, steps = consumed + len(keys), steps + 1
            if args.keys:
                with open(f"{args.keys}.{sampler.rank}", "a") as file:
                    file.writelines(f"{epoch} {key}\n" for key in keys)
            if args.checkpoint and sampler.rank == 0:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "sampler": sampler.state_dict(consumed),
                }
                torch.save(state, args.checkpoint + ".part")
                os.replace(args.checkpoint + ".part", args.checkpoint)
            if steps == args.steps:
                return
        if sampler.rank == 0:
            with torch.no_grad():
                errors = [(model(images) - points).abs().mean(1) for _, images, points in DataLoader(validation, 32)]
            print(f"epoch {epoch}: validation error {torch.cat(errors).mean():.4f} of the image's width")


if __name__ == "__main__":
    main()
    if distributed.is_initialized():
        distributed.destroy_process_group()
