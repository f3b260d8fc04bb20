"""Decides which blocks a KV transfer carries: all that a prompt's last token needs. Any fault is a cache miss."""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace

from headrace.api.layer_configs import KvTransferConfig
from headrace.base.errors import HeadraceError, first_line
from headrace.base.io_threads import IoHealth
from headrace.ipc.auth import cluster_secret
from headrace.kv.host_blocks import HostBlock
from headrace.kv.manager import KvCacheManager
from headrace.kv.storage.entries import EntryFormat
from headrace.protocol.request import EngineRequest, KvTransferTicket
from headrace.scheduling.state import RequestAttachments, Sequence
from headrace.transfer.fetching import fetch_blocks
from headrace.transfer.outbox import Outbox

_POLL_SECONDS = 0.01


class KvConnector:
    """An engine's end of KV transfers. In each direction, it holds at most `transfer_bytes` of host blocks."""

    def __init__(self, config: KvTransferConfig, kv: KvCacheManager, entries: EntryFormat) -> None:
        for peer in config.peers:
            cluster_secret(peer.rpartition(":")[0])  # This raises at the start if a peer's secret is missing.
        self.entry_format = entries
        self._config = config
        self._kv = kv
        self._max_blocks = config.transfer_bytes // entries.block_bytes
        self._outbox = Outbox(config, kv.tiers.canceled) if config.transfer_port else None
        self._is_closed = False
        self._receivers = weakref.WeakSet[object]()
        self._health = IoHealth("blocks cannot be fetched from a peer, so prompts are computed again")
        self._lock = threading.Lock()
        """Guards the next two fields."""
        self._num_reserved = 0
        self._totals = {"transfers": 0, "transfer_failures": 0, "transfer_bytes": 0, "transfer_seconds": 0.0}

    def stats(self) -> dict[str, float]:
        """Returns the statistics of transfers. The keys are fields of `Load`."""
        num_held = len(self._kv.tiers.received) + (self._outbox.num_blocks if self._outbox else 0)
        return self._totals | {"transfers_waiting": len(self._receivers), "transfer_blocks_held": num_held}

    def export_kv(self, sequence: Sequence) -> KvTransferTicket:
        """Offers the prompt's blocks of a sequence that still holds them.

        They are copied to the host before the next step, so the sequence may free them at once.
        """
        assert self._outbox is not None
        room = max(self._max_blocks - self._outbox.num_blocks, 0)
        by_hash = self._kv.read_for_transfer(sequence.blocks, sequence.request.params.prompt_token_ids, room)
        host_blocks = {self.entry_format.key(block_hash): host_block for block_hash, host_block in by_hash.items()}
        return self._outbox.put(self.entry_format, host_blocks)

    def make_receiver(self) -> Callable[[EngineRequest, RequestAttachments], RequestAttachments]:
        """Returns a function that fetches one request's blocks. It is slow, so another thread should call it.

        The request counts as waiting for as long as the function exists.
        """
        receiver = functools.partial(self._receive)
        self._receivers.add(receiver)
        return receiver

    def close(self) -> None:
        self._is_closed = True
        outbox = self._outbox
        self._outbox = None
        if outbox:
            outbox.close()

    def _receive(self, request: EngineRequest, attachments: RequestAttachments) -> RequestAttachments:
        ticket = request.kv_ticket
        assert ticket is not None
        # A weight update replaces the format, and then flushes `received`. Reading the two in the opposite order
        # ensures that blocks of the old weights cannot outlive the flush.
        received = self._kv.tiers.received
        entry_format = self.entry_format
        missing = self._missing_hashes(request, attachments)
        host_blocks: list[HostBlock] = []
        failure = None
        num_reserved = self._reserve(len(missing))
        started_at = time.monotonic()
        try:
            keys = [entry_format.key(block_hash) for block_hash in missing[:num_reserved]]
            timeout = self._config.transfer_timeout
            arrivals = fetch_blocks(ticket, entry_format, keys, timeout, lambda: not self._is_closed)
            for index, host_block in enumerate(arrivals):
                host_blocks.append(received.setdefault(missing[index], host_block))
            if num_reserved < len(missing):
                raise HeadraceError("the prompt does not fit into transfer_bytes")
        except Exception as error:  # The peer, the network or an entry may be at fault.
            failure = f"{ticket.host}:{ticket.port}: {first_line(error)}"
        self._end_transfer(num_reserved, len(host_blocks) * entry_format.block_bytes, started_at, failure)
        return replace(attachments, received=host_blocks)

    def _missing_hashes(self, request: EngineRequest, attachments: RequestAttachments) -> list[bytes]:
        """Lists the blocks of the prompt that neither the device nor the host tier has."""
        kv = self._kv
        blocks = kv.empty_blocks(request.cache_salt, attachments.context, attachments.marks)
        return [
            block_hash
            for _, _, block_hash in kv.blocks_to_transfer(blocks, request.prompt_token_ids)
            if block_hash not in kv.pool.blocks_by_hash and block_hash not in kv.tiers.host_blocks
        ]

    def _reserve(self, num_blocks: int) -> int:
        """Reserves host memory for up to this many blocks, and says for how many.

        It waits until earlier requests have taken their blocks to the device, but not past the ticket's life.
        """
        num_blocks = min(num_blocks, self._max_blocks)
        deadline = time.monotonic() + self._config.transfer_expiry
        while not self._is_closed and time.monotonic() < deadline:
            with self._lock:
                if len(self._kv.tiers.received) + self._num_reserved + num_blocks <= self._max_blocks:
                    self._num_reserved += num_blocks
                    return num_blocks
            time.sleep(_POLL_SECONDS)
        return 0

    def _end_transfer(self, num_reserved: int, num_bytes: int, started_at: float, failure: str | None) -> None:
        if failure:
            self._health.fail(failure, rest=False)
        else:
            self._health.succeed()
        with self._lock:
            self._num_reserved -= num_reserved
            self._totals["transfer_failures" if failure else "transfers"] += 1
            self._totals["transfer_bytes"] += num_bytes
            self._totals["transfer_seconds"] += time.monotonic() - started_at
