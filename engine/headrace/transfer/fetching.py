"""The decode side of a KV transfer: asks a peer's outbox for blocks. `outbox.py` describes the messages."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import zmq

from headrace.base.errors import HeadraceError
from headrace.ipc.auth import cluster_secret
from headrace.ipc.channel import Channel
from headrace.kv.host_blocks import HostBlock
from headrace.kv.storage.entries import EntryFormat
from headrace.protocol.request import KvTransferTicket

_POLL_SECONDS = 0.1


def fetch_blocks(
    ticket: KvTransferTicket,
    entry_format: EntryFormat,
    keys: Sequence[str],
    timeout: float,
    is_wanted: Callable[[], bool],
) -> Iterator[HostBlock]:
    """Yields the blocks in the order of their keys. Even a call without keys makes the peer free the ticket's blocks.

    `timeout` limits the wait for each block, not that for all of them.
    """
    pending_keys = deque(keys)
    channel = Channel(zmq.DEALER, secret=cluster_secret(ticket.host))
    try:
        channel.connect(f"tcp://{ticket.host}:{ticket.port}", waits=False)
        channel.send(ticket.id.encode(), *(key.encode() for key in keys))
        deadline = time.monotonic() + timeout
        while is_wanted() and time.monotonic() < deadline:
            messages = channel.receive(min(_POLL_SECONDS, timeout))
            for (entry,) in messages:
                if not entry and pending_keys:
                    raise HeadraceError(
                        "it has no such blocks: they expired, or its model, layout or processor differs"
                    )
                if not entry:
                    return
                yield HostBlock(entry_format.unpack(pending_keys.popleft(), entry))
                deadline = time.monotonic() + timeout
            if channel.is_broken and not messages:
                raise HeadraceError("it cannot be reached, or has another secret")
        raise HeadraceError(f"it sent nothing for {timeout:g} s (transfer_timeout)")
    finally:
        channel.close()
