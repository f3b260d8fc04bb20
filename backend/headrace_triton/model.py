"""The class that Triton's Python backend drives."""

import contextlib
import gc
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import triton_python_backend_utils as pb_utils

from headrace.base.errors import HeadraceError, StartupError
from headrace.base.logs import log_to_stderr
from headrace.integration import EngineClient
from headrace_triton.api_keys import ApiKeys
from headrace_triton.configs.completion import complete_config
from headrace_triton.configs.reading import read_config
from headrace_triton.control import addresses_of, check_exposure
from headrace_triton.dialects.catalog import DIALECTS
from headrace_triton.dialects.control import CONTROL
from headrace_triton.draining import Draining
from headrace_triton.intake import Intake
from headrace_triton.launcher_link import connect_to_launcher
from headrace_triton.metrics.borrowed import borrowed_families
from headrace_triton.metrics.families import OF_THE_MODEL, label_families
from headrace_triton.metrics.reporter import MetricsReporter
from headrace_triton.responder import Responder
from headrace_triton.shared_memory import bound_string_tensors

logger = logging.getLogger(__name__)

# A response takes the GIL several times, and by default each would wait 5 ms for a worker that is busy in Python.
_SWITCH_SECONDS = 0.0001


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    log_to_stderr()
    try:
        yield
    except HeadraceError as error:
        logger.error("%s", error)
        raise pb_utils.TritonModelException(str(error)) from None


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        with _explaining_failure():
            complete_config(config, Path(pb_utils.get_model_dir()))
        return config

    def initialize(self, args: dict[str, str]) -> None:
        # This process does no arithmetic, and more threads would take cores from the engine.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        with _explaining_failure():
            gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
            config = read_config(json.loads(args["model_config"]), Path(pb_utils.get_model_dir()), gpu)
            dialect, deployment = config.dialect, config.deployment
            keys = ApiKeys.from_environment()
            if dialect is CONTROL:
                if not deployment.config.enable_control:
                    raise StartupError("the control model loads only if its parameter enable_control is true")
                check_exposure(addresses_of(psutil.Process(os.getppid()).cmdline()))
            rank = 2 * list(DIALECTS).index(dialect.name) + (not config.decoupled) if dialect.parse else None
            # The parent is the tritonserver, whose models share an engine.
            self._client = EngineClient(deployment.model, deployment.config, os.getppid(), rank)
        frontend = self._client.input_processor
        borrowed = borrowed_families(dialect.name, config.settings, frontend.model)
        labels = {"model": args["model_name"], "version": args["model_version"]}
        self._metrics = MetricsReporter(
            (*OF_THE_MODEL, *borrowed, *label_families(frontend.model.metric_labels)) if dialect.parse else (), labels
        )
        draining = Draining(labels["model"], labels["version"], deployment.config.drain_timeout)
        self._responder = Responder(self._client, deployment.config, self._metrics, draining)
        self._launcher = connect_to_launcher(draining.begin, self._responder.note_disconnect)
        self._intake = Intake(config, frontend, self._responder, keys, is_watched=self._launcher is not None)
        bound_string_tensors()
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # A full collection stops all streams, and need not walk the libraries.

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._intake.take(request)

    def is_ready(self) -> bool:
        """Triton calls it from release 26.03 on."""
        return self._client.ready

    def finalize(self) -> None:
        if self._launcher is not None:
            self._launcher.close()
        self._intake.close()
        self._responder.close()
        self._client.close()
        self._metrics.close()
        gc.unfreeze()
        gc.collect()  # a leftover reference to one of Triton's objects can keep the process from exiting
