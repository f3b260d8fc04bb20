"""Takes Triton's requests apart, and gives each row to its dialect and then to the engine.

Triton hands a model one request after another. So only small requests are prepared on its thread, and workers prepare
the others.
"""

import dataclasses
import secrets
import threading
from dataclasses import dataclass, field
from typing import Any

from headrace.api.request import Request
from headrace.base.errors import RequestError, UnavailableError
from headrace.integration import InputProcessor, answer_bytes, traces_url
from headrace_triton.api_keys import ApiKeys
from headrace_triton.configs.reading import ModelConfig
from headrace_triton.control import read_control
from headrace_triton.dialects.control import CONTROL
from headrace_triton.dialects.dialect import Incoming, using_client_names
from headrace_triton.envelope import read_parameters, take_authorization, take_observing
from headrace_triton.exchange import CancelledError, Exchange
from headrace_triton.launcher_link import CLIENT_PARAMETER
from headrace_triton.open_rows import Accepted
from headrace_triton.responder import Responder
from headrace_triton.rows import checked_size, read_row, split_rows
from headrace_triton.workers import FairWorkers

UNWATCHED_TIMEOUT = 600.0
"""Seconds for an unstreamed request without `max_tokens`, where nothing reports that its client has left."""

_NUM_WORKERS = 3
_BYTES_PER_SECOND = 2**22  # This is a rough speed of tokenising, by which tenants take turns.
# A row, and a parameter, cost as much to read as this many bytes of text.
_ROW_BYTES = 4096
_PARAMETER_BYTES = 256
_MAX_ORDINARY_SEQUENCES = 16
_MAX_PENDING_REQUESTS = 4
"""The requests that wait for a worker may together be as large as this many of the largest that is accepted."""


@dataclass(eq=False)
class _Arrival:
    exchange: Exchange
    request: Any
    """The rows are views of its memory."""
    rows: list[dict[str, Any]]
    parameters: dict[str, Any]
    observing: dict[str, Any]
    size: int
    earlier: list[threading.Event] = field(default_factory=list)
    """These are set when the requests of the same tenant that workers had at its arrival have been handed on."""
    done: threading.Event = field(default_factory=threading.Event)

    @property
    def cost(self) -> int:
        return self.size + _ROW_BYTES * len(self.rows) + _PARAMETER_BYTES * len(self.parameters)


