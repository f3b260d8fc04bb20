"""Logs, dumps and traces finished requests. No step waits for a file, and prompts are kept only if asked for."""

import dataclasses
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from headrace.api.layer_configs import ObservabilityConfig
from headrace.base.errors import first_line
from headrace.base.io_threads import IoHealth, IoThreads
from headrace.base.logs import log_request
from headrace.engine.tracing import open_tracer
from headrace.protocol.output import EngineOutput
from headrace.protocol.request import EngineRequest

logger = logging.getLogger(__name__)

_MAX_LOGGED_CHARACTERS = 2048
_MAX_PENDING_DUMPS = 4096


class RequestLogger:
    def __init__(self, config: ObservabilityConfig, decode: Callable[[list[int]], str]) -> None:
        self._settings: dict[str, Any] = {
            "log_requests": config.log_requests,
            "log_prompts": config.log_prompts,
            "request_dump_folder": config.request_dump_folder,
            "crash_dump_folder": config.crash_dump_folder,
        }
        self._decode = decode
        self._tracer = open_tracer(config)
        self._output_token_ids: dict[int, dict[int, list[int]]] = {}
        """The tokens so far, by request id and by the index of the sequence."""
        self._writer: IoThreads | None = None
        self._health = IoHealth("requests cannot be dumped")
        # Each of these counters has only one thread that writes it, so they need no lock.
        self._num_submitted = 0
        self._num_written = 0

    def configure(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Changes some settings, and returns all of them."""
        self._settings |= changes
        if not self.is_enabled:
            self._output_token_ids = {}
        return dict(self._settings)

    @property
    def is_enabled(self) -> bool:
        """Whether `add_outputs` and `log_finished` need to be called."""
        return bool(self._settings["log_requests"] or self._settings["request_dump_folder"] or self._tracer)

    def add_outputs(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            sequences = self._output_token_ids.setdefault(output.request_id, {})
            if output.beam_scores is not None:
                sequences.pop(output.index, None)  # A beam's output holds all of its tokens.
            sequences.setdefault(output.index, []).extend(output.token_ids)

    def log_finished(self, request: EngineRequest, last_output: EngineOutput) -> None:
        summary = last_output.summary
        assert summary is not None
        assert last_output.finish is not None
        output_token_ids = list(self._output_token_ids.pop(request.id, {}).values())
        metrics = summary.metrics
        entry = {
            "id": request.observability.label,
            "input_tokens": summary.num_input_tokens or request.num_input_tokens,
            "cached_tokens": summary.num_cached_tokens,
            "output_tokens": sum(map(len, output_token_ids)),
            "finish_reason": last_output.finish.reason,
            "seconds": round(metrics.events[-1].timestamp - metrics.events[0].timestamp, 4) if metrics else 0.0,
        }
        if self._tracer and request.observability.traceparent and metrics:
            self._tracer.record(request.observability, metrics, entry)
        if request.observability.no_logs:
            return
        if last_output.finish.error is not None:
            entry["error"] = last_output.finish.error
        if self._settings["log_requests"]:
            self._log(request, entry)
        if folder := self._settings["request_dump_folder"]:
            self._dump_later(folder, request, entry, output_token_ids)

    def _log(self, request: EngineRequest, entry: dict[str, Any]) -> None:
        if self._settings["log_prompts"]:
            prompt = request.encoder_input.token_ids if request.encoder_input else request.prompt_token_ids
            token_ids = prompt[:_MAX_LOGGED_CHARACTERS]
            entry = entry | {"prompt": self._decode(token_ids)[:_MAX_LOGGED_CHARACTERS] or token_ids}
        log_request(logger, entry)

    def _dump_later(
        self, folder: str, request: EngineRequest, entry: dict[str, Any], output_token_ids: list[list[int]]
    ) -> None:
        if self._num_submitted - self._num_written >= _MAX_PENDING_DUMPS:
            return

        def dump() -> None:
            full_entry = entry | _describe(request) | {"output_ids": output_token_ids}
            self._write(folder, f"requests-{os.getpid()}.jsonl", [full_entry])
            self._num_written += 1

        if self._writer is None:
            self._writer = IoThreads(1, "headrace-dumps")
        self._num_submitted += 1
        self._writer.submit(dump)

    def dump_crash(self, error: BaseException, requests: Iterable[EngineRequest]) -> None:
        """Writes the open requests on the calling thread, since the process may be about to end."""
        if folder := self._settings["crash_dump_folder"]:
            entries = [_describe(request) for request in requests if not request.observability.no_logs]
            self._write(folder, f"crash-{time.time_ns()}.jsonl", [{"error": first_line(error)}, *entries])

    def _write(self, folder: str, name: str, entries: list[dict[str, Any]]) -> None:
        try:
            path = Path(folder).expanduser()
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(path / name, "a", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
                file.writelines(json.dumps(entry, default=sorted) + "\n" for entry in entries)
            self._health.succeed()
        except OSError as error:
            self._health.fail(first_line(error))

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        if self._tracer:
            self._tracer.close()


def _describe(request: EngineRequest) -> dict[str, Any]:
    """Returns enough to send the request again, except for its tensors and media."""
    description: dict[str, Any] = {"id": request.observability.label, "input_ids": request.prompt_token_ids}
    if request.encoder_input:
        description["source_ids"] = request.encoder_input.token_ids
    description["adapter"] = (request.lora.name or request.lora.task_id) if request.lora else None
    description["sampling"] = dataclasses.asdict(request.sampling)
    description["stopping"] = dataclasses.asdict(request.stopping)
    if request.beam_search:
        description["beams"] = dataclasses.asdict(request.beam_search)
    return description
