"""Picks the replica for a request. The router guesses what each has cached from what it has sent there."""

import hashlib
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Sequence

from headrace.api.config import ExecutorConfig
from headrace.protocol.request import EngineRequest
from headrace.service.replicas.connection import ReplicaConnection
from headrace_kernels import BLOCK_TOKENS


def block_hashes(request: EngineRequest, output_token_ids: Sequence[int] = ()) -> list[int]:
    """A false match costs only time, so Python's own hash will do."""
    adapter = (request.lora.name, request.lora.task_id) if request.lora else None
    encoder_token_ids = tuple(request.encoder_input.token_ids) if request.encoder_input else None
    token_ids = [*request.prompt_token_ids, *output_token_ids]
    block_hash = hash((request.cache_salt, adapter, encoder_token_ids, request.media))
    hashes = []
    for end in range(BLOCK_TOKENS, len(token_ids), BLOCK_TOKENS):
        block_hash = hash((block_hash, *token_ids[end - BLOCK_TOKENS : end]))
        hashes.append(block_hash)
    return hashes


class ReplicaSelector:
    def __init__(self, config: ExecutorConfig) -> None:
        self._is_prefix_aware = config.routing != "round_robin"
        self._max_queue_size = config.max_queue_size
        # A `cachetools.LRUCache` has a fixed size, but a replica's host cache is known only from its load reports.
        self._cached = weakref.WeakKeyDictionary[ReplicaConnection, OrderedDict[int, None]]()
        """The hashes of the blocks that each replica is thought to have, with the least recently used first."""
        self._chosen_at = weakref.WeakKeyDictionary[ReplicaConnection, int]()
        self._clock = itertools.count(1)

    def choose(self, request: EngineRequest, connections: Sequence[ReplicaConnection]) -> ReplicaConnection:
        hashes = block_hashes(request) if self._is_prefix_aware else []
        key = request.routing.key
        if key is not None:
            # This is rendezvous hashing. A key's replica changes only if it goes, or one comes that ranks higher.
            chosen = max(
                connections, key=lambda connection: hashlib.blake2s(f"{connection.name} {key}".encode()).digest()
            )
        else:
            chosen = min(
                connections, key=lambda connection: (self._cost(connection, hashes), self._chosen_at.get(connection, 0))
            )
        self._chosen_at[chosen] = next(self._clock)
        self._note_cached(chosen, hashes)
        return chosen

    def note_finished(
        self, connection: ReplicaConnection, request: EngineRequest, output_token_ids: Sequence[int]
    ) -> None:
        if self._is_prefix_aware:
            self._note_cached(connection, block_hashes(request, output_token_ids))

    def _cost(self, connection: ReplicaConnection, hashes: list[int]) -> tuple[int, ...]:
        """Room in the queue and in the batch comes first. Then an open request weighs as much as an uncached block."""
        if not self._is_prefix_aware:
            return ()
        num_open = len(connection.open_requests)
        max_batch_size = connection.model.max_batch_size
        cached = self._cached.setdefault(connection, OrderedDict())
        num_hits = sum(1 for _ in itertools.takewhile(cached.__contains__, hashes))
        is_queue_full = num_open >= max_batch_size + self._max_queue_size
        is_batch_full = num_open >= max_batch_size
        return is_queue_full, is_batch_full, num_open - num_hits

    def _note_cached(self, connection: ReplicaConnection, hashes: list[int]) -> None:
        cached = self._cached.setdefault(connection, OrderedDict())
        model = connection.model
        if model.prefix_caching:
            for block_hash in reversed(hashes):  # A replica also evicts the end of a sequence first.
                cached[block_hash] = None
                cached.move_to_end(block_hash)
        capacity = (model.num_blocks + connection.load.host_blocks_capacity) // len(model.kv_layout.windows)
        while len(cached) > capacity:
            cached.popitem(last=False)
