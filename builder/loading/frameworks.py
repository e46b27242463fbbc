"""What training frameworks do around us: the ranks, who deals rows to them, and the epoch.

Lightning and accelerate tell a sampler or a stream none of this, so it is read from the call stack. Frames are
recognised by their package and by public names only, so that it does not matter how a framework names its modules.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

ACCELERATE = "accelerate"
LIGHTNING = "Lightning"
REMEDIES = {
    ACCELERATE: "Leave out rank and world_size, or keep this DataLoader out of accelerator.prepare().",
    LIGHTNING: "Leave out rank and world_size, or pass use_distributed_sampler=False to the Trainer.",
}
_LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_TRAINER_MODULES = ("lightning.pytorch", "pytorch_lightning")


def torch_ranks() -> tuple[int, int] | None:
    """The rank and the world size of `torch.distributed`, if that has been started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def callers_in(*packages: str) -> Iterator[FrameType]:
    """The frames on the stack whose code belongs to one of these packages, from the innermost out."""
    frame = sys._getframe().f_back
    while frame is not None:
        package = frame.f_globals.get("__package__") or frame.f_globals.get("__name__") or ""
        if package.partition(".")[0] in packages:
            yield frame
        frame = frame.f_back


def calling_object(kind: type, *packages: str) -> Any:
    """The innermost object of this class whose method, in one of these packages, is on the stack. Else None."""
    for frame in callers_in(*packages):
        if "self" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), kind):
            return frame.f_locals["self"]
    return None


def sharding_framework() -> str | None:
    """The framework that is running through all of our rows in order to keep its own rank's share, if one is."""
    # accelerate iterates over our objects, and takes their length, only in its wrappers of loaders and samplers.
    if any(frame.f_code.co_name in ("__iter__", "__next__", "__len__") for frame in callers_in("accelerate")):
        return ACCELERATE
    samplers = sys.modules.get("torch.utils.data.distributed")
    if samplers and calling_object(samplers.DistributedSampler, *_LIGHTNING_PACKAGES) is not None:
        return LIGHTNING
    return None


def lightning_epoch() -> int | None:
    """The epoch of the Lightning trainer that is calling. It tells a sampler the epoch, but not a stream."""
    for module in _TRAINER_MODULES:
        trainer_class = getattr(sys.modules.get(module), "Trainer", None)
        trainer = trainer_class and calling_object(trainer_class, *_LIGHTNING_PACKAGES)
        if trainer is not None and trainer.training:
            return int(trainer.current_epoch)
    return None
