"""Keeps the recurrent states of running sequences, and snapshots of them for the prefix cache.

A sequence's state lies in its row of the batch, and always covers exactly its computed tokens. It cannot be taken
back, so a draft leaves it as it is, and the accepted tokens are computed again with the next step.

A snapshot is large, so there are few: where a prompt's last full block ends, where it parts from cached tokens, at
intervals, and at the answer's latest full block. Prefill chunks are cut at these points. The snapshot is then copied
before the sequence's next step, when the state is certain, and can be found only by steps that are planned later.
"""

from headrace.kv.manager import KvCacheManager, PrefixHit
from headrace.kv.retention import retentions_by_block
from headrace.scheduling.plan import StepBuilder
from headrace.scheduling.state import Sequence
from headrace.scheduling.step import StateCopy

_MIN_INTERVAL_BLOCKS = 32
_NUM_REMEMBERED = 2
"""A chat's next turn goes on from the answer's last snapshot, or from the prompt's if the template rewrites answers."""


class RecurrentStates:
    def __init__(self, kv: KvCacheManager, max_num_tokens: int) -> None:
        self._kv = kv
        self._copies: list[StateCopy] = []
        self._held_blocks: list[int] = []
        """The blocks that `_copies` read or write. Nothing that the same step plans may evict them."""
        # Snapshots at intervals take at most half as many blocks as the tokens' keys and values.
        self._interval = max(
            2 * kv.layout.snapshot_blocks // kv.num_layer_groups,
            max_num_tokens // kv.block_tokens,
            _MIN_INTERVAL_BLOCKS,
        )

    def adopt(self, sequence: Sequence, prefix: PrefixHit) -> None:
        """Fills the sequence's row from the snapshot of a prefix hit that it has just adopted."""
        sequence.branch_point = prefix.num_kv_blocks
        if snapshot := sequence.blocks.adopted_snapshot:
            sequence.blocks.adopted_snapshot = ()
            self._held_blocks += snapshot
            self._copies.append(StateCopy("load", snapshot, [_row_of(sequence)]))
            self._remember(sequence, prefix.num_full_blocks)

    def fork(self, parents: dict[Sequence, Sequence]) -> None:
        """Gives each sequence the state that its parent has before the next step."""
        if moves := [(_row_of(parent), _row_of(child)) for child, parent in parents.items() if child is not parent]:
            sources, targets = zip(*moves, strict=True)
            self._copies.append(StateCopy("fork", sources, targets))

    def max_chunk(self, sequence: Sequence) -> int:
        """Says how many tokens the sequence may compute before its state must be copied."""
        start = sequence.num_computed_tokens
        size = self._kv.block_tokens
        stops = [sequence.length, sequence.request.fork_at or 0]
        if self._keeps_blocks(sequence):
            next_interval = (start // size // self._interval + 1) * self._interval
            stops += [point * size for point in (next_interval, sequence.branch_point, self._prompt_point(sequence))]
            if sequence.request.params.num_sequences == 1:
                stops.append((sequence.length - 1) // size * size)
        return min((stop - start for stop in stops if stop > start), default=0)

    def finish_step(self, builder: StepBuilder) -> None:
        """Plans the step's snapshots, and hands it all copies. Nothing may allocate blocks for the step afterwards."""
        decodes = builder.fast_decodes
        for sequence, start in zip(decodes.sequences, decodes.starts, strict=True):
            self._save_if_due(sequence, start, is_last_chunk=True)
        for scheduled in builder.scheduled:
            self._save_if_due(scheduled.sequence, scheduled.start, scheduled.samples)
        builder.state_copies = self._copies
        self._copies = []
        while self._held_blocks:
            self._kv.tiers.release(self._held_blocks.pop())

    def keep_snapshots(self, sequence: Sequence, is_preempted: bool) -> None:
        """Treats a leaving sequence's latest snapshots as its other blocks: as just used, and with its retention."""
        kv = self._kv
        params = sequence.request.params
        for num_full in sequence.snapshots:
            hashes = kv.snapshot_hashes(sequence.blocks, sequence.token_ids, num_full)
            claims = retentions_by_block(params.retention, num_full, kv.block_tokens)[-1] if params.retention else ()
            for block_hash in hashes:
                if claims:
                    kv.claim(block_hash, claims, params.tenant)
                if (block := kv.pool.blocks_by_hash.get(block_hash)) is not None:
                    kv.pool.touch(block)
                    kv.tiers.release(block, is_preempted)
            if kv.tiers.storage and kv.tiers.storage.write_policy == "write_through":
                kv.tiers.save_later(hashes)
        sequence.snapshots.clear()

    def _keeps_blocks(self, sequence: Sequence) -> bool:
        kv = self._kv
        is_wanted = kv.prefix_caching or sequence.request.params.session is not None or kv.tiers.host.capacity > 0
        return is_wanted and kv.layout.snapshot_blocks > 0

    def _prompt_point(self, sequence: Sequence) -> int:
        """Returns the number of the prompt's full blocks. Its last token is left out, since that is always computed."""
        return (len(sequence.request.params.prompt_token_ids) - 1) // self._kv.block_tokens

    def _is_lasting(self, sequence: Sequence, num_full: int) -> bool:
        return num_full in (sequence.branch_point, self._prompt_point(sequence)) or num_full % self._interval == 0

    def _save_if_due(self, sequence: Sequence, start: int, is_last_chunk: bool) -> None:
        kv = self._kv
        num_full, offset = divmod(start, kv.block_tokens)
        if offset or not num_full or start > len(sequence.token_ids):
            return
        is_lasting = self._is_lasting(sequence, num_full)
        # Each of several sequences would need snapshots of its own, and beams change their tokens.
        is_alone = sequence.request.params.num_sequences == 1
        is_due = is_lasting if num_full <= self._prompt_point(sequence) else is_alone and (is_lasting or is_last_chunk)
        if not (is_due and self._keeps_blocks(sequence)):
            return
        hashes = kv.snapshot_hashes(sequence.blocks, sequence.token_ids, num_full)
        if not all(block_hash in kv.pool.blocks_by_hash for block_hash in hashes):
            if kv.pool.num_free < len(hashes):
                return
            self._drop_answer_snapshot(sequence)
            blocks = [kv.tiers.allocate() for _ in hashes]
            for block, block_hash in zip(blocks, hashes, strict=True):
                # Storage gets an answer's snapshot only once it is known to be the last.
                (kv.tiers if is_lasting else kv.pool).publish(block, block_hash)
            self._held_blocks += blocks
            self._copies.append(StateCopy("save", [_row_of(sequence)], blocks))
        self._remember(sequence, num_full)

    def _drop_answer_snapshot(self, sequence: Sequence) -> None:
        """Frees the sequence's last snapshot if it was only the latest of its answer."""
        kv = self._kv
        if not sequence.snapshots or sequence.snapshots[-1] <= self._prompt_point(sequence):
            return
        num_full = sequence.snapshots.pop()
        if self._is_lasting(sequence, num_full):
            return
        for block_hash in kv.snapshot_hashes(sequence.blocks, sequence.token_ids, num_full):
            if (block := kv.pool.blocks_by_hash.get(block_hash)) is not None:
                kv.pool.touch(block)
                kv.tiers.discard(block)

    def _remember(self, sequence: Sequence, num_full: int) -> None:
        if num_full not in sequence.snapshots:
            sequence.snapshots.append(num_full)
            del sequence.snapshots[:-_NUM_REMEMBERED]


def _row_of(sequence: Sequence) -> int:
    assert sequence.row is not None
    return sequence.row
