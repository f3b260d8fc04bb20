"""Which blocks leave an engine and reach another: all that a prompt's last token needs. Any fault is a miss."""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace

from headrace.api.layer_configs import (
    KvTransferConfig,
)
from headrace.base.errors import HeadraceError, first_line
from headrace.base.io_threads import Health
from headrace.ipc.auth import cluster_secret
from headrace.kv.manager import KvCacheManager
from headrace.kv.pages import HostBlock
from headrace.kv.storage.entries import EntryFormat
from headrace.protocol.request import EngineRequest, KvTransferTicket
from headrace.scheduling.state import RequestAttachments, Sequence
from headrace.transfer.fetching import fetch
from headrace.transfer.outbox import Outbox

_POLL_SECONDS = 0.01


class KvConnector:
    def __init__(self, config: KvTransferConfig, kv: KvCacheManager, entries: EntryFormat) -> None:
        for peer in config.peers:
            cluster_secret(peer.rpartition(":")[0])
        self.entries, self._config, self._kv = entries, config, kv
        self._most_pages, self._num_coming = config.transfer_bytes // entries.block_bytes, 0
        self._outbox = Outbox(config, kv.tiers.dropped) if config.transfer_port else None
        self._lock, self._is_closed, self._waiting = threading.Lock(), False, weakref.WeakSet[object]()
        self._health = Health("blocks cannot be fetched from a peer, so prompts are computed again")
        self._totals = {"transfers": 0, "transfer_failures": 0, "transfer_bytes": 0, "transfer_seconds": 0.0}

    def figures(self) -> dict[str, float]:
        """By the fields of `Load`."""
        held = len(self._kv.tiers.received) + (self._outbox.num_pages if self._outbox else 0)
        return self._totals | {"transfers_waiting": len(self._waiting), "transfer_blocks_held": held}

    def export_kv(self, sequence: Sequence) -> KvTransferTicket:
        """While it still holds its blocks. They are copied before the next step, and so are free at once."""
        assert self._outbox is not None
        needed = self._kv.before_last_token(sequence.blocks, sequence.request.params.prompt_token_ids)
        needed = needed[: max(self._most_pages - self._outbox.num_pages, 0)]
        tables, read = sequence.blocks.tables, self._kv.tiers.read
        pages = {self.entries.key(name): read(tables[group][index]) for group, index, name in needed}
        return self._outbox.put(self.entries, pages)

    def expect(self) -> Callable[[EngineRequest, RequestAttachments], RequestAttachments]:
        """The result is slow, and for another thread. While it exists, its request counts as waiting."""
        self._waiting.add(receive := functools.partial(self._receive))
        return receive

    def _receive(self, request: EngineRequest, attached: RequestAttachments) -> RequestAttachments:
        assert request.ticket is not None
        # In this order, since new weights replace the format and then flush.
        kv, received, entries = self._kv, self._kv.tiers.received, self.entries
        needed = kv.before_last_token(
            kv.empty_blocks(request.cache_salt, attached.context, attached.marks), request.prompt_token_ids
        )
        missing = [name for *_, name in needed if name not in kv.pool.blocks_by_hash and name not in kv.tiers.pages]
        pages, reserved, began, cause = list[HostBlock](), 0, time.monotonic(), None
        try:
            reserved, began = self._reserve(len(missing)), time.monotonic()
            keys = [entries.key(name) for name in missing[:reserved]]
            for page in fetch(
                request.ticket, entries, keys, self._config.transfer_timeout, lambda: not self._is_closed
            ):
                pages.append(received.setdefault(missing[len(pages)], page))
            if reserved < len(missing):
                raise HeadraceError("the prompt does not fit into transfer_bytes")
        except Exception as error:  # of the peer, the network or an entry
            cause = f"{request.ticket.host}:{request.ticket.port}: {first_line(error)}"
        self._health.fail(cause, rest=False) if cause else self._health.succeed()
        with self._lock:
            self._num_coming -= reserved
            self._totals["transfer_failures" if cause else "transfers"] += 1
            self._totals["transfer_bytes"] += len(pages) * entries.block_bytes
            self._totals["transfer_seconds"] += time.monotonic() - began
        return replace(attached, received=pages)

    def _reserve(self, count: int) -> int:
        """Waits until earlier requests have taken their pages to the device, but not past the ticket's life."""
        count, deadline = min(count, self._most_pages), time.monotonic() + self._config.transfer_expiry
        while not self._is_closed and time.monotonic() < deadline:
            with self._lock:
                if len(self._kv.tiers.received) + self._num_coming + count <= self._most_pages:
                    self._num_coming += count
                    return count
            time.sleep(_POLL_SECONDS)
        return 0

    def close(self) -> None:
        self._is_closed, outbox, self._outbox = True, self._outbox, None
        if outbox:
            outbox.close()
