"""Dividing a change among commits, so that readers get a whole version after each of them.

Readers follow the manifests and the card. Files that those do not name can arrive early and leave late.
"""

import collections
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass

from ...errors import UsageError
from ...storage.hub_branch import Commit

MOST_FILES = 100  # In one commit, as the Hub advises.
MOST_IN_A_FOLDER = 9_950  # The Hub allows 10,000 entries, and subfolders count too.


@dataclass(frozen=True)
class Steps:
    """The operations of a change, by when they may happen."""

    early: Commit  # Files at paths that no reader follows yet.
    switch: Commit  # The manifests, the card, and the files that change in place.
    late: Commit  # Files that no reader follows any more.

    def __len__(self) -> int:
        return len(self.early) + len(self.switch) + len(self.late)


def commits_of(steps: Steps) -> list[Commit]:
    """As few commits as there can be. The switch shares its commit with the last early and the first late files."""
    commits = _batches(steps.early)
    if steps.switch and commits and len(commits[-1]) + len(steps.switch) <= MOST_FILES:
        commits[-1] = {**commits[-1], **steps.switch}
    elif steps.switch:
        commits.append(steps.switch)
    late = list(steps.late.items())
    if commits:
        room = max(MOST_FILES - len(commits[-1]), 0)
        commits[-1] = {**commits[-1], **dict(late[:room])}
        late = late[room:]
    return commits + _batches(dict(late))


def _batches(changes: Commit) -> list[Commit]:
    items = list(changes.items())
    return [dict(items[start : start + MOST_FILES]) for start in range(0, len(items), MOST_FILES)]


def check_folder_sizes(files: Iterable[str], commits: Iterable[Commit]) -> None:
    """The Hub's limit holds after each commit, also while old and new indexes are both there."""
    present = set(files)
    for commit in commits:
        for path, content in commit.items():
            if content is not None:
                present.add(path)
            elif path.endswith("/"):
                present = {each for each in present if not each.startswith(path)}
            else:
                present.discard(path)
        for folder, count in collections.Counter(map(posixpath.dirname, present)).most_common(1):
            if count > MOST_IN_A_FOLDER:
                raise UsageError(
                    f"The folder {folder or '.'}/ would hold more than {MOST_IN_A_FOLDER:,} files during this "
                    "upload, which is the Hub's limit, so it was stopped. Pack into larger shards and publish to a "
                    "new repo, or replace fewer shards at a time."
                )
