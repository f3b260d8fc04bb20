"""The tensors of the `tensorrt_llm` model, in the spellings of all its releases."""

from collections.abc import Collection

from headrace_triton.dialects.tensors import ANY, ONE, Tensor

_MATRIX = (-1, -1)
LOOKAHEAD_SIZES = tuple(f"lookahead_{of}_size" for of in ("window", "ngram", "verification_set"))


def lacking(
    feature: str, *tensors: tuple[str, str, tuple[int, ...]], harmless: Collection[object] = ()
) -> list[Tensor]:
    return [Tensor(*tensor, needs=feature, harmless=harmless) for tensor in tensors]


_APPLIED = [
    Tensor("input_ids", "INT32", ANY),
    Tensor("input_lengths", "INT32", ONE, required=True),
    Tensor("request_output_len", "INT32", ONE, required=True, option="max_tokens"),
    *(Tensor(name, "BOOL", ONE) for name in ("streaming", "stop", "exclude_input_in_output", "return_perf_metrics")),
    *(Tensor(f"return_num_{side}_tokens", "BOOL", ONE) for side in ("input", "output")),
    Tensor("end_id", "INT32", ONE, option="end_id"),
    Tensor("temperature", "FP32", ONE, option="temperature"),
    Tensor("runtime_top_k", "INT32", ONE, option="top_k"),
    Tensor("runtime_top_p", "FP32", ONE, option="top_p"),
    *(
        Tensor(f"{kind}_penalty", "FP32", ONE, option=f"{kind}_penalty")
        for kind in ("repetition", "presence", "frequency")
    ),
    *(Tensor(name, "INT32", ONE, option="min_length") for name in ("min_length", "min_tokens")),
    *(Tensor(name, "UINT64", ONE, option="seed") for name in ("random_seed", "seed")),
    *(Tensor(f"{kind}_words_list", "INT32", (2, -1)) for kind in ("stop", "bad")),
    Tensor("decoder_input_ids", "INT32", ANY),
    Tensor("decoder_input_lengths", "INT32", ONE),
    Tensor("lora_task_id", "UINT64", ONE, option="lora_task_id"),
    Tensor("lora_config", "INT32", (-1, 3), option="lora_config"),
    *(
        Tensor(name, "FP16", _MATRIX, option=name)
        for name in ("lora_weights", "prompt_embedding_table", "encoder_input_features")
    ),
    *(Tensor(name, "INT32", ONE, option=name) for name in ("beam_width", "no_repeat_ngram_size")),
    Tensor("num_return_sequences", "INT32", ONE, option="n"),
    Tensor("len_penalty", "FP32", ONE, option="length_penalty"),
    *(Tensor(name, "FP32", ONE, option=name) for name in ("beam_search_diversity_rate", "draft_acceptance_threshold")),
    *(
        Tensor(name, "BOOL", ONE, option=name)
        for name in ("early_stopping", "return_context_logits", "return_generation_logits")
    ),
    *(Tensor(f"runtime_top_p_{of}", "FP32", ONE, option=f"top_p_{of}") for of in ("decay", "min")),
    Tensor("runtime_top_p_reset_ids", "INT32", ONE, option="top_p_reset_ids"),
    Tensor("embedding_bias", "FP32", ANY),
    Tensor("context_phase_params", "UINT8", ANY),
    Tensor("return_log_probs", "BOOL", ONE),
    *(Tensor(f"guided_decoding_{of}", "STRING", ONE) for of in ("guide_type", "guide")),
    Tensor("draft_input_ids", "INT32", ANY, option="draft_token_ids"),
    Tensor("draft_logits", "FP32", _MATRIX, option="draft_logits"),
    *(Tensor(name, "INT32", ONE, option=name) for name in LOOKAHEAD_SIZES),
    Tensor("num_draft_tokens", "INT32", ONE, option="num_draft_tokens"),
    *(Tensor(f"retention_token_range_{of}", "INT32", ANY) for of in ("starts", "ends", "priorities", "durations_ms")),
    *(
        Tensor(f"retention_decode_{of}", "INT32", ONE, option=f"decode_retention_{of}")
        for of in ("priority", "duration_ms")
    ),
]

