"""Answers the native dialect's task `describe`."""

import json
import threading

import msgspec

from headrace.base.errors import HeadraceError
from headrace.base.logs import checkpoint_name
from headrace.integration import Control, EngineClient
from headrace_triton.configs.reading import ModelConfig
from headrace_triton.description import Description, Load
from headrace_triton.exchange import Exchange
from headrace_triton.responder import Responder


class Describer:
    """Any thread may call `describe`."""

    def __init__(self, config: ModelConfig, client: EngineClient, responder: Responder) -> None:
        self._config = config
        self._client = client
        self._responder = responder
        self._adapters = tuple(config.deployment.config.lora or ())
        self._lock = threading.Lock()
        self._waiting: list[Exchange] = []

    def describe(self, exchange: Exchange) -> None:
        """Where an operator can load adapters, the engine is asked for them.

        Callers share one open question, since the engine takes only so many operations at once.
        """
        if not self._config.deployment.config.enable_control or self._client.input_processor.model.adapters is None:
            self._answer(exchange)
            return
        with self._lock:
            self._waiting.append(exchange)
            is_first = len(self._waiting) == 1
        if is_first:
            message = Control.of(self._responder.next_id(), "list_adapters", {}, None)
            self._responder.control(message, self._on_adapters)

    def _on_adapters(self, report: str | HeadraceError) -> None:
        """While the engine restarts, the adapters that were last known are listed."""
        if isinstance(report, str):
            self._adapters = tuple(entry["name"] for entry in json.loads(report)["adapters"] if "name" in entry)
        with self._lock:
            waiting = self._waiting
            self._waiting = []
        for exchange in waiting:
            self._answer(exchange)

    def _answer(self, exchange: Exchange) -> None:
        try:
            exchange.send(0, [{"description": [msgspec.json.encode(self._description(exchange))]}], ends_row=True)
        except Exception as error:
            exchange.fail_all_rows(error)

    def _description(self, exchange: Exchange) -> Description:
        processor = self._client.input_processor
        model = processor.model
        checkpoint = checkpoint_name(self._config.deployment.model)
        load = self._responder.load
        classifies = model.pooling is not None and model.pooling.classifies
        return Description(
            names=tuple(getattr(self._config.settings, "served_model_name", ())) or (checkpoint,),
            checkpoint=checkpoint,
            kind="generation" if model.is_generative else "classification" if classifies else "embedding",
            max_model_len=model.max_model_len,
            temperature=model.sampling_defaults.get("temperature", 1.0),
            has_reasoning=processor.has_reasoning,
            adapters=self._adapters,
            list_window=self._responder.list_window(exchange.tenant),
            is_ready=self._client.ready,
            load=Load(load.requests_running, load.requests_waiting, load.kv_blocks_used, load.kv_blocks_capacity),
            tenant=exchange.tenant.name,
            num_tenants=exchange.tenant.num_tenants,
            gives_scores=classifies,
        )
