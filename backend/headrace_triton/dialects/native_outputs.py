"""What the native dialect answers."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.api.request import Request
from headrace.api.result import Completion, Result, ToolCall, ToolCallDelta
from headrace_triton.dialects.dialect import Outputs, Times
from headrace_triton.dialects.logprobs import logprobs_json
from headrace_triton.dialects.tensors import ANY, ONE, Tensor, stack_padded

OUTPUTS = (
    Tensor("text_output", "STRING", ANY, "The answer's text. When streaming, what is new"),
    Tensor("output_ids", "INT32", ANY, "Its token ids, with the one that stopped it. When streaming, the new ones"),
    Tensor("finish_reason", "STRING", ANY, "stop, length or abort, once the sequence has ended. A timeout aborts"),
    Tensor("num_input_tokens", "INT32", ONE, "Tokens in the prompt. In the last response only, like the next nine"),
    Tensor("num_output_tokens", "INT32", ONE, "Tokens generated in all"),
    Tensor("num_cached_tokens", "INT32", ONE, "Prompt tokens that came from the cache"),
    Tensor("draft_stats", "STRING", ONE, "JSON counts of drafted and accepted tokens, if there were any"),
    Tensor("request_metrics", "STRING", ONE, "JSON events, times and cached tokens by tier, with `return_metrics`"),
    Tensor("session_id", "STRING", ONE, "The request's session"),
    Tensor("session_turn", "INT32", ONE, "Its number there"),
    Tensor("weight_version", "STRING", ONE, "Of the weights at the answer's end"),
    Tensor("replica", "INT32", ONE, "With replicas, the one that ended the answer"),
    Tensor("kv_transfer_params", "STRING", ONE, "JSON for the request to a peer, after `do_remote_decode`"),
    Tensor("reasoning", "STRING", ANY, "A chat's reasoning, which `text_output` leaves out"),
    Tensor(
        "tool_calls", "STRING", ANY, "A JSON list of calls, each whole, with `name`, `arguments` and perhaps an `id`"
    ),
    Tensor("tool_call_deltas", "STRING", ANY, "When streaming, a JSON list of the new pieces of calls"),
    Tensor("sequence_index", "INT32", ONE, "Which sequence a streamed response is of, if there are several"),
    Tensor("logprobs", "STRING", ANY, "JSON: for each token, ids with `logprob`, `rank`, `decoded_token`, `bytes`"),
    Tensor("cumulative_logprob", "FP32", ANY, "Of the tokens so far, if they are scored or it is a beam"),
    Tensor("beam_score", "FP32", ANY, "That sum under the length penalty"),
    Tensor("entropy", "FP32", ANY, "For each token, on request like those below"),
    Tensor("generation_logits", "FP32", (-1, -1), "A row for each token"),
    Tensor("hidden_states", "FP32", (-1, -1), "A row for each token"),
    Tensor("num_nans", "INT32", ONE, "NaN logits among this response's scored places"),
    Tensor("prompt_logprobs", "STRING", ONE, "As `logprobs`. In the first response only, like the next two"),
    Tensor("prompt_entropy", "FP32", ANY, "For each scored token of the prompt"),
    Tensor("context_logits", "FP32", (-1, -1), "A row for each token of the prompt"),
    Tensor("embedding", "FP32", ANY, "From an encoder, or with `embed`. It or the next replaces the text and the ids"),
    Tensor("class_scores", "FP32", ANY, "From a classifier or a cross-encoder: one for each label"),
    Tensor("encoder_output", "FP32", (-1, -1), "A row for each position of the encoder. In the last response"),
    Tensor("routed_experts", "INT32", (-1, -1, -1), "By token, layer with experts, and choice. In the last response"),
)
_ONE_EACH = ("text_output", "finish_reason", "logprobs", "cumulative_logprob", "beam_score", "reasoning", "tool_calls")


@dataclass(frozen=True)
class Renderer:
    request: Request

    def __call__(self, result: Result, times: Times) -> list[Outputs]:
        if result.embedding is not None or result.class_scores is not None:
            return [_at_the_end(result, self.request.sampling_config.return_metrics)]
        completions, is_several = result.completions, self.request.sampling_config.num_returned > 1
        reasons, calls = any(one.reasoning for one in completions), any(one.tool_calls for one in completions)
        responses = [self._of_sequence(completion) for completion in completions]
        for outputs, one in zip(responses, completions, strict=True):
            if reasons:
                outputs["reasoning"] = [one.reasoning]
            if calls:
                outputs["tool_calls"] = [_calls_json(one.tool_calls)]
            if one.tool_call_deltas:
                outputs["tool_call_deltas"] = [_calls_json(one.tool_call_deltas)]
            if is_several and self.request.streaming:
                outputs["sequence_index"] = [one.index]
        if is_several and not self.request.streaming:
            responses = [_together(responses)]
        responses[0] |= self._of_prompt(result)
        if result.is_final:
            responses[-1] |= _at_the_end(result, self.request.sampling_config.return_metrics)
        return responses

    def _of_sequence(self, completion: Completion) -> Outputs:
        config, places = self.request.sampling_config, completion.scores
        each = {
            "text_output": completion.text,
            "finish_reason": completion.finish_reason,
            "cumulative_logprob": completion.cumulative_logprob,
            "beam_score": completion.beam_score,
        }
        outputs: Outputs = {name: [value] for name, value in each.items() if value is not None}
        outputs["output_ids"] = completion.token_ids
        if places:
            if config.logprobs is not None or config.logprob_token_ids:
                outputs["logprobs"] = [logprobs_json(places, with_bytes=True)]
            for name, field in (
                ("entropy", "entropy"),
                ("generation_logits", "logits"),
                ("hidden_states", "hidden_state"),
            ):
                if getattr(places[0], field) is not None:
                    outputs[name] = [getattr(place, field) for place in places]
        return outputs

    def _of_prompt(self, result: Result) -> Outputs:
        config, places, outputs = self.request.sampling_config, result.prompt_scores, dict[str, Any]()
        if places:
            outputs["prompt_logprobs"] = [logprobs_json(places, with_bytes=True)]
            if config.return_entropy:
                outputs["prompt_entropy"] = [place.entropy for place in places]
        if result.context_logits is not None:
            outputs["context_logits"] = result.context_logits
        if config.return_num_nans:
            scored = [*places, *(place for completion in result.completions for place in completion.scores)]
            outputs["num_nans"] = [sum(place.num_nans or 0 for place in scored)]
        return outputs


def _calls_json(calls: Iterable[ToolCall | ToolCallDelta]) -> str:
    described = map(dataclasses.asdict, calls)
    return json.dumps([{key: value for key, value in one.items() if value is not None} for one in described])


def _together(sequences: list[Outputs]) -> Outputs:
    """A sequence that was cancelled before its first token has no scores, and then none are sent."""
    names = set.intersection(*map(set, sequences))
    return {
        name: [one[name][0] for one in sequences]
        if name in _ONE_EACH
        else stack_padded([np.asarray(one[name])[None] for one in sequences], -1)
        for name in names
    }


def _at_the_end(result: Result, shows_metrics: bool) -> Outputs:
    names = "num_input_tokens", "num_output_tokens", "num_cached_tokens", "session_id", "session_turn", "weight_version"
    outputs: Outputs = {name: [value] for name in (*names, "replica") if (value := getattr(result, name)) is not None}
    arrays = "embedding", "class_scores", "encoder_output", "routed_experts"
    outputs |= {name: array for name in arrays if (array := getattr(result, name)) is not None}
    if shows_metrics and result.metrics is not None:
        outputs["request_metrics"] = [json.dumps(dataclasses.asdict(result.metrics))]
    if result.kv_transfer_params:
        outputs["kv_transfer_params"] = [json.dumps(result.kv_transfer_params)]
    if result.drafts.num_verifications:
        outputs["draft_stats"] = [json.dumps(dataclasses.asdict(result.drafts))]
    return outputs