OURS = [
    Tensor("stop_words_text", "STRING", ANY, "Stop words, matched on the answer's text", option="stop"),
    Tensor("bad_words_text", "STRING", ANY, "Bad words, likewise", option="bad_words"),
    Tensor("cache_salt", "STRING", ONE, "The native option of that name", option="cache_salt"),
    Tensor("request_priority", "INT32", ONE, "The native `priority`", option="priority"),
    Tensor("request_timeout", "FP32", ONE, "The native `timeout`, in seconds", option="timeout"),
    Tensor("lora_name", "STRING", ONE, "The native option of that name", option="lora_name"),
    Tensor("data_parallel_rank", "INT32", ONE, "The native option of that name", option="data_parallel_rank"),
    Tensor("routing_key", "STRING", ONE, "The native option of that name", option="routing_key"),
    Tensor("return_encoder_output", "BOOL", ONE, "Switches on `encoder_output`, FP32", option="return_encoder_output"),
    Tensor("return_weight_version", "BOOL", ONE, "Switches on `weight_version`, STRING [1, 1]"),
    Tensor("return_text", "BOOL", ONE, "Switches on the output `text_output`, STRING [1, beams]"),
    Tensor("return_cancel_handle", "BOOL", ONE, "Switches on `cancel_handle` in a stream, for `postprocessing`"),
]

# The tensors themselves tell these sizes, and a block's name covers the table's content.
_INERT = [
    *(Tensor(name, "INT32", ONE) for name in ("pad_id", "prompt_vocab_size", "encoder_output_lengths")),
    Tensor("prompt_table_extra_ids", "UINT64", ANY),
]

_REFUSED = [
    *lacking("mllama", ("cross_attention_mask", "BOOL", _MATRIX), ("skip_cross_attn_blocks", "BOOL", ONE)),
    *lacking("multimodal RoPE", ("mrope_rotary_cos_sin", "FP32", ANY), ("mrope_position_deltas", "INT64", ONE)),
]

INPUTS = (*_APPLIED, Tensor("return_kv_cache_reuse_stats", "BOOL", ONE), *OURS, *_INERT, *_REFUSED)

PERFORMANCE_OUTPUTS = (
    *(Tensor(f"kv_cache_{of}_blocks", "INT32", ONE) for of in ("alloc_new", "reused", "alloc_total")),
    *(Tensor(f"{of}_time_ns", "INT64", ONE) for of in ("arrival", "first_scheduled", "first_token", "last_token")),
    Tensor("acceptance_rate", "FP32", ONE),
    *(Tensor(f"total_{of}_tokens", "INT32", ONE) for of in ("accepted_draft", "draft")),
)

RELAYED_OUTPUTS = (
    *(
        Tensor(name, "INT32", ONE)
        for name in ("batch_index", "sequence_index", "num_input_tokens", "num_output_tokens")
    ),
    Tensor("weight_version", "STRING", ONE),
    Tensor("cum_log_probs", "FP32", ANY),
    Tensor("output_log_probs", "FP32", _MATRIX),
    *(Tensor(name, "FP32", _MATRIX) for name in ("context_logits", "encoder_output")),
    Tensor("generation_logits", "FP32", (-1, -1, -1)),
    *PERFORMANCE_OUTPUTS,
)
"""Those that the text models pass on."""

TEXT_OUTPUT = Tensor("text_output", "STRING", ANY)
OUTPUTS = (
    Tensor("output_ids", "INT32", _MATRIX),
    Tensor("sequence_length", "INT32", ANY),
    TEXT_OUTPUT,
    *RELAYED_OUTPUTS,
    Tensor("context_phase_params", "UINT8", ANY),
    Tensor("cancel_handle", "STRING", ONE),
)
