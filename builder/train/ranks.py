"""Which rank this process is, and whether a training framework deals rows to the ranks itself."""

import sys
from collections.abc import Iterator
from types import FrameType

# Code in these modules runs through every row of a sampler or a stream, and keeps its own rank's share.
_DEALERS = {
    "accelerate.data_loader": "accelerate",
    "lightning.pytorch.overrides.distributed": "Lightning",
    "lightning.fabric.utilities.distributed": "Lightning",
    "pytorch_lightning.overrides.distributed": "Lightning",
    "lightning_fabric.utilities.distributed": "Lightning",
}
REMEDIES = {
    "accelerate": "Leave out rank and world_size, or keep this DataLoader out of accelerator.prepare().",
    "Lightning": "Leave out rank and world_size, or pass use_distributed_sampler=False to the Trainer.",
}


def of_torch() -> tuple[int, int] | None:
    """The rank and the world size of `torch.distributed`, if that has been started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def callers() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def dealer() -> str | None:
    """The framework that is calling us in order to deal out rows. None of them says so in any other way."""
    return next(filter(None, (_DEALERS.get(frame.f_globals.get("__name__", "")) for frame in callers())), None)


def lightning_epoch() -> int | None:
    """The epoch of the Lightning training loop that is calling, which tells a sampler but not a stream."""
    for frame in callers():
        if frame.f_globals.get("__name__", "").endswith(".loops.fit_loop") and "self" in frame.f_locals:
            trainer = frame.f_locals["self"].trainer
            return int(trainer.current_epoch) if trainer.training else None
    return None
