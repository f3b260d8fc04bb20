"""Which blocks a sequence needs. Layers with the same window form groups, and a block holds one group's layers."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from headrace_kernels import BLOCK_TOKENS

_UNBOUNDED = 2**40
_MOST_PADDING = 1 / 8


def group_layers(windows: Sequence[int | None], deals: bool = False) -> list[list[int]]:
    """All blocks have one size. So this makes the largest groups that leave few of their places empty.

    If it `deals` the layers out in turn, that also holds for each stage of a pipeline.
    """
    kinds = [[layer for layer, own in enumerate(windows) if own == window] for window in dict.fromkeys(windows)]
    size = max(
        size
        for size in range(1, len(windows) + 1)
        if sum(-len(layers) % size for layers in kinds) <= _MOST_PADDING * len(windows)
    )
    size = min(size, max(map(len, kinds)))
    if deals:
        return [layers[turn::count] for layers in kinds for count in [-(-len(layers) // size)] for turn in range(count)]
    return [layers[start : start + size] for layers in kinds for start in range(0, len(layers), size)]


@dataclass(frozen=True, slots=True)
class KvLayout:
    windows: tuple[int | None, ...] = (None,)
    """Of each group, with the sinks. None attends to everything."""
    sinks: int = 0
    chunk: int = _UNBOUNDED
    """The most tokens that one sequence computes in a step."""
    block_tokens: int = BLOCK_TOKENS

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_tokens)

    def passed(self, group: int, num_full: int) -> range:
        """The indices in a table that no token after the first `num_full` blocks attends to."""
        if (window := self.windows[group]) is None:
            return range(0)
        first = self.blocks_for(self.sinks)
        return range(first, max(first, num_full - self.blocks_for(window - self.sinks - 1)))

    def max_held(self, group: int) -> int:
        if (window := self.windows[group]) is None:
            return _UNBOUNDED
        return sum(map(self.blocks_for, (self.sinks, window - self.sinks - 1, self.block_tokens - 1 + self.chunk)))

    def peak(self, num_tokens: int) -> int:
        """The most blocks that a sequence of this length holds at once."""
        return sum(min(self.blocks_for(num_tokens), self.max_held(group)) for group in range(len(self.windows)))

    def longest(self, num_blocks: int, limit: int) -> int:
        """The longest sequence, up to `limit`, that so many blocks can serve."""
        return bisect.bisect_right(range(1, limit + 1), num_blocks, key=self.peak)

    def room(self, num_blocks: int, limit: int, prompt_length: int, num_sequences: int) -> int:
        """The most new tokens with which all the sequences of one prompt fit together."""
        if num_sequences == 1:
            return limit - prompt_length
        groups, (shared, rest) = len(self.windows), divmod(prompt_length - 1, self.block_tokens)
        # Each sequence keeps a block of each group for copying.
        sharing = ((num_blocks // groups - shared) // num_sequences - 1) * self.block_tokens - rest
        apart = self.longest(num_blocks // num_sequences - groups, limit) - prompt_length
        return min(max(sharing, apart), limit - prompt_length)

    def needed(self, first: int, num_full: int) -> Iterator[tuple[int, int]]:
        """(group, index) of the blocks, from index `first` on, with which a sequence can go on after `num_full`."""
        for group in range(len(self.windows)):
            passed = self.passed(group, num_full)
            for index in (*range(first, min(passed.start, num_full)), *range(max(first, passed.stop), num_full)):
                yield group, index

    def reach(self, first: int, most: int, exists: Callable[[int, int], bool]) -> int:
        """The largest `num_full`, up to `most`, whose needed blocks all exist."""
        full = [group for group, window in enumerate(self.windows) if window is None]
        for index in range(first, most if full else min(most, self.blocks_for(self.sinks))):
            groups = range(len(self.windows)) if index * self.block_tokens < self.sinks else full
            if not all(exists(group, index) for group in groups):
                most = index
                break
        windowed, index = [group for group, window in enumerate(self.windows) if window is not None], most - 1
        while index >= first and (groups := [one for one in windowed if index >= self.passed(one, most).stop]):
            if not all(exists(group, index) for group in groups):
                most = index
            index -= 1
        return max(most, first)
