"""What `verify` finds."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import counted


@dataclass(frozen=True)
class Problem:
    """One finding of `verify`.

    Attributes:
        shard: The file that it is about, from the root of the set.
        member: The member of that tar, if it is about one.
        message: The cause and the remedy.
        damage: False where the data is whole, as for a number that a spreadsheet rounded.
    """

    shard: str
    member: str | None
    message: str
    damage: bool = True

    def __str__(self) -> str:
        return self.message


@dataclass
class VerifyReport:
    """What `verify` found. Printing it gives the text that the command shows.

    Attributes:
        shards: The number of shards that were looked into.
        problems: Each finding, as a `Problem`.
        sampled_rows: The number of rows that were checked, if only a sample was.
    """

    shards: int = 0
    problems: list[Problem] = field(default_factory=list)
    sampled_rows: int | None = None

    @property
    def ok(self) -> bool:
        """Whether no problem is damage."""
        return not any(problem.damage for problem in self.problems)

    def __str__(self) -> str:
        damage = sum(problem.damage for problem in self.problems)
        verdict = counted(damage, "problem") if damage else "no damage"
        lines = [problem.message if problem.damage else f"Note: {problem.message}" for problem in self.problems]
        checked = counted(self.shards, "shard")
        if self.sampled_rows is not None:
            checked = f"a sample of {counted(self.sampled_rows, 'row')} in {checked}"
        return "\n".join([*lines, f"Checked {checked}: {verdict}."])

    def as_dict(self) -> dict[str, Any]:
        """Returns what `pose-shards verify --json` prints."""
        return {"ok": self.ok, **asdict(self)}
