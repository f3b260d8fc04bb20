"""Checks the options that go beyond one sampled sequence, and turns them into the parts of a job."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.base.option_types import show, unknown_name
from headrace.frontend.json_layout import LAYOUT_KEYS, split_layout
from headrace.protocol.model_info import GenerationConstraints, LookaheadConfig, ModelInfo
from headrace.protocol.request import BeamSearchParams, CallGrammar, ClientDraft, Grammar, LogitsParams, LogprobsParams
from headrace.text.chat.replies import ReplyPlan
from headrace.text.chat.tools import ToolUse

_GRAMMAR_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_MOST_GRAMMAR_BYTES = 256 * 1024
_NOT_WITH_BEAMS = ("best_of", "top_k", "top_p", "min_p", "seed", "top_p_decay", "draft_token_ids")
_NOT_WITH_ROUTES = ("draft_token_ids", "num_draft_tokens", "open_session", "session_id")
_NEEDS = {
    **dict.fromkeys(("length_penalty", "early_stopping", "beam_search_diversity_rate"), "beam_width"),
    **dict.fromkeys(("top_p_min", "top_p_reset_ids"), "top_p_decay"),
    **dict.fromkeys(("draft_logits", "stop_after_draft"), "draft_token_ids"),
    **dict.fromkeys(("tool_choice", "tool_format"), "tools"),
    "draft_acceptance_threshold": "draft_logits",
    "lora_config": "lora_weights",
    "lora_weights": "lora_task_id",
    "prompt_logprobs_start": "prompt_logprobs",
    "decode_retention_duration_ms": "decode_retention_priority",
    **dict.fromkeys(("continue_from", "session_offset", "drop_previous_output", "session_replace"), "session_id"),
}


def check_combinations(config: SamplingConfig, streaming: bool) -> None:
    given = config.changed()
    for name in given.keys() & _NEEDS.keys():
        if _NEEDS[name] not in given:
            raise RequestError(f"{name} would have no effect without {_NEEDS[name]}")
    if "beam_width" in given:
        for name in given.keys() & _NOT_WITH_BEAMS:
            raise RequestError(f"{name} cannot be combined with beam search")
    if config.return_routed_experts:
        for name in sorted(given.keys() & _NOT_WITH_ROUTES) + [_count_name(config)] * (num_sequences(config) > 1):
            raise RequestError(f"{name} cannot be combined with return_routed_experts")
    if (config.n or 1) > num_sequences(config):
        raise RequestError(f"n is {config.n}, above {_count_name(config)}, which is {num_sequences(config)}")
    if streaming and (config.best_of or 0) > (config.n or 1):
        raise RequestError("best_of above n cannot be streamed, since the best are known only at the end")


def num_sequences(config: SamplingConfig) -> int:
    return config.beam_width if config.beam_width > 1 else config.best_of or config.n or 1


def _count_name(config: SamplingConfig) -> str:
    return "beam_width" if config.beam_width > 1 else "best_of" if config.best_of else "n"


def room_for_sequences(config: SamplingConfig, model: ModelInfo, prompt_length: int) -> int:
    """The most new tokens with which all of a request's sequences fit in the KV pool together."""
    count, name = num_sequences(config), _count_name(config)
    if count == 1:
        return model.max_model_len
    if count > model.max_batch_size:
        raise RequestError(f"{name} is {count}; the limit is {model.max_batch_size} (max_batch_size)")
    room = model.room(prompt_length, count)
    if room < max(min(config.max_tokens or 1, model.max_model_len - prompt_length), config.min_tokens or 0):
        raise RequestError(
            f"{name} is {count}, and with this prompt the KV pool has room for {max(room, 0)} new tokens in each"
        )
    return room


def resolve_beams(config: SamplingConfig, streaming: bool) -> BeamSearchParams | None:
    if config.beam_width == 1:
        return None
    return BeamSearchParams(config.length_penalty, config.early_stopping, config.beam_search_diversity_rate, streaming)


