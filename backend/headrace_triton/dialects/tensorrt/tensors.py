"""The tensors of the `tensorrt_llm` model, in the spellings of all its releases."""

from headrace_triton.dialects.tensors import ANY, MATRIX, ONE, Tensor

IMAGES = (-1, -1, -1, -1)

_APPLIED_INPUTS = (
    Tensor("input_ids", "INT32", ANY),
    Tensor("input_lengths", "INT32", ONE, required=True),
    Tensor("request_output_len", "INT32", ONE, required=True, option="max_tokens"),
    Tensor("streaming", "BOOL", ONE),
    Tensor("stop", "BOOL", ONE),
    Tensor("exclude_input_in_output", "BOOL", ONE),
    Tensor("return_perf_metrics", "BOOL", ONE),
    Tensor("return_num_input_tokens", "BOOL", ONE),
    Tensor("return_num_output_tokens", "BOOL", ONE),
    Tensor("end_id", "INT32", ONE, option="end_id"),
    Tensor("temperature", "FP32", ONE, option="temperature"),
    Tensor("runtime_top_k", "INT32", ONE, option="top_k"),
    Tensor("runtime_top_p", "FP32", ONE, option="top_p"),
    Tensor("repetition_penalty", "FP32", ONE, option="repetition_penalty"),
    Tensor("presence_penalty", "FP32", ONE, option="presence_penalty"),
    Tensor("frequency_penalty", "FP32", ONE, option="frequency_penalty"),
    Tensor("min_length", "INT32", ONE, option="min_length"),
    Tensor("min_tokens", "INT32", ONE, option="min_length"),
    Tensor("random_seed", "UINT64", ONE, option="seed"),
    Tensor("seed", "UINT64", ONE, option="seed"),
    Tensor("stop_words_list", "INT32", (2, -1)),
    Tensor("bad_words_list", "INT32", (2, -1)),
    Tensor("decoder_input_ids", "INT32", ANY),
    Tensor("decoder_input_lengths", "INT32", ONE),
    Tensor("lora_task_id", "UINT64", ONE, option="lora_task_id"),
    Tensor("lora_config", "INT32", (-1, 3), option="lora_config"),
    Tensor("lora_weights", "FP16", MATRIX, option="lora_weights"),
    Tensor("prompt_embedding_table", "FP16", MATRIX, option="prompt_embedding_table"),
    Tensor("encoder_input_features", "FP16", MATRIX, option="encoder_input_features"),
    Tensor("beam_width", "INT32", ONE, option="beam_width"),
    Tensor("no_repeat_ngram_size", "INT32", ONE, option="no_repeat_ngram_size"),
    Tensor("num_return_sequences", "INT32", ONE, option="n"),
    Tensor("len_penalty", "FP32", ONE, option="length_penalty"),
    Tensor("beam_search_diversity_rate", "FP32", ONE, option="beam_search_diversity_rate"),
    Tensor("draft_acceptance_threshold", "FP32", ONE, option="draft_acceptance_threshold"),
    Tensor("early_stopping", "BOOL", ONE, option="early_stopping"),
    Tensor("return_context_logits", "BOOL", ONE, option="return_context_logits"),
    Tensor("return_generation_logits", "BOOL", ONE, option="return_generation_logits"),
    Tensor("runtime_top_p_decay", "FP32", ONE, option="top_p_decay"),
    Tensor("runtime_top_p_min", "FP32", ONE, option="top_p_min"),
    Tensor("runtime_top_p_reset_ids", "INT32", ONE, option="top_p_reset_ids"),
    Tensor("embedding_bias", "FP32", ANY),
    Tensor("context_phase_params", "UINT8", ANY),
    Tensor("return_log_probs", "BOOL", ONE),
    Tensor("guided_decoding_guide_type", "STRING", ONE),
    Tensor("guided_decoding_guide", "STRING", ONE),
    Tensor("draft_input_ids", "INT32", ANY, option="draft_token_ids"),
    Tensor("draft_logits", "FP32", MATRIX, option="draft_logits"),
    Tensor("lookahead_window_size", "INT32", ONE, option="lookahead_window_size"),
    Tensor("lookahead_ngram_size", "INT32", ONE, option="lookahead_ngram_size"),
    Tensor("lookahead_verification_set_size", "INT32", ONE, option="lookahead_verification_set_size"),
    Tensor("num_draft_tokens", "INT32", ONE, option="num_draft_tokens"),
    Tensor("retention_token_range_starts", "INT32", ANY),
    Tensor("retention_token_range_ends", "INT32", ANY),
    Tensor("retention_token_range_priorities", "INT32", ANY),
    Tensor("retention_token_range_durations_ms", "INT32", ANY),
    Tensor("retention_decode_priority", "INT32", ONE, option="decode_retention_priority"),
    Tensor("retention_decode_duration_ms", "INT32", ONE, option="decode_retention_duration_ms"),
    Tensor("return_kv_cache_reuse_stats", "BOOL", ONE),
)


