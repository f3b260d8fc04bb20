"""Takes Triton's requests apart, and gives each row to its dialect and then to the engine.

Triton hands a model one request after another. So only small requests are prepared on its thread, and worker threads
prepare the others.
"""

import dataclasses
import functools
import secrets
import threading
from dataclasses import dataclass, field
from typing import Any

from headrace.api.request import Request
from headrace.base.errors import HeadraceError, RequestError, UnavailableError
from headrace.integration import InputProcessor, max_output_bytes, traces_url
from headrace_triton.api_keys import ApiKeys
from headrace_triton.configs.reading import ModelConfig
from headrace_triton.control import read_control
from headrace_triton.describer import Describer
from headrace_triton.dialects.control import CONTROL
from headrace_triton.dialects.dialect import Incoming, using_client_names
from headrace_triton.envelope import pop_authorization, pop_observability_options, read_parameters
from headrace_triton.exchange import CancelledError, Exchange
from headrace_triton.launcher_link import CLIENT_PARAMETER
from headrace_triton.open_rows import OpenRow
from headrace_triton.responder import Responder
from headrace_triton.rows import checked_size, find_list, read_row, split_list, split_rows
from headrace_triton.workers import FairThreadPool

UNWATCHED_TIMEOUT = 600.0
"""The seconds that an unstreamed request without `max_tokens` gets, where nothing reports that its client has left."""

_NUM_THREADS = 3
_BYTES_PER_SECOND = 2**22  # This is a rough speed of tokenizing, by which tenants take turns.
# A row, and a parameter, cost as much to read as this many bytes of text.
_ROW_BYTES = 4096
_PARAMETER_BYTES = 256
_MAX_ORDINARY_SEQUENCES = 16
"""Rows with more sequences than this in all are a large batch, which the scheduler keeps from crowding others out."""
_MAX_PENDING_REQUESTS = 4
"""The requests that wait for a worker may together be as large as this many of the largest that is accepted."""


@dataclass(eq=False)
class _Arrival:
    """A Triton request that has been split into rows, which have yet to be read."""

    exchange: Exchange
    triton_request: Any
    """It is kept alive here, because the rows are views of its memory."""
    rows: list[dict[str, Any]]
    parameters: dict[str, Any]
    observability_options: dict[str, Any]
    size: int
    predecessors: list[threading.Event] = field(default_factory=list)
    """The `done` events of the same tenant's requests that the workers had when this one arrived."""
    done: threading.Event = field(default_factory=threading.Event)
    """It is set once a worker has submitted or refused the request."""

    @property
    def cost(self) -> int:
        """The work of preparing the request, as bytes of text."""
        return self.size + _ROW_BYTES * len(self.rows) + _PARAMETER_BYTES * len(self.parameters)


