"""Moves sequences onto the device and off it: their rows, their blocks, and what the prefix cache knows of them."""

import itertools
import secrets
from collections.abc import Callable

from headrace.kv.manager import KvCacheManager, PrefixHit, SequenceBlocks
from headrace.kv.tiers import PEER
from headrace.protocol.load import TIERS
from headrace.protocol.request import EngineRequest, KvTransferTicket
from headrace.scheduling.attachments import Attachments
from headrace.scheduling.fast_decode import extend_fast_decode
from headrace.scheduling.plan import ScheduledSequence, StepBuilder
from headrace.scheduling.recurrent import RecurrentStates
from headrace.scheduling.rows import RowPool
from headrace.scheduling.state import RequestAttachments, RequestState, Sequence
from headrace.scheduling.step import block_table_entries


class Residency:
    def __init__(
        self, kv: KvCacheManager, rows: RowPool, attachments: Attachments, states: RecurrentStates | None
    ) -> None:
        self._kv = kv
        self._states = states
        self.attachments = attachments
        self.rows = rows
        self.cached_tokens = [0] * len(TIERS)
        """How many prompt tokens of all requests have come from each tier of the cache."""
        self.export_kv: Callable[[Sequence], KvTransferTicket | None] = lambda sequence: None
        """Offers a finished prompt's blocks to a peer. An engine with a KV connector replaces it."""

    def empty_blocks(self, params: EngineRequest, attachments: RequestAttachments) -> list[SequenceBlocks]:
        """Without prefix caching, blocks still have hashes, which only this request or its session can arrive at."""
        salt = params.cache_salt
        if not self._kv.prefix_caching:
            salt = f"{params.session.id}{salt or ''}" if params.session else secrets.token_hex()
        return [
            self._kv.empty_blocks(salt, attachments.context, attachments.marks) for _ in range(params.num_sequences)
        ]

    def max_cached_tokens(self, request: RequestState) -> int:
        """Says how many tokens of the request's first sequence may come from the cache."""
        params = request.params
        first = request.unfinished[0]
        if not (self._kv.prefix_caching or params.session or request.num_preemptions):
            return 0
        if params.logprobs.routed_experts and (params.resumed_token_ids or not first.num_output_tokens):
            return 0  # The cache does not know which experts its tokens were routed to.
        # The last token is always computed, since it gives the logits. So are those that are yet to be scored.
        limit = first.length - 1
        if request.next_scored is not None:
            limit = min(limit, request.next_scored)
        if request.fork_at is not None and (self._kv.has_windows or self._states):
            limit = min(limit, request.fork_at)  # The other sequences need the window or the state that ends there.
        return limit

    def find_prefix(self, request: RequestState) -> PrefixHit:
        sequences = request.unfinished
        first = sequences[0]
        if len(sequences) > 1 and not first.is_resident and request.fork_at is None:
            request.fork_at = _shared_length(sequences)
        return self._kv.find_prefix(first.blocks, first.token_ids, self.max_cached_tokens(request))

    def admit(self, request: RequestState, prefix: PrefixHit) -> None:
        """Gives a request its rows, its attachments and its cached prefix."""
        self.rows.assign(request)
        request.output_tokens_at_start = request.num_output_tokens
        for sequence in request.unfinished:
            sequence.is_resident = True
            sequence.links = self.attachments.hold(request)
        self._adopt(request, prefix)
        if request.attachments.received:
            self._adopt_tail(request)
            request.attachments.received.clear()

    def catch_up(self, sequence: Sequence) -> None:
        """Between two chunks of a prompt, skips what others have computed or storage has delivered meanwhile."""
        request = sequence.request
        kv = self._kv
        runs_alone = request.params.num_sequences == 1 or request.fork_at is not None
        is_at_block_boundary = sequence.num_computed_tokens == len(sequence.blocks) * kv.block_tokens
        if not (runs_alone and is_at_block_boundary and sequence.num_new_tokens > kv.block_tokens):
            return
        prefix = self.find_prefix(request)
        if prefix.num_full_blocks > len(sequence.blocks) and len(prefix.blocks) - prefix.num_in_use <= kv.pool.num_free:
            self._adopt(request, prefix)
            sequence.row_is_stale = True

    def blocks_needed(self, sequence: Sequence) -> int:
        """Says how many free blocks the sequence needs for its next token."""
        num_blocks = self._kv.num_blocks_to_allocate(sequence.blocks, sequence.num_computed_tokens + 1)
        if self._writes_shared_block(sequence):
            num_blocks += self._kv.num_layer_groups
        return num_blocks

    def num_free_slots(self, sequence: Sequence) -> int:
        """Says how many more tokens of the sequence the pool has room for."""
        kv = self._kv
        spare_blocks = kv.pool.num_free // kv.num_layer_groups
        if self._writes_shared_block(sequence):
            spare_blocks -= 1
        if spare_blocks < 0:
            return 0
        return (len(sequence.blocks) + spare_blocks) * kv.block_tokens - sequence.num_computed_tokens

    def schedule(self, builder: StepBuilder, sequence: Sequence, max_tokens: int) -> None:
        """Puts up to `max_tokens` of the sequence into the step, and allocates their blocks."""
        if self._states:
            max_tokens = min(max_tokens, self._states.max_chunk(sequence))
        scheduled = ScheduledSequence.of(sequence, max_tokens, builder.outputs_left)
        if scheduled is None:
            return
        request = sequence.request
        kv = self._kv
        prompt_length = len(request.params.prompt_token_ids)
        end = scheduled.start + scheduled.num_tokens
        scheduled.num_known_blocks = len(sequence.blocks)
        if self._writes_shared_block(sequence):
            builder.block_copies += kv.unshare(sequence.blocks, scheduled.start)
            scheduled.num_known_blocks = scheduled.start // kv.block_tokens
        if scheduled.num_tokens > 1 or scheduled.start < prompt_length:
            kv.num_missed += kv.num_blocks_to_allocate(sequence.blocks, end)
        kv.allocate_slots(sequence.blocks, end)
        sequence.num_computed_tokens = end
        sequence.num_pending_tokens += scheduled.samples
        sequence.steps_in_flight += 1
        if scheduled.num_scored:
            request.next_scored = end if end < prompt_length - 1 else None
        builder.add(scheduled)
        # Each layer writes all of a step's KV before it attends. So a request admitted later in this very step
        # can use these blocks, and requests that arrive together compute their shared prefix once.
        if kv.prefix_caching:
            kv.cache_blocks(sequence.blocks, sequence.token_ids, end)
        # A recurrent state is copied between steps, so such a fork waits until a step starts at its position.
        if request.fork_at is not None and (scheduled.start if self._states else end) >= request.fork_at:
            for sibling in request.unfinished[1:]:
                sibling.blocks = kv.fork(sequence.blocks, request.fork_at)
                sibling.num_computed_tokens = request.fork_at
            if self._states:
                self._states.fork(dict.fromkeys(request.unfinished[1:], sequence))
            request.fork_at = None
        if scheduled.samples:
            extend_fast_decode(sequence, kv.layout.blocks_for(end) * kv.block_tokens)

    def continue_fast_decode(self, builder: StepBuilder, sequence: Sequence) -> bool:
        """Gives a sequence that has filled its block on the fast path the next one. Returns whether it stays there."""
        kv = self._kv
        start = sequence.num_computed_tokens
        if sequence.fast_decode_until != start or sequence.row is None or start % kv.block_tokens:
            return False
        extend_fast_decode(sequence, start + kv.block_tokens)
        if sequence.fast_decode_until <= start:
            return False
        kv.allocate_slots(sequence.blocks, start + 1)
        builder.new_blocks += block_table_entries(sequence.row, sequence.blocks, start // kv.block_tokens)
        if kv.prefix_caching:
            kv.cache_blocks(sequence.blocks, sequence.token_ids, start + 1)
        return True

    def fork(self, parents: dict[Sequence, Sequence]) -> None:
        """Makes each sequence a copy of its parent. A parent may itself be replaced, so all are read first."""
        kv = self._kv
        if self._states:
            self._states.fork(parents)
        copies = []
        for child, parent in parents.items():
            # What both have of the prompt stays in place, so that the cost does not grow with its length.
            prompt_length = len(child.request.params.prompt_token_ids)
            num_same = (prompt_length - 1) // kv.block_tokens
            tables = zip(child.blocks.block_tables, parent.blocks.block_tables, strict=True)
            if any(own[:num_same] != other[:num_same] for own, other in tables):
                num_same = 0
            blocks = kv.fork(parent.blocks, parent.num_computed_tokens, num_inherited=num_same)
            copies.append((child, parent.token_ids[prompt_length:], blocks, parent.num_computed_tokens, num_same))
        for child, output_token_ids, blocks, num_computed_tokens, num_same in copies:
            for table in child.blocks.block_tables:
                del table[:num_same]
            kv.free(child.blocks)
            child.token_ids[len(child.request.params.prompt_token_ids) :] = output_token_ids
            child.blocks = blocks
            child.num_computed_tokens = num_computed_tokens
            child.row_is_stale = True

    def free(self, sequence: Sequence) -> None:
        """Takes back all that a finished or preempted sequence holds.

        Swapping needs nothing more: a preempted sequence's blocks keep their hashes, and move to host memory if they
        are evicted.
        """
        if not sequence.is_resident:
            return
        kv = self._kv
        request = sequence.request
        params = request.params
        is_preempted = sequence.finish is None
        may_swap = is_preempted and kv.tiers.host.capacity > 0
        keeps_blocks = kv.prefix_caching or params.session is not None or may_swap
        if params.exports_kv and sequence.finish and sequence.finish.reason in ("stop", "length"):
            request.ticket = request.ticket or self.export_kv(sequence)
        if keeps_blocks:
            kv.cache_blocks(sequence.blocks, sequence.token_ids, sequence.num_computed_tokens)
            if params.retention:
                kv.retain(sequence.blocks, params.retention, params.tenant)
            if self._states:
                self._states.keep_snapshots(sequence, is_preempted)
        kv.free(sequence.blocks, is_preempted, keeps_blocks)
        self.attachments.release(request)
        self.rows.release(sequence)
        sequence.is_resident = False
        sequence.num_computed_tokens = 0
        sequence.fast_decode_until = 0

    def _adopt(self, request: RequestState, prefix: PrefixHit) -> None:
        first = request.unfinished[0]
        kv = self._kv
        tiers = kv.adopt(first.blocks, first.token_ids, prefix, len(request.params.prompt_token_ids))
        first.num_computed_tokens = prefix.num_full_blocks * kv.block_tokens
        if self._states:
            self._states.adopt(first, prefix)
        if not request.num_preemptions:
            for tier in tiers:
                self._count_cached(request, tier, kv.block_tokens)

    def _adopt_tail(self, request: RequestState) -> None:
        """A peer also sends the block that the prompt's last token lies in, so that only that token is computed."""
        first = request.unfinished[0]
        prompt = request.params.prompt_token_ids
        last_position = len(prompt) - 1
        if self.max_cached_tokens(request) == last_position and self._kv.adopt_tail(first.blocks, prompt):
            self._count_cached(request, PEER, last_position - first.num_computed_tokens)
            first.num_computed_tokens = last_position

    def _count_cached(self, request: RequestState, tier: int, num_tokens: int) -> None:
        request.cached_tokens[tier] += num_tokens
        self.cached_tokens[tier] += num_tokens

    def _writes_shared_block(self, sequence: Sequence) -> bool:
        """Whether the next token would go into a block that a sibling shares, which must then be copied first."""
        has_siblings = sequence.request.params.num_sequences > 1
        return has_siblings and self._kv.is_shared(sequence.blocks, sequence.num_computed_tokens)


def _shared_length(sequences: list[Sequence]) -> int:
    """Says how many first tokens all sequences have in common. Each computes its last token itself, to get logits."""
    start = len(sequences[0].request.params.prompt_token_ids) - 1
    columns = zip(*(sequence.token_ids[start:-1] for sequence in sequences), strict=False)
    common_columns = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
    return start + sum(1 for _ in common_columns)
