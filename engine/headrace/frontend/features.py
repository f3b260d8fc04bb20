"""Validates the options of features such as beam search and log-probs, and makes the parts of an `EngineRequest`."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.messages import show, unknown_name
from headrace.frontend.json_layout import LAYOUT_KEYS, split_layout
from headrace.protocol.model_info import GenerationConstraints, LookaheadConfig, ModelInfo
from headrace.protocol.request import (
    BeamSearchParams,
    CallGrammar,
    ClientDraft,
    Grammar,
    LogitsParams,
    LogprobsParams,
    ObservabilityParams,
)
from headrace.text.chat.replies import ReplyPlan
from headrace.text.chat.tools import ToolUse

_GRAMMAR_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_MAX_GRAMMAR_BYTES = 256 * 1024
_NOT_WITH_BEAMS = ("best_of", "top_k", "top_p", "min_p", "seed", "top_p_decay", "draft_token_ids")
_NOT_WITH_ROUTED_EXPERTS = ("draft_token_ids", "num_draft_tokens", "open_session", "session_id")
# Each of these options has no effect unless the one that it maps to is set.
_NEEDS = {
    "length_penalty": "beam_width",
    "early_stopping": "beam_width",
    "beam_search_diversity_rate": "beam_width",
    "top_p_min": "top_p_decay",
    "top_p_reset_ids": "top_p_decay",
    "draft_logits": "draft_token_ids",
    "stop_after_draft": "draft_token_ids",
    "draft_acceptance_threshold": "draft_logits",
    "mrope_position_delta": "mrope_cos_sin",
    "tool_choice": "tools",
    "tool_format": "tools",
    "lora_config": "lora_weights",
    "lora_weights": "lora_task_id",
    "prompt_logprobs_start": "prompt_logprobs",
    "decode_retention_duration_ms": "decode_retention_priority",
    "continue_from": "session_id",
    "session_offset": "session_id",
    "drop_previous_output": "session_id",
    "session_replace": "session_id",
}


def refuse_any(names: Collection[str], reason: str) -> None:
    """Raises if there are any `names` of options. The message is the first in alphabetical order, and the reason."""
    if names:
        raise RequestError(f"{min(names)} {reason}")


def check_combinations(config: SamplingConfig, streaming: bool) -> None:
    given = config.changed()
    for name in given.keys() & _NEEDS.keys():
        if _NEEDS[name] not in given:
            raise RequestError(f"{name} would have no effect without {_NEEDS[name]}")
    if "beam_width" in given:
        refuse_any(given.keys() & _NOT_WITH_BEAMS, "cannot be combined with beam search")
    if config.return_routed_experts:
        refuse_any(given.keys() & _NOT_WITH_ROUTED_EXPERTS, "cannot be combined with return_routed_experts")
        if num_sequences(config) > 1:
            raise RequestError(f"{_count_name(config)} cannot be combined with return_routed_experts")
    if (config.n or 1) > num_sequences(config):
        raise RequestError(f"n is {config.n}, above {_count_name(config)}, which is {num_sequences(config)}")
    if streaming and (config.best_of or 0) > (config.n or 1):
        raise RequestError("best_of above n cannot be streamed, since the best are known only at the end")


def num_sequences(config: SamplingConfig) -> int:
    return config.beam_width if config.beam_width > 1 else config.best_of or config.n or 1


def _count_name(config: SamplingConfig) -> str:
    """Returns the name of the option that sets the number of sequences."""
    if config.beam_width > 1:
        return "beam_width"
    return "best_of" if config.best_of else "n"


def room_for_sequences(config: SamplingConfig, model: ModelInfo, prompt_length: int) -> int:
    """Returns the maximum number of new tokens with which all of a request's sequences fit in the KV cache."""
    count = num_sequences(config)
    name = _count_name(config)
    if count == 1:
        return model.max_model_len
    if count > model.max_batch_size:
        raise RequestError(f"{name} is {count}; the limit is {model.max_batch_size} (max_batch_size)")
    room = model.max_new_tokens(prompt_length, count)
    if room < max(min(config.max_tokens or 1, model.max_model_len - prompt_length), config.min_tokens or 0):
        raise RequestError(
            f"{name} is {count}, and with this prompt the KV pool has room for {max(room, 0)} new tokens in each"
        )
    return room


