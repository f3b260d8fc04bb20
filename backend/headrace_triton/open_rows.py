"""The requests that a model has yet to answer, and whose they are."""

import threading
from dataclasses import dataclass, field

from headrace.base.errors import RequestError
from headrace.base.option_types import show
from headrace.base.tenants import OpenRequests, Tenant
from headrace.integration import OutputCollector
from headrace.protocol.output import EngineOutput
from headrace_triton.dialects.dialect import ParsedRow, RowTimes
from headrace_triton.exchange import Exchange

_MAX_DEPARTED = 4096


@dataclass(slots=True, eq=False)
class Accepted:
    """One row of a request, while the engine has it."""

    exchange: Exchange
    index: int
    row: ParsedRow
    answer: OutputCollector
    times: RowTimes = field(init=False)
    first_sequence_at: float = 0.0
    checked_at: float = 0.0
    cancelled: bool = False
    backlog: list[EngineOutput] | None = None
    """While a worker renders a response from the answer, new deltas wait here."""
    rests_until: float = 0.0

    def __post_init__(self) -> None:
        self.times = RowTimes(self.exchange.arrived_at)
        self.first_sequence_at = self.exchange.arrived_at


class OpenRows:
    """Any thread may call it."""

    def __init__(self) -> None:
        self.by_job_id: dict[int, Accepted] = {}
        self._lock = threading.Lock()
        self._counts = OpenRequests()
        self._preparing: set[Exchange] = set()
        self._departed: dict[str, None] = {}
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

    def add(self, rows: list[Accepted]) -> None:
        with self._lock:
            for row in rows:
                self.by_job_id[row.answer.request.id] = row
                self._counts.add(row.exchange.tenant)

    def remove(self, request_id: int) -> Accepted:
        with self._lock:
            row = self.by_job_id.pop(request_id)
            self._counts.remove(row.exchange.tenant)
        return row

    def rows(self) -> list[Accepted]:
        return list(self.by_job_id.values())

    def stop(self, tenant: Tenant, request_id: str) -> list[Accepted]:
        """Marks the tenant's open request with this id, and returns its rows. Raises if there are several."""
        with self._lock:
            rows = [row for row in self.by_job_id.values() if not row.cancelled]
            exchanges = {row.exchange for row in rows} | self._preparing
            named = [one for one in exchanges if one.id == request_id and one.tenant == tenant and not one.is_stopped]
            if len(named) > 1:
                raise RequestError(
                    f"stop is ambiguous, since {len(named)} open requests have the id {show(request_id)}, so none was "
                    "stopped; give each request an id of its own"
                )
            for exchange in named:
                exchange.is_stopped = True
            return [row for row in rows if row.exchange in named]

    def depart(self, client: str) -> list[Accepted]:
        """Notes that an HTTP client has left, and returns the rows of its request."""
        with self._lock:
            self._departed[client] = None
            if len(self._departed) > _MAX_DEPARTED:
                del self._departed[next(iter(self._departed))]
            return [row for row in self.by_job_id.values() if row.exchange.client == client]

    def has_departed(self, exchange: Exchange) -> bool:
        return exchange.client in self._departed
