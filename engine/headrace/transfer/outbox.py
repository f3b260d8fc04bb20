"""The prefill side: keeps each prompt's pages until they are fetched, or until nobody has come for them.

A request is a ticket's id and the keys that are wanted. The answer is a message for each key, with its entry as
storage would hold it. An empty message ends it, early if an entry is not there.
"""

import contextlib
import secrets
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Container
from dataclasses import dataclass

import zmq

from headrace.api.layer_configs import (
    KvTransferConfig,
)
from headrace.ipc.auth import cluster_secret
from headrace.ipc.channel import Channel
from headrace.kv.pages import HostBlock
from headrace.kv.storage.entries import EntryFormat
from headrace.protocol.request import KvTransferTicket

_IDLE_SECONDS, _FILLING_SECONDS = 0.25, 0.001


@dataclass(frozen=True)
class _Parcel:
    entries: EntryFormat
    pages: dict[str, HostBlock]
    expires_at: float


class Outbox:
    def __init__(self, config: KvTransferConfig, dropped: Container[HostBlock]) -> None:
        """The pages in `dropped` will never be filled."""
        self._dropped = dropped
        self._config, self._lock, self._is_closed = config, threading.Lock(), False
        self._parcels: OrderedDict[str, _Parcel] = OrderedDict()
        self._channel = Channel(zmq.ROUTER, secret=cluster_secret(config.cluster_address))
        self._port = self._channel.listen(config.cluster_address, config.transfer_port)
        self._thread = threading.Thread(target=self._serve, name="headrace-outbox", daemon=True)
        self._thread.start()

    @property
    def num_pages(self) -> int:
        with self._lock:
            return sum(len(parcel.pages) for parcel in self._parcels.values())

    def put(self, entries: EntryFormat, pages: dict[str, HostBlock]) -> KvTransferTicket:
        """The pages may still be empty."""
        ticket = KvTransferTicket(self._config.cluster_address, self._port, secrets.token_hex(16))
        with self._lock:
            self._parcels[ticket.id] = _Parcel(entries, pages, time.monotonic() + self._config.transfer_expiry)
        return ticket

    def _serve(self) -> None:
        asked: list[tuple[bytes, deque[str], _Parcel | None]] = []
        while not self._is_closed:
            for peer, ticket_id, *keys in self._channel.receive(_FILLING_SECONDS if asked else _IDLE_SECONDS):
                with self._lock:
                    parcel = self._parcels.pop(ticket_id.decode(errors="replace"), None)
                asked.append((peer, deque(key.decode(errors="replace") for key in keys), parcel))
            asked = [one for one in asked if not self._answer(*one)]
            with self._lock:
                while self._parcels and next(iter(self._parcels.values())).expires_at < time.monotonic():
                    self._parcels.popitem(last=False)

    def _answer(self, peer: bytes, keys: deque[str], parcel: _Parcel | None) -> bool:
        """False if a page has yet to leave the device."""
        with contextlib.suppress(zmq.ZMQError):  # the peer has given up
            while keys and parcel and (page := parcel.pages.get(keys[0])):
                if page.data is None:
                    if page in self._dropped or parcel.expires_at < time.monotonic():
                        break
                    return False
                page.wait()
                self._channel.send(peer, parcel.entries.pack(keys.popleft(), page.data))
            self._channel.send(peer, b"")
        return True

    def close(self) -> None:
        self._is_closed = True
        self._channel.wake()
        self._thread.join()
        self._channel.close()
