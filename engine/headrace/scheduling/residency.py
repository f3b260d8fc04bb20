"""Moves sequences onto the device and off it: their rows, their blocks, and what the cache knows of them."""

import itertools
import secrets
from collections.abc import Callable

from headrace.kv.manager import KvCacheManager, PrefixHit, SequenceBlocks
from headrace.kv.tiers import PEER
from headrace.protocol.load import TIERS
from headrace.protocol.request import EngineRequest, KvTransferTicket
from headrace.scheduling.attachments import Attachments
from headrace.scheduling.plan import ScheduledSequence, StepPlan
from headrace.scheduling.rows import RowPool
from headrace.scheduling.state import RequestAttachments, RequestState, Sequence


class Residency:
    def __init__(self, kv: KvCacheManager, rows: RowPool, attachments: Attachments) -> None:
        self._kv, self.attachments = kv, attachments
        self.rows = rows
        self.cached_tokens = [0] * len(TIERS)
        """Totals by tier."""
        self.export_kv: Callable[[Sequence], KvTransferTicket | None] = lambda sequence: None

    def no_blocks(self, request: EngineRequest, attached: RequestAttachments) -> list[SequenceBlocks]:
        """Without reuse, blocks still have names, which only this request or its session can arrive at."""
        salt = request.cache_salt
        if not self._kv.prefix_caching:
            salt = f"{request.session.id}{salt or ''}" if request.session else secrets.token_hex()
        return [self._kv.empty_blocks(salt, attached.context, attached.marks) for _ in range(request.num_sequences)]

    def reusable(self, request: RequestState) -> int:
        """How many tokens of its first sequence may come from the cache."""
        if request.params.logprobs.routed_experts and (
            request.params.resumed_token_ids or not request.unfinished[0].num_output_tokens
        ):
            return 0  # the cache does not know its tokens' routes
        # The last token is always computed, since it gives the logits. So are those that are yet to be scored.
        most = request.unfinished[0].length - 1
        if request.next_scored is not None:
            most = min(most, request.next_scored)
        if request.fork_at is not None and self._kv.has_windows:
            most = min(most, request.fork_at)  # the others need the window that ends there
        return most if self._kv.prefix_caching or request.params.session or request.num_preemptions else 0

    def find_prefix(self, request: RequestState) -> PrefixHit:
        first, *others = sequences = request.unfinished
        if others and not first.is_resident and request.fork_at is None:
            request.fork_at = _shared_length(sequences)
        return self._kv.find_prefix(first.blocks, first.token_ids, self.reusable(request))

    def admit(self, request: RequestState, prefix: PrefixHit) -> None:
        self.rows.assign(request)
        request.generated_at_start = request.num_output_tokens
        for sequence in request.unfinished:
            sequence.is_resident = True
            sequence.links = self.attachments.hold(request)
        self._adopt(request, prefix)
        if request.attachments.received:
            self._adopt_tail(request)
            request.attachments.received.clear()

    def _adopt_tail(self, request: RequestState) -> None:
        """A peer also sends the block that the prompt's last token lies in, so that only that token is computed."""
        first, prompt = request.unfinished[0], request.params.prompt_token_ids
        if self.reusable(request) == len(prompt) - 1 and self._kv.adopt_tail(first.blocks, prompt):
            self._count(request, PEER, len(prompt) - 1 - first.num_computed_tokens)
            first.num_computed_tokens = len(prompt) - 1

    def catch_up(self, sequence: Sequence) -> None:
        """Between chunks, tree_mask what others have computed or storage has delivered meanwhile."""
        request, kv = sequence.request, self._kv
        is_alone = request.params.num_sequences == 1 or request.fork_at is not None
        if (
            is_alone
            and sequence.num_new_tokens > kv.block_tokens
            and sequence.num_computed_tokens == len(sequence.blocks) * kv.block_tokens
        ):
            prefix = self.find_prefix(request)
            if prefix.num_full > len(sequence.blocks) and len(prefix.found) - prefix.num_held <= kv.pool.num_free:
                self._adopt(request, prefix)
                sequence.row_is_stale = True

    def _adopt(self, request: RequestState, prefix: PrefixHit) -> None:
        first, kv = request.unfinished[0], self._kv
        tiers = kv.adopt(first.blocks, first.token_ids, prefix, len(request.params.prompt_token_ids))
        first.num_computed_tokens = prefix.num_full * kv.block_tokens
        for tier in () if request.num_preemptions else tiers:
            self._count(request, tier, kv.block_tokens)

    def _count(self, request: RequestState, tier: int, num_tokens: int) -> None:
        request.cached_tokens[tier] += num_tokens
        self.cached_tokens[tier] += num_tokens

    def _writes_shared_block(self, sequence: Sequence) -> bool:
        return sequence.request.params.num_sequences > 1 and self._kv.is_shared(
            sequence.blocks, sequence.num_computed_tokens
        )

    def blocks_needed(self, sequence: Sequence) -> int:
        """For its next token."""
        copies = self._writes_shared_block(sequence) * self._kv.num_layer_groups
        return self._kv.num_blocks_to_allocate(sequence.blocks, sequence.num_computed_tokens + 1) + copies

    def slots(self, sequence: Sequence) -> int:
        """How many more tokens the pool has room for."""
        kv = self._kv
        spare = kv.pool.num_free // kv.num_layer_groups - self._writes_shared_block(sequence)
        return 0 if spare < 0 else (len(sequence.blocks) + spare) * kv.block_tokens - sequence.num_computed_tokens

    def take(self, plan: StepPlan, sequence: Sequence, count: int) -> None:
        """Puts up to `count` of its tokens into the step."""
        if (scheduled := ScheduledSequence.of(sequence, count, plan.outputs_left)) is None:
            return
        request, kv = sequence.request, self._kv
        scheduled.blocks_known = len(sequence.blocks)
        if self._writes_shared_block(sequence):
            plan.step.block_copies += kv.unshare(sequence.blocks, scheduled.start)
            scheduled.blocks_known = scheduled.start // kv.block_tokens
        sequence.num_computed_tokens = scheduled.start + scheduled.num_tokens
        if scheduled.num_tokens > 1 or scheduled.start < len(request.params.prompt_token_ids):
            kv.num_missed += kv.num_blocks_to_allocate(sequence.blocks, sequence.num_computed_tokens)
        kv.allocate_slots(sequence.blocks, sequence.num_computed_tokens)
        sequence.steps_in_flight += 1
        sequence.num_pending_tokens += scheduled.samples
        if scheduled.num_scored:
            request.next_scored = (
                sequence.num_computed_tokens
                if sequence.num_computed_tokens < len(request.params.prompt_token_ids) - 1
                else None
            )
        plan.add(scheduled)
        # Each layer writes all of a step's KV before it attends. So a request admitted later in this very step
        # can use these blocks, and requests that arrive together compute their shared prefix once.
        if kv.prefix_caching:
            kv.cache_blocks(sequence.blocks, sequence.token_ids, sequence.num_computed_tokens)
        if request.fork_at is not None and sequence.num_computed_tokens >= request.fork_at:
            for other in request.unfinished[1:]:
                other.blocks, other.num_computed_tokens = kv.fork(sequence.blocks, request.fork_at), request.fork_at
            request.fork_at = None
        if request.may_coast and scheduled.samples:
            stopping, prompt_length = request.params.stopping, len(request.params.prompt_token_ids)
            last = min(
                kv.layout.blocks_for(sequence.num_computed_tokens) * kv.block_tokens,
                prompt_length + stopping.max_tokens - 1,
            )
            sequence.coasts_until = last if sequence.length - prompt_length >= stopping.min_tokens else 0

    def branch(self, parents: dict[Sequence, Sequence]) -> None:
        """Each sequence becomes a copy of its parent. None of either may be in a step."""
        kv = self._kv
        copies = []
        for child, parent in parents.items():
            # What both have of the prompt stays in place, so that the cost does not grow with its length.
            prompt_length = len(child.request.params.prompt_token_ids)
            num_same = (prompt_length - 1) // kv.block_tokens
            tables = zip(child.blocks.tables, parent.blocks.tables, strict=True)
            if any(own[:num_same] != other[:num_same] for own, other in tables):
                num_same = 0
            blocks = kv.fork(parent.blocks, parent.num_computed_tokens, num_inherited=num_same)
            copies.append((child, parent.token_ids[prompt_length:], blocks, parent.num_computed_tokens, num_same))
        for child, answer, blocks, num_computed, num_same in copies:
            for table in child.blocks.tables:
                del table[:num_same]
            kv.free(child.blocks)
            child.token_ids[len(child.request.params.prompt_token_ids) :] = answer
            child.blocks = blocks
            child.num_computed_tokens = num_computed
            child.row_is_stale = True

    def free(self, sequence: Sequence) -> None:
        """A preempted sequence swaps by this alone: its blocks stay named, and move to the host if they are evicted."""
        if not sequence.is_resident:
            return
        kv, request, preempted = self._kv, sequence.request.params, sequence.finish is None
        keep = kv.prefix_caching or request.session is not None or (preempted and kv.tiers.host.capacity > 0)
        if request.exports_kv and sequence.finish and sequence.finish.reason in ("stop", "length"):
            sequence.request.ticket = sequence.request.ticket or self.export_kv(sequence)
        if keep:
            kv.cache_blocks(sequence.blocks, sequence.token_ids, sequence.num_computed_tokens)
        if keep and request.retention:
            kv.retain(sequence.blocks, request.retention, request.tenant)
        kv.free(sequence.blocks, preempted, keep)
        self.attachments.release(sequence.request)
        self.rows.release(sequence)
        sequence.is_resident = False
        sequence.num_computed_tokens = 0
        sequence.coasts_until = 0


def _shared_length(sequences: list[Sequence]) -> int:
    """Short of each one's last token, which it computes itself to get logits."""
    start = len(sequences[0].request.params.prompt_token_ids) - 1
    columns = zip(*(sequence.token_ids[start:-1] for sequence in sequences), strict=False)
    return start + sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
