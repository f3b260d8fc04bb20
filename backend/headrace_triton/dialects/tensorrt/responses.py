"""What the `tensorrt_llm` model answers."""

import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.api.request import Request
from headrace.api.result import Completion, Result, TokenScores
from headrace_triton.dialects.dialect import Outputs, Times
from headrace_triton.dialects.tensorrt import performance
from headrace_triton.dialects.tensorrt.phases import packed
from headrace_triton.dialects.tensors import stack_padded

_HANDLE_SECONDS = 0.1  # Each handle costs `postprocessing` a round trip to Triton.


class CoreRenderer:
    """Beams share a response. Sampled sequences each have their own."""

    def __init__(self, request: Request, inputs: Mapping[str, Any], batch_index: int | None) -> None:
        self._config, self._batch_index = request.sampling_config, batch_index
        self._wanted = {name.removeprefix("return_") for name in inputs if name.startswith("return_") and inputs[name]}
        self._logprobs: dict[int, list[tuple[float, float]]] = defaultdict(list)
        self.cancel_handle = secrets.token_hex(16) if request.streaming and "cancel_handle" in self._wanted else None
        self._handle_due = 0.0

    def __call__(self, result: Result, times: Times) -> list[Outputs]:
        responses = self._responses(result, times)
        if self.cancel_handle is not None and time.monotonic() >= self._handle_due:
            self._handle_due = time.monotonic() + _HANDLE_SECONDS
            responses[0]["cancel_handle"] = [[self.cancel_handle]]
        return responses

    def _responses(self, result: Result, times: Times) -> list[Outputs]:
        if self._config.beam_width > 1:
            self._logprobs.clear()
            return [self._respond(result.completions, result, times)]
        index = (self._config.n or 1) > 1
        return [
            self._respond([one], result, times) | ({"sequence_index": [[one.index]]} if index else {})
            for one in result.completions
        ]

    def _respond(self, beams: list[Completion], result: Result, times: Times) -> Outputs:
        wanted = self._wanted
        ends = [-1 if self._config.end_id == beam.stop_reason else None for beam in beams]  # end_id is left out
        token_ids = [beam.token_ids[:end] for beam, end in zip(beams, ends, strict=True)]
        places = [beam.scores[:end] for beam, end in zip(beams, ends, strict=True)]
        outputs: Outputs = {"output_ids": _padded(token_ids), "sequence_length": [list(map(len, token_ids))]}
        if "text" in wanted:
            outputs["text_output"] = [[beam.text for beam in beams]]
        if "log_probs" in wanted:
            outputs |= self._log_probs(beams, places)
        if self._config.return_generation_logits and any(places):
            logits = [np.array([one.logits for one in own]) if own else np.empty((0, 0)) for own in places]
            outputs["generation_logits"] = _padded(logits)
        if result.context_logits is not None:
            outputs["context_logits"] = result.context_logits[None]
        if result.encoder_output is not None:
            outputs["encoder_output"] = result.encoder_output[None]
        if result.kv_transfer_params:
            outputs["context_phase_params"] = [packed(result.kv_transfer_params)]
        counts = {"num_input_tokens": result.num_input_tokens, "num_output_tokens": sum(map(len, token_ids))}
        scalars: dict[str, Any] = {name: counts[name] for name in wanted & counts.keys()}
        if "weight_version" in wanted:
            scalars["weight_version"] = result.weight_version or ""
        if self._batch_index is not None:
            scalars["batch_index"] = self._batch_index
        if wanted & {"perf_metrics", "kv_cache_reuse_stats"}:
            scalars |= performance.block_figures(result)
        if "perf_metrics" in wanted:
            scalars |= performance.other_figures(result, times)
        return outputs | {name: [[value]] for name, value in scalars.items()}

    def _log_probs(self, beams: list[Completion], places: list[list[TokenScores]]) -> Outputs:
        """Of all tokens so far, also when streaming. The sums are never normalized."""
        histories, sums = [], []
        for beam, new in zip(beams, places, strict=True):
            history = self._logprobs[beam.index]
            history += [(one.chosen.logprob, one.chosen.logprob + (one.log_kept or 0.0)) for one in new]
            histories.append([shown for shown, _ in history])
            sums.append(sum(whole for _, whole in history) if beam.beam_score is None else beam.cumulative_logprob)
        return {"output_log_probs": _padded(histories), "cum_log_probs": [sums]}


def _padded(beams: list[Any]) -> Any:
    return [beams] if len(beams) == 1 else stack_padded([[beam] for beam in beams], -1)[None]
