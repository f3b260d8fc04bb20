"""Holds the logits, hidden states, routes and log-probs of one answer to `max_logits_bytes`."""

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.frontend.features import num_sequences
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest

LOGPROB_BYTES = 128
"""About what one scored token takes as JSON."""
_VALUE_BYTES = 4


def _prompt_bytes(config: SamplingConfig, model: ModelInfo, prompt_length: int) -> dict[str, int]:
    """What each option returns for the prompt."""
    sizes = {}
    if config.return_context_logits:
        sizes["return_context_logits"] = _VALUE_BYTES * prompt_length * model.vocab_size
    if config.return_routed_experts:
        sizes["return_routed_experts"] = _VALUE_BYTES * prompt_length * model.routes_per_token
    if config.prompt_logprobs is not None:
        num_scored = max(prompt_length - max(config.prompt_logprobs_start, 1), 0)
        sizes["prompt_logprobs"] = num_scored * _logprobs_bytes(config.prompt_logprobs, config)
    return sizes


def _token_bytes(config: SamplingConfig, model: ModelInfo) -> dict[str, int]:
    """What each option returns for one new token of every sequence."""
    sizes = {}
    if config.return_generation_logits:
        sizes["return_generation_logits"] = _VALUE_BYTES * model.vocab_size
    if config.return_hidden_states:
        sizes["return_hidden_states"] = _VALUE_BYTES * model.hidden_size
    if config.return_routed_experts:
        sizes["return_routed_experts"] = _VALUE_BYTES * model.routes_per_token
    if config.logprobs is not None or config.logprob_token_ids:
        name = "logprob_token_ids" if config.logprobs is None else "logprobs"
        sizes[name] = _logprobs_bytes(config.logprobs or 0, config)
    return {name: size * num_sequences(config) for name, size in sizes.items()}


def _logprobs_bytes(top: int, config: SamplingConfig) -> int:
    return LOGPROB_BYTES * (1 + top + len(config.logprob_token_ids))


def answer_bytes(request: EngineRequest, config: SamplingConfig, model: ModelInfo) -> int:
    """The most that a job which has been accepted can return."""
    for_prompt = sum(_prompt_bytes(config, model, len(request.prompt_token_ids)).values())
    return for_prompt + request.stopping.max_tokens * sum(_token_bytes(config, model).values())


def fitting_max_tokens(config: SamplingConfig, model: ModelInfo, prompt_length: int, max_tokens: int) -> int:
    """Refuses a request whose answer could be too large.

    One that asks only for log-probs and sets no `max_tokens` gets as many tokens as fit, as it does of the context.
    """
    sizes = _prompt_bytes(config, model, prompt_length)
    per_token = _token_bytes(config, model)
    if config.max_tokens is None and per_token and per_token.keys() <= {"logprobs", "logprob_token_ids"}:
        fitting = (model.max_logits_bytes - sum(sizes.values())) // sum(per_token.values())
        max_tokens = min(max_tokens, max(fitting, config.min_tokens or 1))
    for name, size in per_token.items():
        sizes[name] = sizes.get(name, 0) + size * max_tokens
    total = sum(sizes.values())
    if total > model.max_logits_bytes:
        raise RequestError(
            f"{max(sizes, key=sizes.__getitem__)} could give {total} bytes; the limit is {model.max_logits_bytes} "
            "(max_logits_bytes), so shorten the prompt or lower max_tokens"
        )
    return max_tokens
