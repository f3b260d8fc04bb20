"""The decode side: asks a peer for pages."""

import time
from collections.abc import Callable, Iterator, Sequence

import zmq

from headrace.base.errors import HeadraceError
from headrace.ipc.auth import cluster_secret
from headrace.ipc.channel import Channel
from headrace.kv.pages import HostBlock
from headrace.kv.storage.entries import EntryFormat
from headrace.protocol.request import KvTransferTicket

_POLL_SECONDS = 0.1


def fetch(
    ticket: KvTransferTicket, entries: EntryFormat, keys: Sequence[str], timeout: float, is_wanted: Callable[[], bool]
) -> Iterator[HostBlock]:
    """In the order of the keys. Asking for none still frees the peer's."""
    channel, left = Channel(zmq.DEALER, secret=cluster_secret(ticket.host)), list(reversed(keys))
    try:
        channel.connect(f"tcp://{ticket.host}:{ticket.port}", waits=False)
        channel.send(ticket.id.encode(), *(key.encode() for key in keys))
        deadline = time.monotonic() + timeout
        while is_wanted() and time.monotonic() < deadline:
            for (entry,) in (arrived := channel.receive(min(_POLL_SECONDS, timeout))):
                if not entry and left:
                    raise HeadraceError(
                        "it has no such blocks: they expired, or its model, layout or processor differs"
                    )
                if not entry:
                    return
                yield HostBlock(entries.unpack(left.pop(), entry))
                deadline = time.monotonic() + timeout
            if channel.broken and not arrived:
                raise HeadraceError("it cannot be reached, or has another secret")
        raise HeadraceError(f"it sent nothing for {timeout:g} s (transfer_timeout)")
    finally:
        channel.close()