def resolve_beam_search(config: SamplingConfig, streaming: bool) -> BeamSearchParams | None:
    if config.beam_width == 1:
        return None
    return BeamSearchParams(
        config.length_penalty, config.early_stopping, config.beam_search_diversity_rate, report_every_step=streaming
    )


def resolve_logits_params(
    config: SamplingConfig, model: ModelInfo, reply: ReplyPlan | None, constraints: GenerationConstraints | None = None
) -> LogitsParams | None:
    for name in config.logits_processors:
        if name not in model.logits_processors:
            raise RequestError(
                f"logits_processors has an {unknown_name('name', name, model.logits_processors or ['none'])}"
            )
    if config.thinking_token_budget is not None and not (reply and reply.reasoning):
        raise RequestError(
            "thinking_token_budget needs to know how the model marks its reasoning, and the chat template and the "
            "vocabulary do not say; set reasoning_format"
        )
    grammar = _with_calls(_grammar(config.structured_outputs or {}), reply.tools if reply else None)
    if grammar and constraints and constraints.opening:
        grammar = dataclasses.replace(grammar, starts_after=constraints.opening[-1][0])
    params = LogitsParams(
        bad_words=tuple(config.bad_words),
        bad_sequences=tuple(map(tuple, config.bad_token_sequences)),
        no_repeat_ngram_size=config.no_repeat_ngram_size or 0,
        logit_bias=dict(config.logit_bias or {}),
        allowed_token_ids=tuple(set(config.allowed_token_ids)),
        processors=tuple(config.logits_processors),
        grammar=grammar,
        constraints=constraints,
        thinking_token_budget=config.thinking_token_budget,
    )
    return params if params != LogitsParams() else None


def _with_calls(grammar: Grammar | None, tools: ToolUse | None) -> Grammar | None:
    """Adds the tool calls. A forced call needs a grammar, and a grammar for the text must leave room for calls."""
    if tools is None or tools.format is None or not (grammar or tools.is_forced):
        return grammar
    calls = CallGrammar(tools.format, _as_text("tools has a schema", tools.schemas))
    return dataclasses.replace(grammar or Grammar("", ""), calls=calls)


def _as_text(subject: str, value: Any) -> str:
    try:
        text = value if isinstance(value, str) else json.dumps(value)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError):
        raise RequestError(f"{subject} that is not UTF-8 JSON: {show(value)}") from None
    if size > _MAX_GRAMMAR_BYTES:
        raise RequestError(f"{subject} of {size} bytes; the limit is {_MAX_GRAMMAR_BYTES}")
    return text


def _grammar(structured_outputs: Mapping[str, Any]) -> Grammar | None:
    given = {kind: value for kind, value in structured_outputs.items() if value is not None and value is not False}
    given, layout = split_layout(given)
    unknown = given.keys() - _GRAMMAR_KINDS
    if unknown:
        known = _GRAMMAR_KINDS + LAYOUT_KEYS
        raise RequestError(f"structured_outputs has an {unknown_name('key', min(unknown), known)}")
    if len(given) > 1:
        raise RequestError(
            f"structured_outputs must have one of {', '.join(_GRAMMAR_KINDS)}; it has {' and '.join(given)}"
        )
    if not given:
        return None
    ((kind, value),) = given.items()
    if kind == "json_object":
        kind = "json"
        value = {"type": "object"}
    _check_grammar_type(kind, value)
    text = _as_text(f"structured_outputs has a {kind}", value)
    return Grammar(kind, layout.applied_to(text) if kind == "json" else text)


def _check_grammar_type(kind: str, value: Any) -> None:
    if kind == "choice":
        expected = "a list of texts"
        is_valid = isinstance(value, list) and bool(value) and all(isinstance(choice, str) for choice in value)
    elif kind == "json":
        expected = "a schema"
        is_valid = isinstance(value, str | dict)
    else:
        expected = "text"
        is_valid = isinstance(value, str)
    if not is_valid:
        raise RequestError(f"structured_outputs must have {expected} as {kind}, not {show(value)}")