def _added_option(name: str, data_type: str, dims: tuple[int, ...], option: str, help: str) -> Tensor:
    return Tensor(name, data_type, dims, f"{help}. It sets the request option `{option}`", option=option)


ADDED_INPUTS = (
    _added_option("stop_words_text", "STRING", ANY, "stop", "Stop words that are matched as text, not as token ids"),
    _added_option("bad_words_text", "STRING", ANY, "bad_words", "Banned words that are matched as text, not as ids"),
    _added_option("cache_salt", "STRING", ONE, "cache_salt", "Only requests with the same salt share the prefix cache"),
    _added_option("request_priority", "INT32", ONE, "priority", "The request's priority, where lower values go first"),
    _added_option("request_timeout", "FP32", ONE, "timeout", "The seconds after which the request is aborted"),
    _added_option("lora_name", "STRING", ONE, "lora_name", "The name of one of the server's LoRA adapters"),
    _added_option("data_parallel_rank", "INT32", ONE, "data_parallel_rank", "The replica that is to serve the request"),
    _added_option("routing_key", "STRING", ONE, "routing_key", "Requests with the same key go to the same replica"),
    Tensor(
        "return_encoder_output",
        "BOOL",
        ONE,
        "Whether the encoder's hidden states are sent, in the FP32 output `encoder_output`",
        option="return_encoder_output",
    ),
    Tensor(
        "return_weight_version",
        "BOOL",
        ONE,
        "Whether the version of the weights is sent, in the output `weight_version` (STRING [1, 1])",
    ),
    Tensor(
        "return_text",
        "BOOL",
        ONE,
        "Whether the generated text is sent, in the output `text_output` (STRING [1, beams])",
    ),
    Tensor(
        "return_cancel_handle",
        "BOOL",
        ONE,
        "Whether a stream carries the output `cancel_handle`, by which `postprocessing` can cancel the request",
    ),
)
"""The inputs that Headrace adds to those of TensorRT-LLM."""

# These inputs are accepted and not needed. The tensors' own shapes tell the sizes, and the block hashes cover the
# content of the prompt embeddings.
_REDUNDANT_INPUTS = (
    Tensor("pad_id", "INT32", ONE),
    Tensor("prompt_vocab_size", "INT32", ONE),
    Tensor("encoder_output_lengths", "INT32", ONE),
    Tensor("prompt_table_extra_ids", "UINT64", ANY),
)

_REFUSED_INPUTS = (
    Tensor("cross_attention_mask", "BOOL", MATRIX, needs="mllama"),
    Tensor("skip_cross_attn_blocks", "BOOL", ONE, needs="mllama"),
)
_MROPE_INPUTS = (
    Tensor("mrope_rotary_cos_sin", "FP32", ANY, binary=True),
    Tensor("mrope_position_deltas", "INT64", ONE, option="mrope_position_delta"),
)

INPUTS = (*_APPLIED_INPUTS, *ADDED_INPUTS, *_REDUNDANT_INPUTS, *_REFUSED_INPUTS, *_MROPE_INPUTS)

PERFORMANCE_OUTPUTS = (
    Tensor("kv_cache_alloc_new_blocks", "INT32", ONE),
    Tensor("kv_cache_reused_blocks", "INT32", ONE),
    Tensor("kv_cache_alloc_total_blocks", "INT32", ONE),
    Tensor("arrival_time_ns", "INT64", ONE),
    Tensor("first_scheduled_time_ns", "INT64", ONE),
    Tensor("first_token_time_ns", "INT64", ONE),
    Tensor("last_token_time_ns", "INT64", ONE),
    Tensor("acceptance_rate", "FP32", ONE),
    Tensor("total_accepted_draft_tokens", "INT32", ONE),
    Tensor("total_draft_tokens", "INT32", ONE),
)

RELAYED_OUTPUTS = (
    Tensor("batch_index", "INT32", ONE),
    Tensor("sequence_index", "INT32", ONE),
    Tensor("num_input_tokens", "INT32", ONE),
    Tensor("num_output_tokens", "INT32", ONE),
    Tensor("weight_version", "STRING", ONE),
    Tensor("cum_log_probs", "FP32", ANY),
    Tensor("output_log_probs", "FP32", MATRIX),
    Tensor("context_logits", "FP32", MATRIX),
    Tensor("encoder_output", "FP32", MATRIX),
    Tensor("generation_logits", "FP32", (-1, -1, -1)),
    *PERFORMANCE_OUTPUTS,
)
"""The outputs that the text models pass on unchanged."""

TEXT_OUTPUT = Tensor("text_output", "STRING", ANY)
OUTPUTS = (
    Tensor("output_ids", "INT32", MATRIX),
    Tensor("sequence_length", "INT32", ANY),
    TEXT_OUTPUT,
    *RELAYED_OUTPUTS,
    Tensor("context_phase_params", "UINT8", ANY),
    Tensor("cancel_handle", "STRING", ONE),
)