def resolve_guidance(
    config: SamplingConfig, model: ModelInfo, reply: ReplyPlan | None, script: GenerationConstraints | None = None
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
    if grammar and script and script.opening:
        grammar = dataclasses.replace(grammar, starts_after=script.opening[-1][0])
    guidance = LogitsParams(
        tuple(config.bad_words),
        tuple(map(tuple, config.bad_token_sequences)),
        config.no_repeat_ngram_size or 0,
        dict(config.logit_bias or {}),
        tuple(set(config.allowed_token_ids)),
        tuple(config.logits_processors),
        grammar,
        script,
        config.thinking_token_budget,
    )
    return guidance if guidance != LogitsParams() else None


def _with_calls(answer: Grammar | None, tools: ToolUse | None) -> Grammar | None:
    """A forced call needs a grammar, and an answer's grammar must leave room for calls."""
    if tools is None or tools.format is None or not (answer or tools.is_forced):
        return answer
    calls = CallGrammar(tools.format, _as_text("tools has a schema", tools.schemas))
    return dataclasses.replace(answer or Grammar("", ""), calls=calls)


def _as_text(subject: str, value: Any) -> str:
    try:
        text = value if isinstance(value, str) else json.dumps(value)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError):
        raise RequestError(f"{subject} that is not UTF-8 JSON: {show(value)}") from None
    if size > _MOST_GRAMMAR_BYTES:
        raise RequestError(f"{subject} of {size} bytes; the limit is {_MOST_GRAMMAR_BYTES}")
    return text


def _grammar(described: Mapping[str, Any]) -> Grammar | None:
    given = {kind: value for kind, value in described.items() if value is not None and value is not False}
    given, layout = split_layout(given)
    for kind in sorted(given.keys() - _GRAMMAR_KINDS):
        raise RequestError(f"structured_outputs has an {unknown_name('key', kind, _GRAMMAR_KINDS + LAYOUT_KEYS)}")
    if len(given) > 1:
        raise RequestError(
            f"structured_outputs must have one of {', '.join(_GRAMMAR_KINDS)}; it has {' and '.join(given)}"
        )
    if not given:
        return None
    ((kind, value),) = given.items()
    if kind == "json_object":
        kind, value = "json", {"type": "object"}
    is_choice = isinstance(value, list) and bool(value) and all(isinstance(one, str) for one in value)
    if not (is_choice if kind == "choice" else isinstance(value, str | dict if kind == "json" else str)):
        wanted = {"choice": "a list of texts", "json": "a schema"}.get(kind, "text")
        raise RequestError(f"structured_outputs must have {wanted} as {kind}, not {show(value)}")
    text = _as_text(f"structured_outputs has a {kind}", value)
    return Grammar(kind, layout.applied_to(text) if kind == "json" else text)


def resolve_scoring(config: SamplingConfig, model: ModelInfo, prompt_length: int) -> LogprobsParams:
    if config.return_routed_experts and not model.routes_per_token:
        raise RequestError("return_routed_experts needs a mixture of experts on Headrace's own layers")
    details = (
        config.logprob_token_ids or config.return_entropy or config.return_num_nans or config.logprobs_mode != "raw"
    )
    has_rows = config.return_generation_logits or config.return_hidden_states
    implied = has_rows or details or (config.best_of or 0) > (config.n or 1)
    start = max(config.prompt_logprobs_start, 1)
    return LogprobsParams(
        top=0 if config.logprobs is None and implied else config.logprobs,
        prompt_top=config.prompt_logprobs if start < prompt_length else None,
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
    shape = len(config.draft_token_ids), model.vocab_size
    if config.draft_logits is not None and config.draft_logits.shape != shape:
        raise RequestError(f"draft_logits has the shape {list(config.draft_logits.shape)}, but must have {list(shape)}")
    token_ids = list(config.draft_token_ids)
    return ClientDraft(token_ids, config.draft_logits, config.draft_acceptance_threshold, config.stop_after_draft)


def resolve_speculation(config: SamplingConfig, model: ModelInfo) -> tuple[int | None, LookaheadConfig | None]:
    """The most tokens of a draft, and the sizes of lookahead, where the request has its own."""
    if config.num_draft_tokens and not model.max_draft_tokens:
        raise RequestError("num_draft_tokens needs an engine with speculation, and this one has none")
    sizes = config.lookahead_window_size, config.lookahead_ngram_size, config.lookahead_verification_set_size
    if not any(sizes):
        return config.num_draft_tokens, None
    name = next(name for name in config.changed() if name.startswith("lookahead_"))
    if model.lookahead is None:
        raise RequestError(f"{name} needs an engine whose speculation is lookahead")
    own = LookaheadConfig(
        *(size or usual for size, usual in zip(sizes, dataclasses.astuple(model.lookahead), strict=True))
    )
    if own.num_tokens > model.max_draft_tokens:
        raise RequestError(
            f"{name} makes {own.num_tokens} tokens; the limit is {model.max_draft_tokens} (max_draft_tokens)"
        )
    return config.num_draft_tokens, own
