"""The prefill side of a KV transfer: keeps each prompt's blocks until a peer fetches them, or until they expire.

A peer sends one message, with a ticket's id and the keys that it wants. It gets a message for each key, with the entry
as storage would hold it. An empty message ends the reply, and ends it early if an entry is not there.
"""

import contextlib
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Container
from dataclasses import dataclass

import zmq
from cachetools import TTLCache

from headrace.api.layer_configs import KvTransferConfig
from headrace.ipc.auth import cluster_secret
from headrace.ipc.channel import Channel
from headrace.kv.host_blocks import HostBlock
from headrace.kv.storage.entries import EntryFormat
from headrace.protocol.request import KvTransferTicket

_IDLE_POLL_SECONDS = 0.25
_BUSY_POLL_SECONDS = 0.001
"""How often the thread looks again while a peer waits for a block that has yet to leave the device."""


@dataclass(frozen=True)
class _Export:
    """The blocks of one ticket, by their keys."""

    entry_format: EntryFormat
    host_blocks: dict[str, HostBlock]
    expires_at: float


@dataclass(frozen=True)
class _Reply:
    """What is still to be sent to a peer."""

    peer: bytes
    keys: deque[str]
    export: _Export | None
    """This is None if the ticket is unknown or has expired."""


class Outbox:
    """Serves exported blocks to peers, from a thread of its own. Each ticket can be fetched once."""

    def __init__(self, config: KvTransferConfig, canceled: Container[HostBlock]) -> None:
        """The host blocks in `canceled` will never be filled."""
        self._config = config
        self._canceled = canceled
        self._is_closed = False
        self._lock = threading.Lock()
        # The connector limits the size, by exporting fewer blocks. So an export leaves only if it is due or fetched.
        self._exports: TTLCache[str, _Export] = TTLCache(
            math.inf, config.transfer_expiry, getsizeof=lambda export: len(export.host_blocks)
        )
        self._channel = Channel(zmq.ROUTER, secret=cluster_secret(config.cluster_address))
        self._port = self._channel.listen(config.cluster_address, config.transfer_port)
        self._thread = threading.Thread(target=self._serve, name="headrace-outbox", daemon=True)
        self._thread.start()

    @property
    def num_blocks(self) -> int:
        """How many blocks wait for a peer to ask for them."""
        with self._lock:
            return int(self._exports.currsize)

    def put(self, entry_format: EntryFormat, host_blocks: dict[str, HostBlock]) -> KvTransferTicket:
        """Offers blocks under a new ticket. Their copies from the device need not have begun."""
        ticket = KvTransferTicket(self._config.cluster_address, self._port, secrets.token_hex(16))
        expires_at = time.monotonic() + self._config.transfer_expiry
        with self._lock:
            self._exports[ticket.id] = _Export(entry_format, host_blocks, expires_at)
        return ticket

    def close(self) -> None:
        self._is_closed = True
        self._channel.wake()
        self._thread.join()
        self._channel.close()

    def _serve(self) -> None:
        replies: list[_Reply] = []
        while not self._is_closed:
            for peer, ticket_id, *keys in self._channel.receive(_BUSY_POLL_SECONDS if replies else _IDLE_POLL_SECONDS):
                replies.append(self._begin_reply(peer, ticket_id, keys))
            replies = [reply for reply in replies if not self._send(reply)]
            with self._lock:
                self._exports.expire()

    def _begin_reply(self, peer: bytes, ticket_id: bytes, keys: list[bytes]) -> _Reply:
        with self._lock:
            export = self._exports.pop(ticket_id.decode(errors="replace"), None)
        return _Reply(peer, deque(key.decode(errors="replace") for key in keys), export)

    def _send(self, reply: _Reply) -> bool:
        """Sends what is ready. Returns False if the reply must go on later, as a block has yet to leave the device."""
        export = reply.export
        with contextlib.suppress(zmq.ZMQError):  # The peer has given up.
            while export and reply.keys and reply.keys[0] in export.host_blocks:
                host_block = export.host_blocks[reply.keys[0]]
                if host_block.data is None:
                    if host_block in self._canceled or export.expires_at < time.monotonic():
                        break
                    return False
                host_block.wait()
                self._channel.send(reply.peer, export.entry_format.pack(reply.keys.popleft(), host_block.data))
            self._channel.send(reply.peer, b"")
        return True
