"""Fit a tiny keypoint model to crops of the demo data, on one process or many, and resume in the middle of an epoch.

python examples/train.py data
torchrun --nproc-per-node 2 examples/train.py data --checkpoint run.pt
"""

import argparse
import os

import torch
from torch import distributed, nn

import pose_shards as ps

SIZE = 64


def example(batch):
    images = batch["rgb"].permute(0, 3, 1, 2).float() / 255
    return images, batch["npz"]["keypoints2d"].float().flatten(1) / SIZE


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

    rows = ps.ShardReader(args.source, columns=["rgb", "npz"])
    train, validation = rows.partition([0.8, 0.2], by="pose", seed=0)
    train = train.crop(SIZE, box="keypoints", rotate=20, scale=(0.9, 1.2), flip=0.5, seed=0)
    sampler = ps.Sampler(train, seed=0)
    loader = ps.Loader(train, 8, sampler, workers=1, tensors=True)
    validation = ps.Loader(validation.crop(SIZE, box="keypoints"), 32, range(len(validation)), workers=0, tensors=True)

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 5, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 2 * len(rows.geometry.joints)))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    if args.checkpoint and os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint, weights_only=True)
        for name, part in (("model", model), ("optimizer", optimizer), ("loader", loader)):
            part.load_state_dict(saved[name])
    shared = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model

    steps = 0
    for epoch in range(sampler.epoch, args.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            images, points = example(batch)
            optimizer.zero_grad()
            nn.functional.l1_loss(shared(images), points).backward()
            optimizer.step()
            steps += 1
            if args.keys:
                with open(f"{args.keys}.{sampler.rank}", "a") as file:
                    file.writelines(f"{epoch} {key}\n" for key in batch["key"])
            if args.checkpoint and sampler.rank == 0:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "loader": loader.state_dict(),
                }
                torch.save(state, args.checkpoint + ".part")
                os.replace(args.checkpoint + ".part", args.checkpoint)
            if steps == args.steps:
                return
        if sampler.rank == 0:
            with torch.no_grad():
                errors = [(model(images) - points).abs().mean(1) for images, points in map(example, validation)]
            print(f"epoch {epoch}: validation error {torch.cat(errors).mean():.4f} of the crop's width")


if __name__ == "__main__":
    main()
    if distributed.is_initialized():
        distributed.destroy_process_group()
