"""The requests that a model has yet to answer, and whose they are."""

import threading
from dataclasses import dataclass, field

from cachetools import FIFOCache

from headrace.base.errors import RequestError
from headrace.base.messages import show
from headrace.base.tenants import OpenRequests, Tenant
from headrace.integration import OutputCollector
from headrace.protocol.output import EngineOutput
from headrace_triton.dialects.dialect import ParsedRow, RowTimes
from headrace_triton.exchange import Exchange

_MAX_DISCONNECTED_CLIENTS = 4096


@dataclass(slots=True, eq=False)
class OpenRow:
    """One row of a Triton request, while the engine has it as a request of its own."""

    exchange: Exchange
    index: int
    parsed: ParsedRow
    collector: OutputCollector
    times: RowTimes = field(init=False)
    first_sequence_token_at: float = 0.0
    """When sequence 0 last got a token. The time between tokens is measured on that sequence."""
    cancel_checked_at: float = 0.0
    cancelled: bool = False
    backlog: list[EngineOutput] | None = None
    """While a worker renders a response from the collector, new outputs wait here. Otherwise it is None."""
    rests_until: float = 0.0
    """After a large response, the stream sends nothing before this time, so that its next tokens merge."""
    successor: "OpenRow | None" = None
    """The element of the same list that goes to the engine when this one has finished."""

    def __post_init__(self) -> None:
        self.times = RowTimes(self.exchange.arrived_at)
        self.first_sequence_token_at = self.exchange.arrived_at


class OpenRows:
    """Holds a model's open rows, and counts each tenant's requests. Any thread may call it."""

    def __init__(self) -> None:
        self.by_request_id: dict[int, OpenRow] = {}
        self._lock = threading.Lock()
        self._counts = OpenRequests()
        self._preparing: set[Exchange] = set()
        self._disconnected: FIFOCache[str, None] = FIFOCache(_MAX_DISCONNECTED_CLIENTS)
        """The tokens of the latest clients that have left. Their requests may still be on their way here."""

    def check_room(self, tenant: Tenant, max_batch_size: int, max_queue_size: int) -> None:
        with self._lock:
            self._counts.check_room(tenant, max_batch_size, max_queue_size)

    def begin_preparing(self, exchange: Exchange) -> None:
        with self._lock:
            self._preparing.add(exchange)
            self._counts.add(exchange.tenant)

    def end_preparing(self, exchange: Exchange) -> None:
        with self._lock:
            self._preparing.remove(exchange)
            self._counts.remove(exchange.tenant)

    def add(self, rows: list[OpenRow]) -> None:
        with self._lock:
            for row in rows:
                self.by_request_id[row.collector.request.id] = row
                self._counts.add(row.exchange.tenant)

    def remove(self, request_id: int) -> OpenRow:
        with self._lock:
            row = self.by_request_id.pop(request_id)
            self._counts.remove(row.exchange.tenant)
        return row

    def snapshot(self) -> list[OpenRow]:
        return list(self.by_request_id.values())

    def stop(self, tenant: Tenant, triton_id: str) -> list[OpenRow]:
        """Marks the tenant's open request with this id, and returns its rows. Raises if there are several."""
        with self._lock:
            rows = [row for row in self.by_request_id.values() if not row.cancelled]
            named = [
                exchange
                for exchange in {row.exchange for row in rows} | self._preparing
                if exchange.id == triton_id and exchange.tenant == tenant and not exchange.is_stopped
            ]
            if len(named) > 1:
                raise RequestError(
                    f"stop is ambiguous, since {len(named)} open requests have the id {show(triton_id)}, so none was "
                    "stopped; give each request an id of its own"
                )
            for exchange in named:
                exchange.is_stopped = True
            return [row for row in rows if row.exchange in named]

    def disconnect(self, client: str) -> list[OpenRow]:
        """Remembers that a client has left, and returns the rows of its requests."""
        with self._lock:
            self._disconnected[client] = None
            return [row for row in self.by_request_id.values() if row.exchange.client == client]

    def is_disconnected(self, exchange: Exchange) -> bool:
        with self._lock:
            return exchange.client in self._disconnected
