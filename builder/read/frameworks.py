"""What training frameworks do around us and tell nobody. Every look at the call stack goes through this module.

Frames are recognised by their package and by plain words, so it does not matter how a framework names its modules.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_TRAINER_MODULES = ("lightning.pytorch", "pytorch_lightning")


def torch_ranks() -> tuple[int, int] | None:
    """Return the rank and the world size of `torch.distributed`, if that has been started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def torch_worker() -> Any:
    """Return torch's `WorkerInfo` in a worker of a DataLoader, and None elsewhere."""
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data and torch_data.get_worker_info()


def callers_in(*packages: str) -> Iterator[FrameType]:
    """Yield the frames on the stack whose code belongs to one of these packages, from the innermost out."""
    frame = sys._getframe().f_back
    while frame is not None:
        package = frame.f_globals.get("__package__") or frame.f_globals.get("__name__") or ""
        if package.partition(".")[0] in packages:
            yield frame
        frame = frame.f_back


def _calling_objects(*packages: str) -> Iterator[Any]:
    for frame in callers_in(*packages):
        if "self" in frame.f_code.co_varnames:
            yield frame.f_locals.get("self")


def calling_object(kind: type, *packages: str) -> Any:
    """Return the innermost object of this class whose method, in one of these packages, is on the stack."""
    return next((caller for caller in _calling_objects(*packages) if isinstance(caller, kind)), None)


def torch_fetcher() -> Any:
    """Return the object with which a DataLoader is fetching rows. It makes a new one for each pass, in each worker."""
    if "torch.utils.data" not in sys.modules:
        return None
    return next((frame.f_locals.get("self") for frame in callers_in("torch") if frame.f_code.co_name == "fetch"), None)


def is_stateful_loader_calling() -> bool:
    """Return True if a `StatefulDataLoader` is calling. It matches each state with its batch, so it stays exact."""
    return any(callers_in("torchdata"))


def is_accelerate_iterating() -> bool:
    """Return True if accelerate is running through all of our rows, in order to keep its own rank's share."""
    return any(frame.f_code.co_name in ("__iter__", "__next__", "__len__") for frame in callers_in("accelerate"))


def is_accelerate_dispatching() -> bool:
    """Return True if accelerate reads the batches of several ranks here. It takes a state in the middle of those."""
    _, world = torch_ranks() or (0, 1)
    return world > 1 and any("Dispatcher" in type(caller).__name__ for caller in _calling_objects("accelerate"))


def is_prefetching() -> bool:
    """Return True if the calling loader takes row numbers before the training loop needs them."""
    callers = (type(caller).__name__ for caller in _calling_objects("torch", "torchdata"))
    return any("MultiProcessing" in name for name in callers) or is_accelerate_iterating()


def is_lightning_calling() -> bool:
    return any(callers_in(*_LIGHTNING_PACKAGES))


def lightning_epoch() -> int | None:
    """Return the epoch of the Lightning trainer that is calling. It tells a sampler the epoch, but not a stream."""
    for module in _TRAINER_MODULES:
        trainer_class = getattr(sys.modules.get(module), "Trainer", None)
        trainer = trainer_class and calling_object(trainer_class, *_LIGHTNING_PACKAGES)
        if trainer is not None and trainer.training:
            return int(trainer.current_epoch)
    return None