def resolve_logprobs(config: SamplingConfig, model: ModelInfo, prompt_length: int) -> LogprobsParams:
    if config.return_routed_experts and not model.num_routed_experts_per_token:
        raise RequestError("return_routed_experts needs a mixture of experts on Headrace's own layers")
    if config.return_hidden_states and not model.has_hidden_states:
        raise RequestError("return_hidden_states cannot be applied to a model whose cache transformers keeps")
    wants_details = (
        config.logprob_token_ids or config.return_entropy or config.return_num_nans or config.logprobs_mode != "raw"
    )
    wants_arrays = config.return_generation_logits or config.return_hidden_states
    needs_logprobs = wants_arrays or wants_details or (config.best_of or 0) > (config.n or 1)
    start = max(config.prompt_logprobs_start, 1)
    return LogprobsParams(
        num_logprobs=0 if config.logprobs is None and needs_logprobs else config.logprobs,
        num_prompt_logprobs=config.prompt_logprobs if start < prompt_length else None,
        prompt_start=start,
        token_ids=tuple(config.logprob_token_ids),
        mode=config.logprobs_mode,
        entropy=config.return_entropy,
        num_nans=config.return_num_nans,
        context_logits=config.return_context_logits,
        logits=config.return_generation_logits,
        hidden_states=config.return_hidden_states,
        routed_experts=config.return_routed_experts,
    )


def resolve_draft(config: SamplingConfig, model: ModelInfo) -> ClientDraft | None:
    if not config.draft_token_ids:
        return None
    shape = len(config.draft_token_ids), model.logits_size
    if config.draft_logits is not None and config.draft_logits.shape != shape:
        raise RequestError(f"draft_logits has the shape {list(config.draft_logits.shape)}, but must have {list(shape)}")
    token_ids = list(config.draft_token_ids)
    return ClientDraft(token_ids, config.draft_logits, config.draft_acceptance_threshold, config.stop_after_draft)


def resolve_speculation(config: SamplingConfig, model: ModelInfo) -> tuple[int | None, LookaheadConfig | None]:
    """Returns the request's own limit on draft tokens and its own lookahead sizes. Each is None if it sets none."""
    if config.num_draft_tokens and not model.max_draft_tokens:
        raise RequestError("num_draft_tokens needs an engine with speculation, and this one has none")
    sizes = config.lookahead_window_size, config.lookahead_ngram_size, config.lookahead_verification_set_size
    if not any(sizes):
        return config.num_draft_tokens, None
    name = next(name for name in config.changed() if name.startswith("lookahead_"))
    if model.lookahead is None:
        raise RequestError(f"{name} needs an engine whose speculation is lookahead")
    lookahead = LookaheadConfig(
        config.lookahead_window_size or model.lookahead.window_size,
        config.lookahead_ngram_size or model.lookahead.ngram_size,
        config.lookahead_verification_set_size or model.lookahead.verification_set_size,
    )
    if lookahead.num_tokens > model.max_draft_tokens:
        raise RequestError(
            f"{name} makes {lookahead.num_tokens} tokens; the limit is {model.max_draft_tokens} (max_draft_tokens)"
        )
    return config.num_draft_tokens, lookahead


def resolve_observability(label: str, config: SamplingConfig, model: ModelInfo) -> ObservabilityParams:
    """Only the operator's names and values become labels, so no client can add series or text to the metrics."""
    for name, value in (config.labels or {}).items():
        if name not in model.metric_labels:
            raise RequestError(f"labels has an {unknown_name('name', str(name), model.metric_labels or ['none'])}")
        if value not in model.metric_labels[name]:
            raise RequestError(
                f"labels has {show(value)} as {name}; these are known: {', '.join(model.metric_labels[name])}"
            )
    return ObservabilityParams(label[:256], config.no_logs, config.traceparent, config.tracestate)
