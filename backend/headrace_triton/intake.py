"""Takes Triton's requests apart, and gives each row to its dialect and then to the engine."""

import contextlib
import dataclasses
import json
from typing import Any

from headrace.errors import RequestError, UnavailableError, first_line, queue_is_full
from headrace.frontend import Frontend
from headrace.observing.endpoint import traces_url
from headrace_triton.configs.reading import ModelConfig
from headrace_triton.control import read_control
from headrace_triton.dialects.control import CONTROL
from headrace_triton.dialects.dialect import Incoming, client_names
from headrace_triton.exchange import CancelledError, Exchange
from headrace_triton.responder import Accepted, Responder
from headrace_triton.rows import read_row, split_rows

_OBSERVING = ("no_logs", "no_metrics", "labels", "traceparent", "tracestate")


class Intake:
    def __init__(self, config: ModelConfig, frontend: Frontend, responder: Responder) -> None:
        self._config, self._dialect = config, config.dialect
        self._frontend = frontend
        self._responder, self._traces = responder, traces_url(config.deployment.config) is not None

    def take(self, request: Any) -> None:
        """Never raises, since that would fail every request of Triton's call."""
        exchange = Exchange(request, self._config)
        try:
            arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            if self._dialect is CONTROL:
                inputs = read_row(self._config, arrays)
                message = read_control(self._responder.next_id(), inputs["request"], inputs.get("tensors"))
                return self._responder.control(exchange, message)
            if self._dialect.stop_input in arrays and arrays[self._dialect.stop_input].any():
                return self._stop(exchange)
            self._check_room()
            parameters, rows = _parameters(request), split_rows(self._config, arrays)
            observing = _take_observing(parameters, request if self._traces else None)
        except Exception as error:
            return self._responder.refuse(exchange, 0, error)
        exchange.expect_rows(len(rows))
        accepted = []
        for index, row in enumerate(rows):
            try:
                batch_index = index if len(rows) > 1 else None
                incoming = Incoming(
                    read_row(self._config, row), parameters, self._config.settings, self._frontend, batch_index
                )
                accepted += self._translate(exchange, index, incoming, observing)
            except Exception as error:
                self._responder.refuse(exchange, index, error)
        if accepted and not exchange.closed:
            self._responder.submit(accepted)

    def _check_room(self) -> None:
        """The engine would refuse it too, but only after the work of tokenising."""
        config = self._config.deployment.config
        sizes = self._frontend.model.max_batch_size, config.max_queue_size
        if self._responder.num_open >= sum(sizes) * max(config.num_replicas, self._responder.num_replicas):
            raise UnavailableError(queue_is_full(self._responder.num_open, *sizes))

    def _translate(
        self, exchange: Exchange, index: int, incoming: Incoming, observing: dict[str, Any]
    ) -> list[Accepted]:
        if self._dialect.parse is None:
            assert self._dialect.transform is not None
            exchange.send(index, [self._dialect.transform(incoming)], ends_row=True)
            return []
        row = self._dialect.parse(incoming)
        if observing:
            config = dataclasses.replace(row.request.sampling_config, **observing)
            row = dataclasses.replace(row, request=dataclasses.replace(row.request, sampling_config=config))
        if row.request.streaming and not self._config.decoupled:
            raise RequestError("streaming needs a decoupled model, and this one is not")
        with client_names(row.names):
            answer = self._frontend.prepare(self._responder.next_id(), row.request, row.names["prompt"], exchange.id)
        return [Accepted(exchange, index, row, answer)]

    def _stop(self, exchange: Exchange) -> None:
        if not exchange.id:
            raise RequestError("stop needs the id of the request to cancel, and this request has no id")
        self._responder.cancel(exchange.id)
        if self._dialect.stop_is_error:
            exchange.fail(0, CancelledError("the request with this id was cancelled"))
        else:
            exchange.send(0, [{}], ends_row=True)  # a real response, since NVIDIA's BLS reads one


def _take_observing(parameters: dict[str, Any], traced: Any) -> dict[str, Any]:
    """These are parameters in every dialect. Triton makes parameters of the headers that it is told to forward."""
    observing = {name.lower(): parameters.pop(name) for name in list(parameters) if name.lower() in _OBSERVING}
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # no trace of Triton's own, or not OpenTelemetry's
        context = json.loads(traced.trace().get_context())
        observing |= {name: context[name] for name in ("traceparent", "tracestate") if context.get(name)}
    return {name: value for name, value in observing.items() if value != ""}


def _parameters(request: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(request.parameters() or "{}"))
    except ValueError as error:
        raise RequestError(
            f"the request parameters must be UTF-8 text or finite numbers: {first_line(error)}"
        ) from None
