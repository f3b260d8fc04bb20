"""Renders results into the outputs of the `tensorrt_llm` model."""

import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.api.request import Request
from headrace.api.result import Completion, Result, TokenScores
from headrace_triton.dialects.dialect import Outputs, RowTimes
from headrace_triton.dialects.tensorrt import performance
from headrace_triton.dialects.tensorrt.phases import pack_transfer_params
from headrace_triton.dialects.tensors import stack_padded

_HANDLE_INTERVAL_SECONDS = 0.1  # Each cancel handle that is sent costs `postprocessing` a round trip to Triton.


class CoreRenderer:
    """Beams share a response. Sampled sequences each have their own."""

    def __init__(self, request: Request, inputs: Mapping[str, Any], batch_index: int | None) -> None:
        self._config = request.sampling_config
        self._batch_index = batch_index
        self._wanted = {name.removeprefix("return_") for name in inputs if name.startswith("return_") and inputs[name]}
        self._logprobs: dict[int, list[tuple[float, float]]] = defaultdict(list)
        """By sequence index, the log-prob of each token as it is shown, and as it is before normalizing."""
        self.cancel_handle = secrets.token_hex(16) if request.streaming and "cancel_handle" in self._wanted else None
        self._handle_due_at = 0.0

    def __call__(self, result: Result, times: RowTimes) -> list[Outputs]:
        responses = self._responses(result, times)
        if self.cancel_handle is not None and time.monotonic() >= self._handle_due_at:
            self._handle_due_at = time.monotonic() + _HANDLE_INTERVAL_SECONDS
            responses[0]["cancel_handle"] = [[self.cancel_handle]]
        return responses

    def _responses(self, result: Result, times: RowTimes) -> list[Outputs]:
        if self._config.beam_width > 1:
            self._logprobs.clear()  # Each result of a beam search has the whole beams.
            return [self._response(result.completions, result, times)]
        has_several_sequences = (self._config.n or 1) > 1
        responses = []
        for completion in result.completions:
            outputs = self._response([completion], result, times)
            if has_several_sequences:
                outputs["sequence_index"] = [[completion.index]]
            responses.append(outputs)
        return responses

    def _response(self, beams: list[Completion], result: Result, times: RowTimes) -> Outputs:
        token_ids = []
        beam_scores = []
        for beam in beams:
            # TensorRT-LLM leaves `end_id` out of the output.
            end = -1 if self._config.end_id == beam.stop_reason else None
            token_ids.append(beam.token_ids[:end])
            beam_scores.append(beam.scores[:end])
        lengths = list(map(len, token_ids))
        outputs: Outputs = {"output_ids": _stack_beams(token_ids), "sequence_length": [lengths]}
        if "text" in self._wanted:
            outputs["text_output"] = [[beam.text for beam in beams]]
        if "log_probs" in self._wanted:
            outputs |= self._logprob_outputs(beams, beam_scores)
        if self._config.return_generation_logits and any(beam_scores):
            outputs["generation_logits"] = _stack_beams([_logits(positions) for positions in beam_scores])
        if result.context_logits is not None:
            outputs["context_logits"] = result.context_logits[None]
        if result.encoder_output is not None:
            outputs["encoder_output"] = result.encoder_output[None]
        if result.kv_transfer_params:
            outputs["context_phase_params"] = [pack_transfer_params(result.kv_transfer_params)]
        for name, value in self._scalars(result, times, sum(lengths)).items():
            outputs[name] = [[value]]
        return outputs

    def _scalars(self, result: Result, times: RowTimes, num_output_tokens: int) -> dict[str, Any]:
        wanted = self._wanted
        scalars: dict[str, Any] = {}
        if "num_input_tokens" in wanted:
            scalars["num_input_tokens"] = result.num_input_tokens
        if "num_output_tokens" in wanted:
            scalars["num_output_tokens"] = num_output_tokens
        if "weight_version" in wanted:
            scalars["weight_version"] = result.weight_version or ""
        if self._batch_index is not None:
            scalars["batch_index"] = self._batch_index
        if "perf_metrics" in wanted or "kv_cache_reuse_stats" in wanted:
            scalars |= performance.kv_cache_stats(result)
        if "perf_metrics" in wanted:
            scalars |= performance.timing_and_draft_stats(result, times)
        return scalars

    def _logprob_outputs(self, beams: list[Completion], beam_scores: list[list[TokenScores]]) -> Outputs:
        """They cover all tokens so far, also when streaming. The sums are never normalized."""
        histories = []
        sums: list[float | None] = []
        for beam, new_positions in zip(beams, beam_scores, strict=True):
            history = self._logprobs[beam.index]
            for scores in new_positions:
                logprob = scores.chosen.logprob
                history.append((logprob, logprob + (scores.log_kept or 0.0)))
            histories.append([shown for shown, _ in history])
            if beam.beam_score is None:
                sums.append(sum(unnormalized for _, unnormalized in history))
            else:
                sums.append(beam.cumulative_logprob)
        return {"output_log_probs": _stack_beams(histories), "cum_log_probs": [sums]}


def _logits(positions: list[TokenScores]) -> np.ndarray:
    return np.array([scores.logits for scores in positions]) if positions else np.empty((0, 0))


def _stack_beams(beams: list[Any]) -> Any:
    """Pads the beams to one length, and adds the batch axis."""
    return [beams] if len(beams) == 1 else stack_padded([[beam] for beam in beams], -1)[None]
