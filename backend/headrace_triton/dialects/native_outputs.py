"""The outputs of the native dialect, and how a result is rendered into them."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.api.request import Request
from headrace.api.result import Completion, Result, ToolCall, ToolCallDelta
from headrace_triton.dialects.dialect import Outputs, RowTimes
from headrace_triton.dialects.logprobs import logprobs_json
from headrace_triton.dialects.tensors import ANY, MATRIX, ONE, Tensor, stack_padded

_FIRST_ONLY = "Only the first response has it"
_LAST_ONLY = "Only the last response has it"

OUTPUTS = (
    Tensor("text_output", "STRING", ANY, "The generated text. When streaming, each response has only the new text"),
    Tensor(
        "output_ids",
        "INT32",
        ANY,
        "The generated token ids, including the stop token. When streaming, each response has only the new ids",
    ),
    Tensor(
        "finish_reason",
        "STRING",
        ANY,
        "Why the sequence ended: `stop`, `length` or `abort`. A timeout gives `abort`. It is absent until the end",
    ),
    Tensor("stop_string", "STRING", ANY, "The stop string that ended the sequence, if one did"),
    Tensor("num_input_tokens", "INT32", ANY, f"The number of tokens in the prompt, or in each of a list. {_LAST_ONLY}"),
    Tensor("num_output_tokens", "INT32", ONE, f"The number of tokens that the request has generated. {_LAST_ONLY}"),
    Tensor("num_cached_tokens", "INT32", ONE, f"The number of prompt tokens found in the prefix cache. {_LAST_ONLY}"),
    Tensor(
        "draft_stats",
        "STRING",
        ONE,
        "The numbers of drafted and accepted tokens as JSON, if there were drafts. With `speculation: auto`, the "
        f"request must set `return_metrics` or an option for drafts. {_LAST_ONLY}",
    ),
    Tensor(
        "request_metrics",
        "STRING",
        ONE,
        f"With `return_metrics`, the request's events, times and cached tokens by tier, as JSON. {_LAST_ONLY}",
    ),
    Tensor("session_id", "STRING", ONE, f"The id of the session that the request belongs to. {_LAST_ONLY}"),
    Tensor("session_turn", "INT32", ONE, f"The request's turn number in its session, counted from 1. {_LAST_ONLY}"),
    Tensor("weight_version", "STRING", ONE, f"The version of the weights when the request ended. {_LAST_ONLY}"),
    Tensor("replica", "INT32", ONE, f"With several replicas, the one that finished the request. {_LAST_ONLY}"),
    Tensor(
        "kv_transfer_params",
        "STRING",
        ONE,
        f"After a prefill with `do_remote_decode`, the JSON for the request to the decode server. {_LAST_ONLY}",
    ),
    Tensor("reasoning", "STRING", ANY, "The model's reasoning in a chat. It is left out of `text_output`"),
    Tensor(
        "tool_calls",
        "STRING",
        ANY,
        "A JSON list of finished tool calls. Each has a `name`, `arguments`, and an `id` if the model wrote one",
    ),
    Tensor("tool_call_deltas", "STRING", ANY, "When streaming, a JSON list of the new parts of tool calls"),
    Tensor("sequence_index", "INT32", ONE, "When several sequences are streamed, the one that this response is for"),
    Tensor(
        "logprobs",
        "STRING",
        ANY,
        "With the option `logprobs`, a JSON list with an object for each generated token. The object maps token ids "
        "to their `logprob`, `rank`, `decoded_token` and `bytes`",
    ),
    Tensor(
        "cumulative_logprob",
        "FP32",
        ANY,
        "The sum of the log-probs of the tokens generated so far. It is sent with log-probs and with beam search",
    ),
    Tensor("beam_score", "FP32", ANY, "A beam's cumulative log-prob after the length penalty"),
    Tensor("entropy", "FP32", ANY, "With `return_entropy`, the entropy of each generated token's distribution"),
    Tensor(
        "generation_logits", "FP32", MATRIX, "With `return_generation_logits`, a row of logits for each generated token"
    ),
    Tensor(
        "hidden_states", "FP32", MATRIX, "With `return_hidden_states`, the last hidden state for each generated token"
    ),
    Tensor("num_nans", "INT32", ONE, "With `return_num_nans`, the number of NaN logits at this response's positions"),
    Tensor(
        "prompt_logprobs",
        "STRING",
        ONE,
        f"With the option `prompt_logprobs`, the prompt's log-probs in the format of `logprobs`. {_FIRST_ONLY}",
    ),
    Tensor(
        "prompt_entropy",
        "FP32",
        ANY,
        f"With `return_entropy`, the entropy for each prompt token that gets log-probs. {_FIRST_ONLY}",
    ),
    Tensor(
        "context_logits",
        "FP32",
        MATRIX,
        f"With `return_context_logits`, a row of logits for each prompt token. {_FIRST_ONLY}",
    ),
    Tensor(
        "embedding",
        "FP32",
        ANY,
        "The prompt's embedding, from an embedding model or with `embed`. Such a response has no text or token ids",
    ),
    Tensor(
        "class_scores",
        "FP32",
        ANY,
        "A score for each label, from a classifier or a cross-encoder. Such a response has no text or token ids",
    ),
    Tensor("embeddings", "FP32", MATRIX, "The embedding of each of `texts`"),
    Tensor(
        "scores", "FP32", MATRIX, "A classifier's score for each label, with a row for each of `texts` or `documents`"
    ),
    Tensor(
        "labels", "STRING", ANY, "For each text, a JSON object with the probability of each of a classifier's labels"
    ),
    Tensor(
        "entities",
        "STRING",
        ANY,
        "For each text, a token classifier's JSON list of objects with `label`, `score`, `start`, `end` and `text`",
    ),
    Tensor("token_logits", "FP32", MATRIX, "A token classifier's logits, with a row for each token of the prompt"),
    Tensor(
        "sparse_embeddings", "STRING", ANY, "For each text, a sparse encoder's weights as a JSON object by token id"
    ),
    Tensor(
        "segments",
        "STRING",
        ONE,
        "A JSON list of a transcript's new segments. Each has `start` and `end` in seconds, `text`, `token_ids` and "
        "`no_speech_prob`, which is null without `logprobs`",
    ),
    Tensor("language", "STRING", ONE, f"The code of the language of the audio that Whisper has heard. {_LAST_ONLY}"),
    Tensor("audio_seconds", "FP32", ONE, f"The length of the audio that Whisper has heard. {_LAST_ONLY}"),
    Tensor(
        "tokens", "STRING", ONE, "From the task `tokenize`, a JSON list of the tokens as the vocabulary spells them"
    ),
    Tensor("description", "STRING", ONE, "From the task `describe`, the model's names, adapters and load as JSON"),
    Tensor(
        "encoder_output",
        "FP32",
        MATRIX,
        f"With `return_encoder_output`, the encoder's hidden state at each of its positions. {_LAST_ONLY}",
    ),
    Tensor(
        "routed_experts",
        "INT32",
        (-1, -1, -1),
        f"With `return_routed_experts`, the chosen experts, with the shape [tokens, MoE layers, top-k]. {_LAST_ONLY}",
    ),
)
_ONE_VALUE_PER_SEQUENCE = (
    "text_output",
    "finish_reason",
    "stop_string",
    "logprobs",
    "cumulative_logprob",
    "beam_score",
    "reasoning",
    "tool_calls",
)


@dataclass(frozen=True)
class NativeRenderer:
    """When streaming, each sequence has responses of its own. Otherwise all sequences share one response."""

    request: Request
    has_continuous_usage: bool = False
    speculates_by_default: bool = False

    def __call__(self, result: Result, times: RowTimes) -> list[Outputs]:
        config = self.request.sampling_config
        if any(array is not None for array in (result.embedding, result.class_scores, result.token_logits)):
            return [_final_outputs(result, config.return_metrics) | named_outputs(result)]
        completions = result.completions
        has_several_sequences = config.num_returned > 1
        has_reasoning = any(completion.reasoning for completion in completions)
        has_tool_calls = any(completion.tool_calls for completion in completions)
        has_stop_string = any(map(_stop_string, completions))
        responses = []
        for completion in completions:
            outputs = self._sequence_outputs(completion)
            if has_reasoning:
                outputs["reasoning"] = [completion.reasoning]
            if has_tool_calls:
                outputs["tool_calls"] = [_tool_calls_json(completion.tool_calls)]
            if has_stop_string:
                outputs["stop_string"] = [_stop_string(completion)]
            if self.has_continuous_usage and self.request.streaming:
                outputs |= _token_counts(result)
            if completion.tool_call_deltas:
                outputs["tool_call_deltas"] = [_tool_calls_json(completion.tool_call_deltas)]
            if has_several_sequences and self.request.streaming:
                outputs["sequence_index"] = [completion.index]
            responses.append(outputs)
        if has_several_sequences and not self.request.streaming:
            responses = [_merge_sequences(responses)]
        responses[0] |= self._prompt_outputs(result)
        if result.segments:
            responses[0]["segments"] = [json.dumps(list(map(dataclasses.asdict, result.segments)))]
        if result.is_final:
            responses[-1] |= _final_outputs(result, config.return_metrics) | self._draft_stats(result)
        return responses

    def _sequence_outputs(self, completion: Completion) -> Outputs:
        outputs: Outputs = {"text_output": [completion.text], "output_ids": completion.token_ids}
        if completion.finish_reason is not None:
            outputs["finish_reason"] = [completion.finish_reason]
        if completion.cumulative_logprob is not None:
            outputs["cumulative_logprob"] = [completion.cumulative_logprob]
        if completion.beam_score is not None:
            outputs["beam_score"] = [completion.beam_score]
        positions = completion.scores
        if not positions:
            return outputs
        config = self.request.sampling_config
        if config.logprobs is not None or config.logprob_token_ids:
            outputs["logprobs"] = [logprobs_json(positions, with_bytes=True)]
        if positions[0].entropy is not None:
            outputs["entropy"] = [scores.entropy for scores in positions]
        if positions[0].logits is not None:
            outputs["generation_logits"] = [scores.logits for scores in positions]
        if positions[0].hidden_state is not None:
            outputs["hidden_states"] = [scores.hidden_state for scores in positions]
        return outputs

    def _prompt_outputs(self, result: Result) -> Outputs:
        config = self.request.sampling_config
        outputs: Outputs = {}
        if result.prompt_scores:
            outputs["prompt_logprobs"] = [logprobs_json(result.prompt_scores, with_bytes=True)]
            if config.return_entropy:
                outputs["prompt_entropy"] = [scores.entropy for scores in result.prompt_scores]
        if result.context_logits is not None:
            outputs["context_logits"] = result.context_logits
        if config.return_num_nans:
            positions = list(result.prompt_scores)
            for completion in result.completions:
                positions += completion.scores
            outputs["num_nans"] = [sum(scores.num_nans or 0 for scores in positions)]
        return outputs

    def _draft_stats(self, result: Result) -> Outputs:
        """These depend on measured times, so a reply has them only if someone has asked for drafts or for metrics."""
        config = self.request.sampling_config
        is_asked_for = config.return_metrics or config.draft_token_ids or config.num_draft_tokens
        if not result.drafts.num_verifications or (self.speculates_by_default and not is_asked_for):
            return {}
        return {"draft_stats": [json.dumps(dataclasses.asdict(result.drafts))]}


def named_outputs(result: Result) -> Outputs:
    """Returns what an encoder has said about one text, as far as that is JSON."""
    entities = None if result.entities is None else list(map(dataclasses.asdict, result.entities))
    values = {"labels": result.labels, "entities": entities, "sparse_embeddings": result.sparse_embedding}
    return {name: [json.dumps(value)] for name, value in _without_none(values).items()}


def _stop_string(completion: Completion) -> str:
    reason = completion.stop_reason
    return reason if completion.finish_reason == "stop" and isinstance(reason, str) else ""


def _token_counts(result: Result) -> Outputs:
    return {
        "num_input_tokens": [result.num_input_tokens],
        "num_output_tokens": [result.num_output_tokens],
        "num_cached_tokens": [result.num_cached_tokens],
    }


def _tool_calls_json(calls: Iterable[ToolCall | ToolCallDelta]) -> str:
    return json.dumps([_without_none(dataclasses.asdict(call)) for call in calls])


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _merge_sequences(sequences: list[Outputs]) -> Outputs:
    """Only the outputs that all sequences have are sent. One that was cancelled before any token has no log-probs."""
    merged: Outputs = {}
    for name in set.intersection(*map(set, sequences)):
        if name in _ONE_VALUE_PER_SEQUENCE:
            merged[name] = [outputs[name][0] for outputs in sequences]
        else:
            merged[name] = stack_padded([np.asarray(outputs[name])[None] for outputs in sequences], -1)
    return merged


def _final_outputs(result: Result, return_metrics: bool) -> Outputs:
    scalars = {
        "session_id": result.session_id,
        "session_turn": result.session_turn,
        "weight_version": result.weight_version,
        "replica": result.replica,
        "language": result.language,
        "audio_seconds": result.audio_seconds,
    }
    arrays = {
        "embedding": result.embedding,
        "class_scores": result.class_scores,
        "token_logits": result.token_logits,
        "encoder_output": result.encoder_output,
        "routed_experts": result.routed_experts,
    }
    outputs = _token_counts(result) | {name: [value] for name, value in scalars.items() if value is not None}
    outputs |= _without_none(arrays)
    if return_metrics and result.metrics is not None:
        outputs["request_metrics"] = [json.dumps(dataclasses.asdict(result.metrics))]
    if result.kv_transfer_params:
        outputs["kv_transfer_params"] = [json.dumps(result.kv_transfer_params)]
    return outputs
