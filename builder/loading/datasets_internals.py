"""What we read of the insides of `datasets`, which tells a builder nothing of epochs, nodes or batches.

The private methods that we override are in builder.py and examples.py. Everything else that is private is here.
"""

import contextlib
import functools
import inspect
import itertools
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import datasets

from ..errors import UsageError
from ..read import epochs, frameworks

T = TypeVar("T")
IS_VERSION_3 = datasets.__version__.startswith("3.")

_naming = threading.Lock()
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


@contextlib.contextmanager
def optional_source_lock(builder: datasets.DatasetBuilder) -> Iterator[None]:
    """Let a builder be made or unpickled where its package is installed read-only.

    As the last step of both, datasets 3 makes a lock file beside the package. It then patches the modules that the
    builder imports, which ours do not need.
    """
    try:
        yield
    except OSError as error:
        package = Path(inspect.getfile(type(builder))).resolve().parent.parent
        if not IS_VERSION_3 or str(error.filename) != f"{package}.lock":
            raise


def calling_dataset() -> Any:
    """The `IterableDataset` whose method is calling, or None."""
    return frameworks.calling_object(datasets.IterableDataset, "datasets")


def is_splitting_by_node() -> bool:
    """Whether `shard_data_sources` is being called to take this node's share, and not a worker's or the user's."""
    return any(
        frame.f_code.co_name == "_prepare_ex_iterable_for_iteration" for frame in frameworks.callers_in("datasets")
    )


def is_saving_state() -> bool:
    """Return True if a stream's `state_dict` is calling. `datasets` also copies states for its own use."""
    code = datasets.IterableDataset.state_dict.__code__
    return any(frame.f_code is code for frame in frameworks.callers_in("datasets"))


class Pass:
    """A pass that an `IterableDataset` is beginning. Its rows may be read on other threads, which see no callers."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        nodes = _private(dataset, "_distributed")  # What `split_dataset_by_node` was given.
        self.node: int | None = int(nodes.rank) if nodes else None
        self.nodes: int | None = int(nodes.world_size) if nodes else None
        self.of_worker = epochs.pass_of_worker()
        self.lightning_epoch = frameworks.lightning_epoch()
        self.is_under_accelerate = frameworks.is_accelerate_iterating()
        self.is_dispatched = frameworks.is_accelerate_dispatching()
        steps = set(_step_names(_private(dataset, "_ex_iterable")))
        self.has_shuffle_buffer = "BufferShuffledExamplesIterable" in steps
        self.is_sliced = not steps.isdisjoint({"TakeExamplesIterable", "SkipExamplesIterable"})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pass":
        return self

    @property
    def given_epoch(self) -> int | None:
        """What `set_epoch` was given, if it has been called. For the epoch 0, that shows only where torch is installed.

        `datasets` then keeps the epoch in a tensor, and that counts the writes to it.
        """
        was_called = self._dataset.epoch or getattr(_private(self._dataset, "_epoch"), "_version", 0)
        return int(self._dataset.epoch) if was_called else None

    def remembered(self, name: str, value: T) -> T:
        """Return the first value that this dataset was given under a name. It goes with the dataset to its workers."""
        kept: T = vars(self._dataset).setdefault(f"_pose_shards_{name}", value)
        return kept

    def name(self) -> int:
        """Return a number that is new for each pass, and the same in all of its iterators and workers."""
        if self.of_worker:
            return self.of_worker.name
        state = _private(self._dataset, "_state_dict")  # Each pass has a new one.
        with _naming:
            last = vars(self._dataset).get("_pose_shards_pass")
            if last is None or last[0] is not state:
                last = self._dataset._pose_shards_pass = state, uuid.uuid4().int
        return int(last[1])

    def spend_loaded_state(self) -> None:
        """`datasets` would begin every later pass from a loaded state too, until `set_epoch` is called."""
        if _private(self._dataset, "_starting_state_dict"):
            self._dataset._starting_state_dict = None

    def keep_rows_decoded(self) -> None:
        """Correct the features that datasets 3.6 gives the last step of a stream of ours, as that stream is made.

        They are wrong after `filter` and `rename_column`. It then sends decoded rows through Arrow, and after `filter`
        does not decode them again.
        """
        if not IS_VERSION_3:
            return
        step = self._dataset._ex_iterable
        mask = getattr(step, "mask_column_name", None)
        function = getattr(step, "function", None)
        is_renaming = (
            isinstance(function, functools.partial) and getattr(function.func, "__name__", "") == "_rename_columns_fn"
        )
        if mask and step.features:
            step._features = datasets.Features(
                {name: feature for name, feature in step.features.items() if name != mask}
            )
        elif is_renaming and step.ex_iterable.features:
            new_names, before = step.function.keywords["column_mapping"], step.ex_iterable.features
            step._features = datasets.Features({new_names.get(name, name): feature for name, feature in before.items()})


def _step_names(step: Any) -> Iterator[str]:
    yield type(step).__name__
    for inner in getattr(step, "ex_iterables", None) or [getattr(step, "ex_iterable", None)]:
        if inner is not None:
            yield from _step_names(inner)


def is_trial_decoding(value: Any) -> bool:
    """Whether `datasets` calls `decode_example` only to learn if a list, as `batch` makes them, needs decoding.

    It decodes the first item and tests `decoded != item`, which no array can answer. Then it decodes that item again.
    If a later release does this in another place, that comparison raises.
    """
    # The innermost caller decodes the item, and the next one its list.
    of_list = next(itertools.islice(frameworks.callers_in("datasets"), 1, None), None)
    if of_list is None or of_list.f_code.co_name != "decode_nested_example":
        return False
    if of_list.f_locals.get("first_elmt") is not value:
        return False
    is_second_call = getattr(_trials, "value", None) is value
    _trials.value = None if is_second_call else value
    return not is_second_call
