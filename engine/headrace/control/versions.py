"""The default versions of weight updates."""

from dataclasses import dataclass
from typing import Self

_MAX_TAKEN = 1024


@dataclass(frozen=True)
class VersionCounter:
    """Counts updates, and skips the numbers that the operator has already used as versions."""

    count: int = 0
    taken: tuple[int, ...] = ()
    """The numbers above the count that have been versions, in ascending order."""

    def next_default(self) -> str:
        number = self.count + 1
        while number in self.taken:
            number += 1
        return str(number)

    def after_update(self, given_version: str | None) -> Self:
        count = self.count + 1 if given_version else int(self.next_default())
        return type(self)(count, self.taken).after_naming(given_version or str(count))

    def after_naming(self, version: str) -> Self:
        """Marks a version as used. If too many are marked, the count jumps to the lowest, so that none is repeated."""
        numbers = set(self.taken)
        if version.isdecimal():
            numbers.add(int(version))
        taken = sorted(number for number in numbers if number > self.count)
        if len(taken) > _MAX_TAKEN:
            return type(self)(taken[0], tuple(taken[1:]))
        return type(self)(self.count, tuple(taken))
