"""Takes Triton's requests apart, and gives each row to its dialect and then to the engine."""

import json
from collections.abc import Mapping
from typing import Any

from headrace.errors import RequestError, first_line
from headrace.frontend import Frontend
from headrace_triton.configs.reading import ModelConfig
from headrace_triton.dialects.dialect import Incoming, client_names
from headrace_triton.exchange import CancelledError, Exchange
from headrace_triton.responder import Accepted, Responder


class Intake:
    def __init__(self, config: ModelConfig, frontend: Frontend, responder: Responder) -> None:
        self._config, self._dialect = config, config.dialect
        self._frontend = frontend
        self._responder = responder

    def take(self, request: Any) -> None:
        """Never raises, since that would fail every request of Triton's call."""
        exchange = Exchange(request, self._config)
        try:
            arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            if self._dialect.stop_input in arrays and arrays[self._dialect.stop_input].any():
                return self._stop(exchange)
            parameters, rows = _parameters(request), self._split(arrays)
        except Exception as error:
            return self._responder.refuse(exchange, 0, error)
        exchange.expect_rows(len(rows))
        accepted = []
        for index, row in enumerate(rows):
            try:
                batch_index = index if len(rows) > 1 else None
                incoming = Incoming(self._read(row), parameters, self._config.settings, self._frontend, batch_index)
                accepted += self._translate(exchange, index, incoming)
            except Exception as error:
                self._responder.refuse(exchange, index, error)
        if accepted and not exchange.closed:
            self._responder.submit(accepted)

    def _split(self, arrays: dict[str, Any]) -> list[dict[str, Any]]:
        if not self._dialect.batched:
            return [arrays]
        count = max(map(len, arrays.values()), default=0)
        if not count:
            raise RequestError("the request has no rows")
        return [{name: array[row, ...] for name, array in arrays.items()} for row in range(count)]

    def _read(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        tensors = self._config.inputs
        for name in sorted(arrays.keys() - tensors.keys()):
            raise RequestError(f"{name} is in the model config, but Headrace does not support it")
        for name in sorted(self._config.required - arrays.keys()):
            raise RequestError(f"{name} is required")
        return {name: tensors[name].read(array) for name, array in arrays.items()}

    def _translate(self, exchange: Exchange, index: int, incoming: Incoming) -> list[Accepted]:
        if self._dialect.parse is None:
            assert self._dialect.transform is not None
            exchange.send(index, [self._dialect.transform(incoming)], ends_row=True)
            return []
        row = self._dialect.parse(incoming)
        if row.request.streaming and not self._config.decoupled:
            raise RequestError("streaming needs a decoupled model, and this one is not")
        with client_names(row.names):
            answer = self._frontend.prepare(self._responder.next_id(), row.request, row.names["prompt"])
        return [Accepted(exchange, index, row, answer)]

    def _stop(self, exchange: Exchange) -> None:
        if not exchange.id:
            raise RequestError("stop needs the id of the request to cancel, and this request has no id")
        self._responder.cancel(exchange.id)
        if self._dialect.stop_is_error:
            exchange.fail(0, CancelledError("the request with this id was cancelled"))
        else:
            exchange.send(0, [{}], ends_row=True)  # a real response, since NVIDIA's BLS reads one


def _parameters(request: Any) -> Mapping[str, Any]:
    try:
        return dict(json.loads(request.parameters() or "{}"))
    except ValueError as error:
        raise RequestError(
            f"the request parameters must be UTF-8 text or finite numbers: {first_line(error)}"
        ) from None
