"""The class that Triton's Python backend drives."""

import gc
import json
import logging
import os
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from headrace.errors import HeadraceError
from headrace.logs import log_to_stderr
from headrace.service.client import EngineClient
from headrace_triton.dialects.native import NATIVE
from headrace_triton.exchange import Exchange
from headrace_triton.metrics import Metrics
from headrace_triton.model_config import complete_config, read_config
from headrace_triton.responder import Responder

logger = logging.getLogger(__name__)


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        complete_config(config, NATIVE)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        log_to_stderr()
        # This process does no arithmetic, and more threads would take cores from the engine.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            deployment = read_config(json.loads(args["model_config"]), Path(args["model_repository"]), NATIVE)
            # The parent is the tritonserver, whose models share an engine.
            self._client = EngineClient(deployment.model, deployment.config, owner=os.getppid())
        except HeadraceError as error:
            logger.error("%s", error)
            raise pb_utils.TritonModelException(str(error)) from None
        self._metrics = Metrics({"model": args["model_name"], "version": args["model_version"]})
        self._responder = Responder(self._client, self._metrics)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            exchange = Exchange(request, NATIVE)
            try:
                job = self._responder.adopt(exchange, exchange.parse(request))
            except Exception as error:  # one that left this method would fail every request of the call
                self._responder.refuse(exchange, error)
            else:
                self._client.submit([job])

    def finalize(self) -> None:
        self._responder.close()
        self._client.close()
        self._metrics.close()
        gc.collect()  # a leftover reference to one of Triton's objects can keep the process from exiting