class Intake:
    def __init__(
        self,
        config: ModelConfig,
        input_processor: InputProcessor,
        responder: Responder,
        keys: ApiKeys,
        is_watched: bool,
    ) -> None:
        """If the model `is_watched`, `headrace serve` tells it of each HTTP client that leaves."""
        self._config = config
        self._dialect = config.dialect
        self._frontend = input_processor
        self._responder = responder
        self._is_watched = is_watched
        self._traces = traces_url(config.deployment.config.observability_config) is not None
        self._keys = keys
        self._workers = FairWorkers(_NUM_WORKERS, "headrace-intake")
        self._pending: dict[Exchange, _Arrival] = {}

    def close(self) -> None:
        self._workers.close()

    def take(self, request: Any) -> None:
        """Never raises, since that would fail every request of Triton's call."""
        exchange = Exchange(request, self._config)
        try:
            self._route(request, exchange)
        except Exception as error:
            self._responder.refuse_whole(exchange, error)

    def _route(self, request: Any, exchange: Exchange) -> None:
        exchange.read_envelope(request)
        parameters, parameter_bytes = read_parameters(request)
        exchange.tenant = self._keys.tenant_of(take_authorization(parameters))
        exchange.client = parameters.pop(CLIENT_PARAMETER, None)
        arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if self._dialect is CONTROL:
            inputs = read_row(self._config, arrays)
            message = read_control(self._responder.next_id(), inputs["request"], inputs.get("tensors"))
            self._responder.control(exchange, message)
            return
        if self._dialect.stop_input in arrays and arrays[self._dialect.stop_input].any():
            self._stop(exchange)
            return
        self._responder.check_room(exchange.tenant)
        size = checked_size(self._config, arrays, parameter_bytes)
        observing = take_observing(parameters, request if self._traces else None)
        arrival = _Arrival(exchange, request, split_rows(self._config, arrays), parameters, observing, size)
        exchange.expect_rows(len(arrival.rows))
        earlier = [one for one in list(self._pending.values()) if one.exchange.tenant == exchange.tenant]
        arrival.earlier = [one.done for one in earlier]
        # A chat template is a program, whose time no size foretells.
        if arrival.cost > self._dialect.inline_bytes or "messages" in arrays:
            self._check_pending(earlier, arrival)
            self._hand_over(arrival, None)
            return
        accepted = self._prepare(arrival)
        if earlier and _builds_on_earlier(accepted):
            self._hand_over(arrival, accepted)
        else:
            self._responder.submit(accepted)

    def _check_pending(self, earlier: list[_Arrival], arrival: _Arrival) -> None:
        waiting = sum(one.size for one in earlier)
        limit = _MAX_PENDING_REQUESTS * self._config.deployment.config.max_request_bytes
        if earlier and waiting + arrival.size > arrival.exchange.tenant.share_of(limit):
            raise UnavailableError(f"the queue is full: requests of {waiting} bytes are waiting to be read")

    def _hand_over(self, arrival: _Arrival, accepted: list[Accepted] | None) -> None:
        """A worker prepares the request unless it is `accepted` already, and submits it."""
        exchange = arrival.exchange

        def work() -> None:
            try:
                self._finish(arrival, accepted)
            except Exception as error:
                self._responder.refuse_whole(exchange, error)
            finally:
                self._responder.end_preparing(exchange)
                del self._pending[exchange]
                arrival.done.set()

        self._pending[exchange] = arrival
        self._responder.begin_preparing(exchange)
        self._workers.submit(exchange.tenant, arrival.cost / _BYTES_PER_SECOND, work)

    def _finish(self, arrival: _Arrival, accepted: list[Accepted] | None) -> None:
        if accepted is None:
            if self._responder.is_abandoned(arrival.exchange):
                arrival.exchange.abandon(CancelledError("the request was cancelled"))
                return
            accepted = self._prepare(arrival)
        if _builds_on_earlier(accepted):
            for done in arrival.earlier:
                done.wait()
        self._responder.submit(accepted)

    def _prepare(self, arrival: _Arrival) -> list[Accepted]:
        """Answers the rows that are refused or need no engine, and returns the others."""
        exchange = arrival.exchange
        accepted: list[Accepted] = []
        for index, row in enumerate(arrival.rows):
            if exchange.closed:
                return []
            try:
                batch_index = index if len(arrival.rows) > 1 else None
                inputs = read_row(self._config, row)
                incoming = Incoming(inputs, arrival.parameters, self._config.settings, self._frontend, batch_index)
                if self._dialect.transform is None:
                    accepted.append(self._translate(exchange, index, incoming, arrival.observing))
                else:
                    self._relay_cancel(exchange, inputs)
                    exchange.send(index, [self._dialect.transform(incoming)], ends_row=True)
            except Exception as error:
                self._responder.refuse(exchange, index, error)
        if len(accepted) > 1:
            self._check_answers(accepted)
        if sum(row.answer.request.num_sequences for row in accepted) > _MAX_ORDINARY_SEQUENCES and len(accepted) > 1:
            _mark_as_batch(accepted)
        return [] if exchange.closed else accepted

    def _check_answers(self, accepted: list[Accepted]) -> None:
        model = self._frontend.model
        size = sum(answer_bytes(row.answer.request, row.row.request.sampling_config, model) for row in accepted)
        if size > model.max_logits_bytes:
            raise RequestError(
                f"the logits and log-probs of all rows could give {size} bytes; the limit is {model.max_logits_bytes} "
                "(max_logits_bytes)"
            )

    def _translate(self, exchange: Exchange, index: int, incoming: Incoming, observing: dict[str, Any]) -> Accepted:
        assert self._dialect.parse is not None
        row = self._dialect.parse(incoming)
        if changes := observing | self._default_deadline(row.request):
            config = dataclasses.replace(row.request.sampling_config, **changes)
            row = dataclasses.replace(row, request=dataclasses.replace(row.request, sampling_config=config))
        if row.request.streaming and not self._config.decoupled:
            raise RequestError("streaming needs a decoupled model, and this one is not")
        request_id = self._responder.next_id()
        with using_client_names(row.client_names):
            answer = self._frontend.prepare(
                request_id, row.request, row.client_names["prompt"], exchange.id, exchange.tenant
            )
        if row.cancel_handle is not None:
            answer.request = dataclasses.replace(answer.request, cancel_handle=row.cancel_handle)
        return Accepted(exchange, index, row, answer)

    def _default_deadline(self, request: Request) -> dict[str, Any]:
        """Triton does not notice a client that leaves an unstreamed HTTP request, which could then run for hours."""
        config = request.sampling_config
        is_bounded = config.max_tokens is not None or config.timeout or self._frontend.model.request_timeout
        return {} if self._is_watched or request.streaming or is_bounded else {"timeout": UNWATCHED_TIMEOUT}

    def _relay_cancel(self, exchange: Exchange, inputs: dict[str, Any]) -> None:
        """Triton passes an ensemble's cancel only to steps that start later, such as this one for the next token."""
        handle = inputs.get(self._dialect.cancel_handle_input or "")
        if handle and exchange.is_cancelled():
            self._responder.cancel_by_handle(handle)

    def _stop(self, exchange: Exchange) -> None:
        if not exchange.id:
            raise RequestError("stop needs the id of the request to cancel, and this request has no id")
        self._responder.stop(exchange.tenant, exchange.id)
        if self._dialect.stop_is_error:
            exchange.fail(0, CancelledError("the request with this id was cancelled"))
        else:
            exchange.send(0, [{}], ends_row=True)  # a real response, since NVIDIA's BLS reads one


def _builds_on_earlier(accepted: list[Accepted]) -> bool:
    """A session's turns and the uses of an adapter's id must reach the engine in the order in which they were sent."""
    requests = (row.answer.request for row in accepted)
    return any(
        request.session is not None or (request.lora is not None and request.lora.name is None) for request in requests
    )


def _mark_as_batch(accepted: list[Accepted]) -> None:
    batch_id = secrets.token_hex(8)
    for row in accepted:
        row.answer.request = dataclasses.replace(row.answer.request, batch_id=batch_id)
