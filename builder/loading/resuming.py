"""Where each loop over a sampler begins, given the calls of `set_epoch` and `load_state_dict` before it."""

from typing import NamedTuple


class Start(NamedTuple):
    """The place at which a pass over an epoch begins."""

    epoch: int
    position: int = 0  # In the order of the epoch, over all ranks.
    earlier: tuple[tuple[int, ...], ...] = ()  # With runs, the earlier passes, as `dealing.shares_in_runs` takes them.


class Schedule:
    """A loop begins at the start of the current epoch, unless a state has been loaded.

    The two calls can come in either order. A `StatefulDataLoader` keeps a state until its loop begins, and so loads it
    after the caller's `set_epoch`. If that state is of a loop that had finished, the loader then throws its first
    iterator away and begins another pass, which must be of the epoch that the caller asked for.
    """

    def __init__(self) -> None:
        self.current = Start(0)  # That of the pass that is running, or else of the next one.
        self.is_resuming = False  # `current` comes from a state, and no row of it has been handed out yet.
        self._requested_epoch: int | None = None  # What `set_epoch` has asked for since the last pass.
        self._after_resume: Start | None = None  # The pass after the resumed one, if `set_epoch` came before the state.

    def request(self, epoch: int) -> None:
        """A state that was loaded for this very epoch stays in force."""
        self._requested_epoch = epoch
        self._after_resume = None
        if not (self.is_resuming and epoch == self.current.epoch):
            self.current = Start(epoch)
            self.is_resuming = False

    def resume(self, saved: Start, is_finished: bool) -> None:
        requested = self._requested_epoch
        self.current = saved
        self.is_resuming = True
        self._after_resume = None
        if requested is not None and requested > saved.epoch:
            self._after_resume = Start(requested)
            if is_finished:
                self.current = self._after_resume
        elif requested == saved.epoch and is_finished:
            self._after_resume = saved  # Nothing is left of that epoch, so the loader's second pass is empty too.

    def make_iterator(self) -> None:
        if not self.is_resuming:
            self.current = self._after_resume or Start(self.current.epoch)

    def first_row(self) -> None:
        """A loader may make iterators that it never uses, so a loaded state is spent only here."""
        self.is_resuming = False
        self._requested_epoch = None
