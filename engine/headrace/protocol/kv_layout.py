"""Says which KV blocks a sequence needs.

Layers with the same attention window form layer groups. A block holds the KV of one group's layers, and a sequence has
a block table for each group.

Recurrent layers have one state for each sequence instead, in its row of the batch. A sequence can resume only where
there is a snapshot of that state. A snapshot is cut into blocks, which count as further groups after the layer groups,
at the index of the last block of tokens that it covers.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from headrace_kernels import BLOCK_TOKENS

_UNBOUNDED = 2**40
_MAX_PADDING_FRACTION = 1 / 8


def group_layers(
    windows: Sequence[int | None], round_robin: bool = False, sizes: Sequence[int] | None = None
) -> list[list[int]]:
    """Splits the layers into the largest groups that leave little padding, since all blocks have one size.

    With `round_robin`, the groups take layers in turn, which keeps the padding low in each pipeline stage too.
    `sizes` says how much of a block each layer takes, if they differ.
    """
    layers_by_window: dict[int | None, list[int]] = {}
    for layer, window in enumerate(windows):
        layers_by_window.setdefault(window, []).append(layer)
    kinds = [(layers, max(sizes[layer] for layer in layers) if sizes else 1) for layers in layers_by_window.values()]
    total = sum(len(layers) * size for layers, size in kinds)
    smallest = max(size for _, size in kinds)

    def has_little_padding(capacity: int) -> bool:
        used = [len(layers) * size for layers, size in kinds]
        padding = [-(-len(layers) // (capacity // size)) * capacity - len(layers) * size for layers, size in kinds]
        if len({size for _, size in kinds}) == 1:
            return sum(padding) <= _MAX_PADDING_FRACTION * total
        # Small layers of full attention are little of the total, but most of what a long sequence holds.
        return all(own <= _MAX_PADDING_FRACTION * limit for own, limit in zip(padding, used, strict=True))

    capacities = {capacity for _, size in kinds for capacity in range(size, total + 1, size) if capacity >= smallest}
    capacity = max(filter(has_little_padding, capacities), default=smallest)

    groups = []
    for layers, size in kinds:
        group_size = capacity // size
        starts = range(0, len(layers), group_size)
        if round_robin:
            groups += [layers[first :: len(starts)] for first in range(len(starts))]
        else:
            groups += [layers[start : start + group_size] for start in starts]
    return groups


@dataclass(frozen=True, slots=True)
class KvLayout:
    windows: tuple[int | None, ...] = (None,)
    """The attention window of each layer group, the sink tokens included. None means full attention."""
    num_sink_tokens: int = 0
    max_chunk_tokens: int = _UNBOUNDED
    """The maximum number of tokens that one sequence computes in a step."""
    block_tokens: int = BLOCK_TOKENS
    state_bytes: int = 0
    """The size of a sequence's recurrent state on one rank, or 0 if there is none."""
    snapshot_blocks: int = 0
    """The number of blocks that a snapshot of the state takes, or 0 if it has no snapshots."""

    @property
    def has_state(self) -> bool:
        return self.state_bytes > 0

    @property
    def snapshot_groups(self) -> range:
        return range(len(self.windows), len(self.windows) + self.snapshot_blocks)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_tokens)

    def outside_window(self, group: int, num_full: int) -> range:
        """Returns the indices in a block table that no token after the first `num_full` blocks attends to."""
        window = self.windows[group]
        if window is None:
            return range(0)
        first = self.blocks_for(self.num_sink_tokens)
        return range(first, max(first, num_full - self.blocks_for(window - self.num_sink_tokens - 1)))

    def max_blocks_held(self, group: int) -> int:
        """Returns the maximum number of blocks of one layer group that a sequence holds at once."""
        window = self.windows[group]
        if window is None:
            return _UNBOUNDED
        sink_blocks = self.blocks_for(self.num_sink_tokens)
        window_blocks = self.blocks_for(window - self.num_sink_tokens - 1)
        step_blocks = self.blocks_for(self.block_tokens - 1 + self.max_chunk_tokens)
        return sink_blocks + window_blocks + step_blocks

    def peak_blocks(self, num_tokens: int) -> int:
        """Returns the maximum number of blocks that a sequence of this length holds at once."""
        return sum(min(self.blocks_for(num_tokens), self.max_blocks_held(group)) for group in range(len(self.windows)))

    def max_sequence_length(self, num_blocks: int, limit: int) -> int:
        """Returns the length of the longest sequence, up to `limit`, that fits in `num_blocks` blocks."""
        return bisect.bisect_right(range(1, limit + 1), num_blocks, key=self.peak_blocks)

    def max_new_tokens(self, num_blocks: int, limit: int, prompt_length: int, num_sequences: int) -> int:
        """Returns the maximum number of new tokens with which all sequences of one prompt fit together."""
        if num_sequences == 1:
            return limit - prompt_length
        num_groups = len(self.windows)
        shared_blocks, unshared_tokens = divmod(prompt_length - 1, self.block_tokens)
        # Each sequence keeps a spare block in each group for copy-on-write.
        blocks_per_sequence = (num_blocks // num_groups - shared_blocks) // num_sequences - 1
        with_sharing = blocks_per_sequence * self.block_tokens - unshared_tokens
        without_sharing = self.max_sequence_length(num_blocks // num_sequences - num_groups, limit) - prompt_length
        return min(max(with_sharing, without_sharing), limit - prompt_length)

    def needed_blocks(self, first: int, num_full: int) -> Iterator[tuple[int, int]]:
        """Yields (group, index) of each block from index `first` on that a token after `num_full` blocks needs."""
        for group in range(len(self.windows)):
            passed = self.outside_window(group, num_full)
            for index in (*range(first, min(passed.start, num_full)), *range(max(first, passed.stop), num_full)):
                yield group, index
        if num_full > first:
            for group in self.snapshot_groups:
                yield group, num_full - 1

    def longest_prefix(self, first: int, max_blocks: int, exists: Callable[[int, int], bool]) -> int:
        """Returns the length in blocks of the longest prefix, up to `max_blocks`, whose needed blocks all exist."""
        if self.has_state and not self.snapshot_blocks:
            return first
        num_full = self.longest_kv_prefix(first, max_blocks, exists)
        while self.has_state and num_full > first:
            ends = range(num_full, first, -1)
            end = next((end for end in ends if all(exists(group, end - 1) for group in self.snapshot_groups)), first)
            if end == num_full:
                break
            # A window needs other blocks at the snapshot's position.
            num_full = self.longest_kv_prefix(first, end, exists)
        return num_full

    def longest_kv_prefix(self, first: int, max_blocks: int, exists: Callable[[int, int], bool]) -> int:
        """Does what `longest_prefix` does, but asks only for keys and values."""
        num_full = max_blocks
        # Full attention needs every block, and every group needs the sinks, so the first gap in those ends the prefix.
        full = [group for group, window in enumerate(self.windows) if window is None]
        for index in range(first, num_full if full else min(num_full, self.blocks_for(self.num_sink_tokens))):
            groups = range(len(self.windows)) if index * self.block_tokens < self.num_sink_tokens else full
            if not all(exists(group, index) for group in groups):
                num_full = index
                break
        # A window needs only the last blocks. A gap among them shortens the prefix, which moves the window back.
        windowed = [group for group, window in enumerate(self.windows) if window is not None]
        for index in range(num_full - 1, first - 1, -1):
            groups = [group for group in windowed if index >= self.outside_window(group, num_full).stop]
            if not groups:
                break
            if not all(exists(group, index) for group in groups):
                num_full = index
        return max(num_full, first)
