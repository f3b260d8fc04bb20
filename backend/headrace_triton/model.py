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
from headrace.protocol.model_info import ModelInfo
from headrace_triton.api_keys import ApiKeys
from headrace_triton.configs.completion import complete_config
from headrace_triton.configs.reading import ModelConfig, read_config
from headrace_triton.control import check_exposure, listening_addresses
from headrace_triton.describer import Describer
from headrace_triton.dialects.catalog import DIALECTS
from headrace_triton.dialects.control import CONTROL
from headrace_triton.draining import DrainTimer
from headrace_triton.intake import Intake
from headrace_triton.launcher_link import connect_to_launcher
from headrace_triton.metrics.borrowed import borrowed_families
from headrace_triton.metrics.families import MODEL_FAMILIES, Family, label_families
from headrace_triton.metrics.reporter import MetricsReporter
from headrace_triton.responder import Responder
from headrace_triton.shared_memory import bound_string_tensors

logger = logging.getLogger(__name__)

# A response takes the GIL several times, and by default each would wait 5 ms for a worker that is busy in Python.
_SWITCH_SECONDS = 0.0001


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    """Reports an expected error in one line, where Triton would show a traceback."""
    log_to_stderr()
    try:
        yield
    except HeadraceError as error:
        logger.error("%s", error)
        raise pb_utils.TritonModelException(str(error)) from None


def _check_control_model(config: ModelConfig) -> None:
    if not config.deployment.config.enable_control:
        raise StartupError("the control model loads only if its parameter enable_control is true")
    check_exposure(listening_addresses(psutil.Process(os.getppid()).cmdline()))


def _metrics_rank(config: ModelConfig) -> int | None:
    """Of the models that share an engine, the one with the lowest rank reports the engine's metrics."""
    if config.dialect.parse is None:
        return None
    rank = 2 * list(DIALECTS).index(config.dialect.name)
    return rank if config.decoupled else rank + 1


def _metric_families(config: ModelConfig, model: ModelInfo) -> list[Family]:
    """A model that sends no requests to the engine has no metrics."""
    if config.dialect.parse is None:
        return []
    borrowed = borrowed_families(config.dialect.name, config.settings, model)
    return [*MODEL_FAMILIES, *borrowed, *label_families(model.metric_labels)]


class TritonPythonModel:
    """Triton fixes the names of this class and of its methods."""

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
            log_to_stderr(config.deployment.model)
            engine_config = config.deployment.config
            keys = ApiKeys.from_environment()
            if config.dialect is CONTROL:
                _check_control_model(config)
            # The parent is the tritonserver, whose models share an engine.
            self._client = EngineClient(config.deployment.model, engine_config, os.getppid(), _metrics_rank(config))
        input_processor = self._client.input_processor
        labels = {"model": args["model_name"], "version": args["model_version"]}
        self._metrics = MetricsReporter(_metric_families(config, input_processor.model), labels)
        drain_timer = DrainTimer(args["model_name"], args["model_version"], engine_config.drain_timeout)
        self._responder = Responder(self._client, engine_config, self._metrics, drain_timer)
        self._launcher = connect_to_launcher(drain_timer.start, self._responder.on_disconnect)
        describer = Describer(config, self._client, self._responder)
        is_watched = self._launcher is not None
        self._intake = Intake(config, input_processor, self._responder, describer, keys, is_watched)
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
        gc.collect()  # A leftover reference to one of Triton's objects can keep the process from exiting.