class Intake:
    """Triton's thread calls `take` with each request. The responder answers those that reach the engine."""

    def __init__(
        self,
        config: ModelConfig,
        input_processor: InputProcessor,
        responder: Responder,
        describer: Describer,
        keys: ApiKeys,
        is_watched: bool,
    ) -> None:
        """If the model `is_watched`, `headrace serve` tells it of each client that leaves."""
        self._config = config
        self._dialect = config.dialect
        self._input_processor = input_processor
        self._responder = responder
        self._describer = describer
        self._is_watched = is_watched
        self._is_tracing = traces_url(config.deployment.config.observability_config) is not None
        self._keys = keys
        self._pool = FairThreadPool(_NUM_THREADS, "headrace-intake")
        self._pending: dict[Exchange, _Arrival] = {}

    def close(self) -> None:
        self._pool.close()

    def take(self, triton_request: Any) -> None:
        """It never raises, since that would fail every request of Triton's call."""
        exchange = Exchange(triton_request, self._config)
        try:
            self._dispatch(triton_request, exchange)
        except Exception as error:
            self._responder.refuse_request(exchange, error)

    def _dispatch(self, triton_request: Any, exchange: Exchange) -> None:
        exchange.read_envelope(triton_request)
        parameters, parameter_bytes = read_parameters(triton_request)
        exchange.tenant = self._keys.tenant_of(pop_authorization(parameters))
        exchange.is_logged &= str(parameters.get("no_logs")).lower() not in ("true", "1")
        exchange.client = parameters.pop(CLIENT_PARAMETER, None)
        arrays = {tensor.name(): tensor.as_numpy() for tensor in triton_request.inputs()}
        if self._dialect is CONTROL:
            inputs = read_row(self._config, arrays)
            message = read_control(self._responder.next_id(), inputs["request"], inputs.get("tensors"))
            self._responder.control(message, functools.partial(_send_report, exchange))
            return
        if self._dialect.stop_input in arrays and arrays[self._dialect.stop_input].any():
            self._stop(exchange)
            return
        if self._answers_for_the_server(exchange, arrays):
            return
        self._responder.check_room(exchange.tenant)
        size = checked_size(self._config, arrays, parameter_bytes)
        observability_options = pop_observability_options(parameters, triton_request if self._is_tracing else None)
        if list_name := find_list(self._config, arrays):
            rows, size = split_list(list_name, arrays, size)
            exchange.merges_rows = True
            exchange.has_large_responses = True
        else:
            rows = split_rows(self._config, arrays)
        exchange.expect_rows(len(rows))
        arrival = _Arrival(exchange, triton_request, rows, parameters, observability_options, size)
        # A chat template is a program, whose time no size foretells.
        self._admit(arrival, is_costly=arrival.cost > self._dialect.inline_bytes or "messages" in arrays)

    def _answers_for_the_server(self, exchange: Exchange, arrays: dict[str, Any]) -> bool:
        """Takes the tasks `describe` and `cancel`, which a full queue must not refuse."""
        name = self._dialect.task_input
        task = self._config.inputs[name].read(arrays[name]) if name in arrays and name is not None else None
        if task == "describe":
            self._describer.describe(exchange)
        elif task == "cancel":
            self._stop(exchange)
        return task in ("describe", "cancel")

    def _admit(self, arrival: _Arrival, is_costly: bool) -> None:
        tenant = arrival.exchange.tenant
        # The values are copied first, since workers delete entries meanwhile.
        earlier = [pending for pending in list(self._pending.values()) if pending.exchange.tenant == tenant]
        arrival.predecessors = [pending.done for pending in earlier]
        if is_costly:
            self._check_pending_bytes(earlier, arrival)
            self._defer(arrival, None)
            return
        rows = self._prepare(arrival)
        if earlier and _must_keep_order(rows):
            self._defer(arrival, rows)
        else:
            self._responder.submit(rows)

    def _check_pending_bytes(self, earlier: list[_Arrival], arrival: _Arrival) -> None:
        waiting = sum(pending.size for pending in earlier)
        limit = _MAX_PENDING_REQUESTS * self._config.deployment.config.max_request_bytes
        if earlier and waiting + arrival.size > arrival.exchange.tenant.share_of(limit):
            raise UnavailableError(f"the queue is full: requests of {waiting} bytes are waiting to be read")

    def _defer(self, arrival: _Arrival, rows: list[OpenRow] | None) -> None:
        """Has a worker submit the request. The worker first prepares it, unless `rows` has the prepared rows."""
        exchange = arrival.exchange

        def work() -> None:
            try:
                self._submit_deferred(arrival, rows)
            except Exception as error:
                self._responder.refuse_request(exchange, error)
            finally:
                self._responder.end_preparing(exchange)
                del self._pending[exchange]
                arrival.done.set()

        self._pending[exchange] = arrival
        self._responder.begin_preparing(exchange)
        self._pool.submit(exchange.tenant, arrival.cost / _BYTES_PER_SECOND, work)

    def _submit_deferred(self, arrival: _Arrival, rows: list[OpenRow] | None) -> None:
        if rows is None:
            if self._responder.is_abandoned(arrival.exchange):
                arrival.exchange.fail_all_rows(CancelledError("the request was cancelled"))
                return
            rows = self._prepare(arrival)
        if _must_keep_order(rows):
            for done in arrival.predecessors:
                done.wait()
        self._responder.submit(rows)

    def _prepare(self, arrival: _Arrival) -> list[OpenRow]:
        """Answers the rows that are refused or need no engine, and returns the others."""
        exchange = arrival.exchange
        rows: list[OpenRow] = []
        for index, arrays in enumerate(arrival.rows):
            if exchange.closed:
                return []
            try:
                batch_index = index if len(arrival.rows) > 1 else None
                inputs = read_row(self._config, arrays)
                settings = self._config.settings
                incoming = Incoming(inputs, arrival.parameters, settings, self._input_processor, batch_index)
                if (transform := self._dialect.transform_for(inputs)) is None:
                    rows.append(self._open_row(arrival, index, incoming))
                else:
                    self._relay_cancel(exchange, inputs)
                    exchange.send(index, [transform(incoming)], ends_row=True)
            except Exception as error:
                self._responder.refuse_row(exchange, index, error)
        if len(rows) > 1:
            self._check_output_size(rows)
            if sum(row.collector.request.num_sequences for row in rows) > _MAX_ORDINARY_SEQUENCES:
                _mark_as_batch(rows)
        if exchange.closed:
            return []
        if arrival.rows[0].keys() & self._dialect.list_inputs:
            return _first_window(rows, self._responder.list_window(exchange.tenant))
        return rows

    def _check_output_size(self, rows: list[OpenRow]) -> None:
        model = self._input_processor.model
        size = sum(max_output_bytes(row.collector.request, row.parsed.request.sampling_config, model) for row in rows)
        if size > model.max_logits_bytes:
            raise RequestError(
                f"the logits and log-probs of all rows could give {size} bytes; the limit is {model.max_logits_bytes} "
                "(max_logits_bytes)"
            )

    def _open_row(self, arrival: _Arrival, index: int, incoming: Incoming) -> OpenRow:
        assert self._dialect.parse is not None
        exchange = arrival.exchange
        parsed = self._dialect.parse(incoming)
        exchange.is_logged &= not parsed.request.sampling_config.no_logs
        changes = dict(arrival.observability_options)
        if self._needs_deadline(parsed.request):
            changes["timeout"] = UNWATCHED_TIMEOUT
        if changes:
            config = dataclasses.replace(parsed.request.sampling_config, **changes)
            parsed = dataclasses.replace(parsed, request=dataclasses.replace(parsed.request, sampling_config=config))
        if parsed.request.streaming and not self._config.decoupled:
            raise RequestError("streaming needs a decoupled model, and this one is not")
        request_id = self._responder.next_id()
        with using_client_names(parsed.client_names):
            collector = self._input_processor.prepare(
                request_id, parsed.request, parsed.client_names["prompt"], exchange.id, exchange.tenant
            )
        if parsed.cancel_handle is not None:
            collector.request = dataclasses.replace(collector.request, cancel_handle=parsed.cancel_handle)
        return OpenRow(exchange, index, parsed, collector)

    def _needs_deadline(self, request: Request) -> bool:
        """Triton does not notice a client that leaves an unstreamed HTTP request, which could then run for hours."""
        config = request.sampling_config
        is_bounded = config.max_tokens is not None or config.timeout or self._input_processor.model.request_timeout
        return not (self._is_watched or request.streaming or is_bounded)

    def _relay_cancel(self, exchange: Exchange, inputs: dict[str, Any]) -> None:
        """Triton passes an ensemble's cancel only to steps that start later, such as this one for the next token."""
        if self._dialect.cancel_handle_input is None:
            return
        handle = inputs.get(self._dialect.cancel_handle_input)
        if handle and exchange.is_cancelled():
            self._responder.cancel_by_handle(handle)

    def _stop(self, exchange: Exchange) -> None:
        if not exchange.id:
            raise RequestError("stop needs the id of the request to cancel, and this request has no id")
        self._responder.stop(exchange.tenant, exchange.id)
        if self._dialect.stop_is_error:
            exchange.fail(0, CancelledError("the request with this id was cancelled"))
        else:
            exchange.send(0, [{}], ends_row=True)  # NVIDIA's BLS reads a response, so a final flag alone will not do.


def _send_report(exchange: Exchange, report: str | HeadraceError) -> None:
    if isinstance(report, HeadraceError):
        exchange.fail(0, report)
        return
    try:
        exchange.send(0, [{"response": [report]}], ends_row=True)
    except Exception as error:
        exchange.fail_all_rows(error)


def _first_window(rows: list[OpenRow], window: int) -> list[OpenRow]:
    """A list may be longer than the queue. Each later row goes to the engine when an earlier one has finished."""
    for row, successor in zip(rows, rows[window:], strict=False):
        row.successor = successor
    return rows[:window]


def _must_keep_order(rows: list[OpenRow]) -> bool:
    """A session's turns and the uses of an adapter's id must reach the engine in the order in which they were sent."""
    for row in rows:
        request = row.collector.request
        if request.session is not None or (request.lora is not None and request.lora.name is None):
            return True
    return False


def _mark_as_batch(rows: list[OpenRow]) -> None:
    batch_id = secrets.token_hex(8)
    for row in rows:
        row.collector.request = dataclasses.replace(row.collector.request, batch_id=batch_id)
