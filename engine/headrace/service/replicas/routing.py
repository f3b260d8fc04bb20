"""Which replica gets a request. The router guesses what each has cached from what it has sent there."""

import hashlib
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Sequence

from headrace.api.config import ExecutorConfig
from headrace.protocol.request import EngineRequest
from headrace.service.replicas.link import ReplicaConnection
from headrace_kernels import BLOCK_TOKENS


def block_hashes(request: EngineRequest, answer: Sequence[int] = ()) -> list[int]:
    """A false match costs only time, so Python's own hash will do."""
    adapter, source = (
        request.lora and (request.lora.name, request.lora.task_id),
        request.encoder_input and tuple(request.encoder_input.token_ids),
    )
    token_ids, last, hashes = (
        [*request.prompt_token_ids, *answer],
        hash((request.cache_salt, adapter, source, request.images)),
        [],
    )
    for end in range(BLOCK_TOKENS, len(token_ids), BLOCK_TOKENS):
        hashes.append(last := hash((last, *token_ids[end - BLOCK_TOKENS : end])))
    return hashes


class ReplicaSelector:
    def __init__(self, config: ExecutorConfig) -> None:
        self._by_prefix, self._max_queue_size = config.routing != "round_robin", config.max_queue_size
        self._cached = weakref.WeakKeyDictionary[ReplicaConnection, OrderedDict[int, None]]()
        self._chosen_at, self._clock = weakref.WeakKeyDictionary[ReplicaConnection, int](), itertools.count(1)

    def choose(self, request: EngineRequest, links: Sequence[ReplicaConnection]) -> ReplicaConnection:
        hashes = block_hashes(request) if self._by_prefix else []
        if (key := request.routing.key) is not None:
            # A key's replica changes only if that one goes, or one comes that ranks higher for it.
            link = max(links, key=lambda one: hashlib.blake2s(f"{one.name} {key}".encode()).digest())
        else:
            link = min(links, key=lambda one: (self._cost(one, hashes), self._chosen_at.get(one, 0)))
        self._chosen_at[link] = next(self._clock)
        self._note(link, hashes)
        return link

    def _cost(self, link: ReplicaConnection, hashes: list[int]) -> tuple[int, ...]:
        """Room comes first. Then each open request weighs as much as a block that would have to be computed."""
        if not self._by_prefix:
            return ()
        num_open, batch, cached = (
            len(link.open_jobs),
            link.model.max_batch_size,
            self._cached.setdefault(link, OrderedDict()),
        )
        hits = sum(1 for _ in itertools.takewhile(cached.__contains__, hashes))
        return num_open >= batch + self._max_queue_size, num_open >= batch, num_open - hits

    def note_answer(self, link: ReplicaConnection, request: EngineRequest, answer: Sequence[int]) -> None:
        if self._by_prefix:
            self._note(link, block_hashes(request, answer))

    def _note(self, link: ReplicaConnection, hashes: list[int]) -> None:
        cached, model = self._cached.setdefault(link, OrderedDict()), link.model
        for one in reversed(hashes) if model.prefix_caching else ():  # a replica also evicts tails first
            cached[one] = None
            cached.move_to_end(one)
        while len(cached) > (model.num_blocks + link.load.host_blocks_capacity) // len(model.layout.windows):
            cached.popitem(last=False)
