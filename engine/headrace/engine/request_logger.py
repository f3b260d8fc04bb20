"""What is written down of requests. No step waits for a file, and no prompt is kept unless the operator asks."""

import dataclasses
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from headrace.api.layer_configs import (
    ObservabilityConfig,
)
from headrace.base.errors import first_line
from headrace.base.io_threads import Health, IoThreads
from headrace.engine.tracing import open_tracer
from headrace.protocol.output import EngineOutput
from headrace.protocol.request import EngineRequest

logger = logging.getLogger(__name__)

_SETTINGS = ("log_requests", "log_prompts", "request_dump_folder", "crash_dump_folder")
_LOGGED_CHARACTERS = 2048
_MOST_UNWRITTEN = 4096


class RequestLogger:
    def __init__(self, config: ObservabilityConfig, decode: Callable[[list[int]], str]) -> None:
        self._settings: dict[str, Any] = {name: getattr(config, name) for name in _SETTINGS}
        self._decode, self._tracer = decode, open_tracer(config)
        self._answers: dict[int, dict[int, list[int]]] = {}
        self._writer: IoThreads | None = None
        self._health = Health("requests cannot be dumped")
        self._num_submitted = self._num_written = 0

    def configure(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        self._settings |= changes
        self._answers = self._answers if self.follows_tokens else {}
        return dict(self._settings)

    @property
    def follows_tokens(self) -> bool:
        return bool(self._settings["log_requests"] or self._settings["request_dump_folder"] or self._tracer)

    def follow(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            answer = self._answers.setdefault(output.request_id, {})
            if output.beam is not None:
                answer.pop(output.index, None)
            answer.setdefault(output.index, []).extend(output.token_ids)

    def close_entry(self, request: EngineRequest, last: EngineOutput) -> None:
        assert last.summary is not None
        assert last.finish is not None
        answers, metrics = [*self._answers.pop(request.id, {}).values()], last.summary.metrics
        facts = {
            "id": request.observability.label,
            "input_tokens": last.summary.num_input_tokens or request.num_input_tokens,
            "cached_tokens": last.summary.num_cached_tokens,
            "output_tokens": sum(map(len, answers)),
            "finish_reason": last.finish.reason,
            "seconds": round(metrics.events[-1].timestamp - metrics.events[0].timestamp, 4) if metrics else 0.0,
        }
        if self._tracer and request.observability.traceparent and metrics:
            self._tracer.record(request.observability, metrics, facts)
        if request.observability.no_logs:
            return
        if self._settings["log_requests"]:
            token_ids = (request.encoder_input.token_ids if request.encoder_input else request.prompt_token_ids)[
                :_LOGGED_CHARACTERS
            ]
            shown = (
                {"prompt": self._decode(token_ids)[:_LOGGED_CHARACTERS] or token_ids}
                if self._settings["log_prompts"]
                else {}
            )
            logger.info("request %s", json.dumps(facts | shown))  # as ASCII, so a client's text cannot pose as a line
        if (
            folder := self._settings["request_dump_folder"]
        ) and self._num_submitted - self._num_written < _MOST_UNWRITTEN:
            self._writer, self._num_submitted = self._writer or IoThreads(1, "headrace-dumps"), self._num_submitted + 1
            self._writer.submit(lambda: self._dump(folder, facts | _described(request) | {"output_ids": answers}))

    def _dump(self, folder: str, entry: dict[str, Any]) -> None:
        self._write(folder, f"requests-{os.getpid()}.jsonl", [entry])
        self._num_written += 1

    def dump_crash(self, error: BaseException, requests: Iterable[EngineRequest]) -> None:
        """At once, since the process may end."""
        if folder := self._settings["crash_dump_folder"]:
            entries = [_described(request) for request in requests if not request.observability.no_logs]
            self._write(folder, f"crash-{time.time_ns()}.jsonl", [{"error": first_line(error)}, *entries])

    def _write(self, folder: str, name: str, entries: list[dict[str, Any]]) -> None:
        try:
            (path := Path(folder).expanduser()).mkdir(mode=0o700, parents=True, exist_ok=True)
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


def _described(request: EngineRequest) -> dict[str, Any]:
    """Enough to send it again, but for tensors and images."""
    parts = {"sampling": dataclasses.asdict(request.sampling), "stopping": dataclasses.asdict(request.stopping)}
    if request.beam_search:
        parts["beams"] = dataclasses.asdict(request.beam_search)
    source = {"source_ids": request.encoder_input.token_ids} if request.encoder_input else {}
    adapter = request.lora and (request.lora.name or request.lora.task_id)
    return {
        "id": request.observability.label,
        "input_ids": request.prompt_token_ids,
        **source,
        "adapter": adapter,
        **parts,
    }
