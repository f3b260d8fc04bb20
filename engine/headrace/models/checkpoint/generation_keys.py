"""What Headrace does with each key that transformers' `GenerationConfig` declares."""

from collections.abc import Mapping
from typing import Any

from headrace.protocol.model_info import CHECKPOINT_OPTIONS

DECODING_MODES = ("greedy", "sampling", "beams")
GGUF_SAMPLING = "general.sampling."
"""A GGUF file's keys with this prefix keep their names in its generation config, if transformers has none for them."""

APPLIED = {
    *CHECKPOINT_OPTIONS,
    *("do_sample", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "forced_bos_token_id", "forced_eos_token_id"),
}
LEFT_TO_THE_REQUEST = {
    "num_beams": "beam_width",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "num_return_sequences": "n",
}
"""These keys choose a search, which each request does for itself. The values are the request's names for them."""

# These keys change how transformers computes an answer, or what it returns beside the tokens.
HARMLESS = {
    *("transformers_version", "_from_model_config", "_commit_hash", "_original_object_hash", "pad_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight"),
}

# Any other key is refused, unless it has the value that switches it off.
_OFF: dict[str, object] = {
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty", "num_beam_groups"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), 0),
    **dict.fromkeys(("renormalize_logits", "token_healing", "is_assistant", "return_timestamps"), False),
}
_LLAMA_CPP_SAMPLERS = "sequence", "xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta"
_ONLY_IN_MODE = {
    **dict.fromkeys(("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"), "sampling"),
    **dict.fromkeys(("num_beam_groups", "diversity_penalty", "renormalize_logits"), "beams"),
    **{GGUF_SAMPLING + key: "sampling" for key in _LLAMA_CPP_SAMPLERS},
    "penalty_alpha": "greedy",
}


def unsupported_keys(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns for each decoding mode the keys that would change its answers and that Headrace cannot apply."""
    others = settings.keys() - APPLIED - LEFT_TO_THE_REQUEST.keys() - HARMLESS
    active = [key for key in sorted(others) if settings[key] is not None and settings[key] != _OFF.get(key)]
    by_mode = {mode: [key for key in active if _ONLY_IN_MODE.get(key, mode) == mode] for mode in DECODING_MODES}
    return {mode: keys for mode, keys in by_mode.items() if keys}
