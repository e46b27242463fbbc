"""`Schedule`: the one owner of the epoch, the rank and the position, for `Sampler`, `Loader` and streams."""

import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..errors import UsageError
from ..read import epochs, frameworks
from ..read.epochs import Epoch
from ..storage.workers import SharedIntegers

_RANK_SLOTS = 64  # Ranks that one process has started share its memory, so each counts in a slot of its own.
_NAME_BITS = 40


class Start(NamedTuple):
    """The place at which a pass over an epoch begins."""

    epoch: int
    position: int = 0  # In the order of the epoch, over all ranks.
    earlier: tuple[tuple[int, ...], ...] = ()  # With runs, the earlier passes, as `ranks.shares_in_runs` takes them.
    order_ranks: int | None = None  # The order of videos is made for a number of ranks, and a resumed epoch keeps it.


class Schedule:
    """Each pass is of the epoch after the last, unless `request` or `resume` has said otherwise.

    Those two calls can come in either order. A `StatefulDataLoader` keeps a state until its loop begins, and so loads
    it after the caller's `set_epoch`. If that state is of a loop that had finished, the loader then throws its first
    iterator away and begins another pass.
    """

    def __init__(self, readers: Iterable[Epoch] = (), rank: int | None = None, world: int | None = None) -> None:
        self._rank = None if rank is None else operator.index(rank)
        self._world = None if world is None else operator.index(world)
        self.torch_ranks_of_parent: tuple[int, int] | None = None  # A spawned worker cannot see them for itself.
        self.is_under_accelerate = False
        self._readers: dict[Epoch, int] = {}  # For each, how many of its `requests` have been noticed.
        self.start = Start(0)  # That of the pass that is running, or else of the next one.
        self.handed_out = 0  # This rank's rows since the start of the pass.
        self.used: int | None = None  # Of those, the rows that the training loop has got, if a `Loader` counts them.
        self.is_prefetched = False
        self.is_chosen = False  # The caller has chosen an epoch at some time.
        self._requested: int | None = None  # What `request` has asked for since the last pass.
        self._next: Start | None = None  # Where the next pass begins, unless that is simply the next epoch.
        self._iterators_since_resume: int | None = None  # None once a resumed pass has begun, and with no state.
        self._resumes_at_end = False
        self._has_begun = False
        self._shared_passes = SharedIntegers(*[0] * _RANK_SLOTS)
        for reader in readers:
            self.lead(reader)

    def lead(self, reader: Epoch) -> None:
        """Keep one more reader in this schedule's epoch."""
        if reader not in self._readers:
            self._readers[reader] = reader.requests - 1 if reader.was_given else reader.requests
            weakref.finalize(self, reader.take_back, id(self)).atexit = False

    def release_readers(self) -> None:
        """Put the readers back in the epoch that they had before this pass."""
        for reader in self._readers:
            reader.take_back(id(self))

    @property
    def torch_ranks(self) -> tuple[int, int]:
        """It is asked at each use, since Lightning starts `torch.distributed` after the loaders have been made."""
        return frameworks.torch_ranks() or self.torch_ranks_of_parent or (0, 1)

    def ranks(self) -> tuple[int, int]:
        """Return the rank whose rows we select, and the number of ranks."""
        if self.is_under_accelerate:
            if self._world not in (None, 1):
                raise UsageError(
                    "accelerate gives each rank a share of what this sampler yields, and the sampler yields one "
                    "rank's share already, so most rows would never come. Leave out rank and world_size, or keep "
                    "this DataLoader out of accelerator.prepare()."
                )
            return 0, 1
        if self._world == 1:
            return self._rank or 0, 1
        rank, world = self.torch_ranks
        return rank if self._rank is None else self._rank, world if self._world is None else self._world

    def notice_accelerate(self) -> None:
        if frameworks.is_accelerate_iterating():
            self.is_under_accelerate = True

    def request(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A state that was loaded for this very epoch stays in force."""
        self._requested = epoch
        self._next = None
        if self._iterators_since_resume is None or epoch != self.start.epoch:
            self.start = Start(epoch)
            self._iterators_since_resume = None
        self._tell_readers()

    def resume(self, saved: Start, is_finished: bool) -> None:
        requested = self._requested
        self.start = saved
        self._iterators_since_resume = 0
        self._resumes_at_end = is_finished
        self._next = None
        if requested is not None and requested > saved.epoch:
            self._next = Start(requested)
            if is_finished:
                self.start = self._next
        elif requested == saved.epoch and is_finished:
            self._next = saved  # Nothing is left of that epoch, so the loader's second pass is empty too.
        self._tell_readers()

    def _tell_readers(self) -> None:
        self.is_chosen = True
        self._has_begun = False
        self.handed_out, self.used = 0, None
        for reader in self._readers:
            reader.follow(self.start.epoch)
            self._readers[reader] = reader.requests

    def make_iterator(self) -> None:
        """Decide where the next pass begins. A loader may make iterators that it never uses."""
        self.notice_accelerate()
        given = [reader.own_number for reader, noticed in self._readers.items() if reader.requests != noticed]
        if self._iterators_since_resume is not None:
            self._iterators_since_resume += 1
            if self._iterators_since_resume > 1 and self._resumes_at_end and self._requested is None:
                self.start, self._iterators_since_resume = Start(self.start.epoch + 1), None
        elif given:
            self.request(given[-1])
        elif self._has_begun:
            self.start, self._next = self._next or Start(self.start.epoch + 1), None
        elif not self.is_chosen and (in_worker := epochs.pass_of_worker()):
            self.start = Start(self.count_pass(in_worker.name))  # The worker's copy of this schedule dies with it.
        self._has_begun = False
        self.handed_out, self.used = 0, None
        for reader in self._readers:
            reader.lend(self.start.epoch, id(self))

    def handing_out(self, numbers: Iterable[int]) -> Iterator[int]:
        """Pass on the rows of a pass, and count them. A loaded state is spent only when the first is asked for."""
        # A look at the first batch does not spend an epoch that the caller has set.
        may_be_a_look = self._requested is not None and self._next is None
        if may_be_a_look:
            self._next = Start(self.start.epoch)
        self._requested = self._iterators_since_resume = None
        self._has_begun = True
        self.is_prefetched = frameworks.is_prefetching()
        for number in numbers:
            self.handed_out += 1
            yield number
        if may_be_a_look:
            self._next = None

    def count_pass(self, name: int, at: int | None = None) -> int:
        """Return how many passes came before the one with this name, in this process or in its workers.

        With `at`, the count goes on from there. A slot holds the count and the name in one word, so the workers of a
        pass need no lock: each writes the same value.
        """
        cells, slot = self._shared_passes.cells, self.torch_ranks[0] % _RANK_SLOTS
        name = name % ((1 << _NAME_BITS) - 1) + 1
        passes, last_name = divmod(cells[slot], 1 << _NAME_BITS)
        if at is not None:
            passes = at + 1
        elif name != last_name:
            passes += 1
        cells[slot] = passes << _NAME_BITS | name
        return int(passes - 1)
