"""Keeps the logits, hidden states, routed experts and log-probs of one request within `max_logits_bytes`."""

from headrace.api.request import SamplingConfig
from headrace.base.errors import RequestError
from headrace.frontend.features import num_sequences
from headrace.protocol.model_info import ModelInfo
from headrace.protocol.request import EngineRequest

LOGPROB_BYTES = 256
"""One log-prob with its token takes about this many bytes as JSON."""
_VALUE_BYTES = 4


def _prompt_bytes(config: SamplingConfig, model: ModelInfo, prompt_length: int) -> dict[str, int]:
    """Returns the bytes that each option adds to the output for the prompt."""
    sizes = {}
    if config.return_context_logits:
        sizes["return_context_logits"] = _VALUE_BYTES * prompt_length * model.logits_size
    if config.return_routed_experts:
        sizes["return_routed_experts"] = _VALUE_BYTES * prompt_length * model.num_routed_experts_per_token
    if config.prompt_logprobs is not None:
        num_scored = max(prompt_length - max(config.prompt_logprobs_start, 1), 0)
        sizes["prompt_logprobs"] = num_scored * _logprobs_bytes(config.prompt_logprobs, config)
    return sizes


def _token_bytes(config: SamplingConfig, model: ModelInfo) -> dict[str, int]:
    """Returns the bytes that each option adds to the output when every sequence generates one token."""
    sizes = {}
    if config.return_generation_logits:
        sizes["return_generation_logits"] = _VALUE_BYTES * model.logits_size
    if config.return_hidden_states:
        sizes["return_hidden_states"] = _VALUE_BYTES * model.hidden_size
    if config.return_routed_experts:
        sizes["return_routed_experts"] = _VALUE_BYTES * model.num_routed_experts_per_token
    if config.logprobs is not None or config.logprob_token_ids:
        name = "logprob_token_ids" if config.logprobs is None else "logprobs"
        sizes[name] = _logprobs_bytes(config.logprobs or 0, config)
    return {name: size * num_sequences(config) for name, size in sizes.items()}


def _logprobs_bytes(top: int, config: SamplingConfig) -> int:
    return LOGPROB_BYTES * (1 + top + len(config.logprob_token_ids))


def max_output_bytes(request: EngineRequest, config: SamplingConfig, model: ModelInfo) -> int:
    """Returns the maximum size of the arrays and log-probs that an accepted request can return."""
    for_prompt = sum(_prompt_bytes(config, model, len(request.prompt_token_ids)).values())
    return for_prompt + request.stopping.max_tokens * sum(_token_bytes(config, model).values())


def fitting_max_tokens(config: SamplingConfig, model: ModelInfo, prompt_length: int, max_tokens: int) -> int:
    """Returns the request's `max_tokens`, or refuses a request whose output could be too large.

    A request that asks only for log-probs and sets no `max_tokens` gets as many tokens as fit, just as it gets as many
    as fit in the context.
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
