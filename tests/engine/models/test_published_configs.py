"""Published checkpoints carry keys that transformers no longer reads. They must still run on Headrace's own layers."""

import dataclasses

import pytest
from transformers import AutoConfig

from headrace import StartupError
from headrace.models.checkpoint.files import find_small_files, read_json
from headrace.models.checkpoint.quantization_config import check_quantization
from headrace.models.families.configs import describe_decoder

# transformers 4 wrote all of these into the parts of a composite config, and its first versions into any config.
OLD_DEFAULTS = {
    **dict.fromkeys(("is_decoder", "is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_scores", "torchscript"), False),
    **dict.fromkeys(("use_bfloat16", "tf_legacy_loss", "do_sample", "early_stopping", "gradient_checkpointing"), False),
    **dict.fromkeys(("cross_attention_hidden_size", "finetuning_task", "prefix", "sep_token_id", "problem_type")),
    **dict.fromkeys(("task_specific_params", "tokenizer_class", "bad_words_ids", "decoder_start_token_id")),
    **dict.fromkeys(("return_dict", "output_past", "_attn_implementation_autoset"), True),
    "_name_or_path": "owner/model",
    "pruned_heads": {},
    "max_length": 20,
    "num_beams": 1,
    "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
}
FINE_TUNED = {
    "torch_dtype": "bfloat16",
    "use_cache": False,
    "unsloth_fixed": True,
    "attn_implementation": "flash_attention_2",
    "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 1024}
QWEN = {"rope_theta": 1e6, "rope_scaling": None, "use_sliding_window": False, "max_window_layers": 28}
GEMMA = {"cache_implementation": "hybrid", "hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}
LEFTOVERS = {
    "llama": {
        **{"pretraining_tp": 1, "is_llama_config": True, "rope_interleaved": False, "max_sequence_length": 2048},
        "rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE},
    },
    "mistral": {"head_dim": None, "sliding_window": None, "attention_bias": False, "mlp_bias": False},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.02, "router_jitter_noise": 0.0},
    "qwen2": QWEN | {"sliding_window": 131072, "use_mrope": False, "dual_chunk_attention_config": {"chunk_size": 64}},
    "qwen3": QWEN | {"sliding_window": None, "attention_bias": False},
    "qwen3_moe": QWEN | {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0},
    "gemma2": GEMMA | {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096},
    "gemma3_text": {
        **GEMMA,
        **{"sliding_window_pattern": 6, "_sliding_window_pattern": 6, "use_bidirectional_attention": False},
        **{"rope_local_base_freq": 10000, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    },
    "phi3": {
        **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), False),
        **{"full_attn_mod": 1, "interpolate_factor": 1, "embd_pdrop": 0.0, "sliding_window": 2047},
        "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
    },
    "granite": {"attention_dropout": 0.1, "mlp_bias": False, "rope_scaling": None},
    "granitemoe": {"activation_function": "swiglu", "output_router_logits": False, "router_aux_loss_coef": 0.001},
    "gpt_oss": {"experts_per_token": 4, "initial_context_length": 4096, "router_aux_loss_coef": 0.9},
    "glm4_moe": {"num_nextn_predict_layers": 1, "partial_rotary_factor": 0.5, "rope_scaling": None},
    "llama4_text": {"for_llm_compressor": False, "no_rope_layers": []},
    "minimax_m2": {
        **{"rotary_dim": 64, "use_qk_norm": True, "qk_norm_type": "per_layer", "scoring_func": "sigmoid"},
        **{"use_routing_bias": True, "use_mtp": True, "shared_intermediate_size": 0, "sliding_window": None},
    },
    "smollm3": {"max_window_layers": 28, "no_rope_layer_interval": 4, "use_sliding_window": False},
    "gpt2": {"n_ctx": 1024, "n_special": 0, "predict_special_tokens": True, "_num_labels": 1},
    "bert": {"directionality": "bidi", "pooler_type": "first_token_transform", "position_embedding_type": "absolute"},
    "xlm-roberta": {"position_embedding_type": "absolute", "classifier_dropout": None},
}


def native_spec(described):
    """Raises an error if the config would be refused, or sent through transformers' layers."""
    return dataclasses.replace(describe_decoder(described), rope_config=None)


@pytest.mark.parametrize("family", LEFTOVERS)
def test_the_keys_of_publishers_and_trainers_keep_a_family_native(family):
    published = {"model_type": family} | LEFTOVERS[family]
    assert native_spec(published | OLD_DEFAULTS | FINE_TUNED) == native_spec(published)


@pytest.mark.parametrize(("family", "text"), [("llava", "llama"), ("llava", "qwen2"), ("gemma3", "gemma3_text")])
def test_the_same_under_a_vision_tower(family, text):
    text_config = {"model_type": text} | LEFTOVERS[text]
    old = {"model_type": family, "ignore_index": -100, "text_config": text_config | OLD_DEFAULTS}
    assert native_spec(old) == native_spec({"model_type": family, "text_config": text_config})


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model",
    [
        *("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"),
        *("openai-community/gpt2", "distilbert/distilgpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"),
        *("google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn", "openai/whisper-tiny"),
        *("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2", "intfloat/e5-small-v2"),
        *("google-bert/bert-base-multilingual-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"),
    ],
)
def test_a_real_config_stays_native(model):
    folder = find_small_files(model)
    spec = native_spec(read_json(folder / "config.json"))
    assert spec.vocab_size == AutoConfig.from_pretrained(folder).get_text_config().vocab_size


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True},
        {"quant_method": "gptq", "bits": 4, "damp_percent": 0.1, "model_file_base_name": "model", "desc_act": True},
        {"quant_method": "gptq", "bits": 8, "use_exllama": True, "exllama_config": {"version": 1}, "lm_head": False},
        {"quant_method": "gptq", "bits": 4, "dynamic": None, "pack_dtype": "int32", "meta": {"quantizer": ["any"]}},
        {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "ignored_layers": ["lm_head"],
            "kv_cache_scheme": "static",
        },
        {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]},
    ],
    ids=["AutoAWQ", "AutoGPTQ", "Optimum", "GPTQModel", "AutoFP8", "block FP8"],
)
def test_what_the_quantizers_write_is_accepted_but_one_more_key_is_not(settings):
    check_quantization(settings)
    with pytest.raises(StartupError, match="with a_new_key 1"):
        check_quantization(settings | {"a_new_key": 1})
