"""What we read of the insides of `datasets`, which tells a builder nothing of epochs, nodes or batches.

The private methods that we override are in builder.py and examples.py. Everything else that is private is here.
"""

import functools
import sys
import threading
from typing import Any

import datasets

from ..errors import UsageError
from . import frameworks

IS_VERSION_3 = datasets.__version__.startswith("3.")

_trials = threading.local()


def changed(what: str) -> UsageError:
    return UsageError(
        f"datasets {datasets.__version__} has changed {what}, so a stream could lose or repeat rows. "
        "Upgrade pose-shards, install an earlier datasets, or use ShardReader with ps.Sampler."
    )


def _private(dataset: Any, attribute: str) -> Any:
    if not hasattr(dataset, attribute):
        raise changed(f"the attribute {attribute} of its streams")
    return getattr(dataset, attribute)


def calling_dataset() -> Any:
    """The `IterableDataset` whose method is calling, or None."""
    return frameworks.calling_object(datasets.IterableDataset, "datasets")


def node_count(dataset: Any) -> int | None:
    """The `world_size` that `split_dataset_by_node` was given, if the dataset comes from there."""
    nodes = _private(dataset, "_distributed")
    return int(nodes.world_size) if nodes else None


def was_given_an_epoch(dataset: Any) -> bool:
    """Whether `set_epoch` has been called, which for the epoch 0 shows only where torch is installed.

    `datasets` then keeps the epoch in a tensor, and that counts the writes to it.
    """
    return bool(dataset.epoch or getattr(_private(dataset, "_epoch"), "_version", 0))


def is_splitting_by_node() -> bool:
    """Whether `shard_data_sources` is being called to take this node's share, and not a worker's or the user's."""
    return any(
        frame.f_code.co_name == "_prepare_ex_iterable_for_iteration" for frame in frameworks.callers_in("datasets")
    )


def pass_on_loaded_state(original: Any, copy: Any) -> None:
    state = _private(original, "_starting_state_dict")
    if state:
        copy.load_state_dict(state)


def share_progress(original: Any, copy: Any) -> None:
    """From now on, `original.state_dict()` gives the state of the pass that `copy` has begun."""
    _private(original, "_state_dict")
    original._state_dict = _private(copy, "_state_dict")


def keep_rows_decoded(dataset: Any) -> None:
    """Correct the features that datasets 3.6 gives the last step of a stream of ours, as that stream is made.

    They are wrong after `filter` and `rename_column`. It then sends decoded rows through Arrow, and after `filter` does
    not decode them again.
    """
    if not IS_VERSION_3:
        return
    step = dataset._ex_iterable
    mask = getattr(step, "mask_column_name", None)
    function = getattr(step, "function", None)
    is_renaming = (
        isinstance(function, functools.partial) and getattr(function.func, "__name__", "") == "_rename_columns_fn"
    )
    if mask and step.features:
        step._features = datasets.Features({name: feature for name, feature in step.features.items() if name != mask})
    elif is_renaming and step.ex_iterable.features:
        new_names, before = step.function.keywords["column_mapping"], step.ex_iterable.features
        step._features = datasets.Features({new_names.get(name, name): feature for name, feature in before.items()})


def is_trial_decoding(value: Any) -> bool:
    """Whether `datasets` calls `decode_example` only to learn if a list, as `batch` makes them, needs decoding.

    It decodes the first item and tests `decoded != item`, which no array can answer. Then it decodes that item again.
    If a later release does this in another place, that comparison raises.
    """
    caller = sys._getframe(3)  # Past `decode_example`, and the call of `decode_nested_example` for the item.
    if caller.f_code.co_name != "decode_nested_example" or caller.f_locals.get("first_elmt") is not value:
        return False
    is_second_call = getattr(_trials, "value", None) is value
    _trials.value = None if is_second_call else value
    return not is_second_call
