"""Shrinks any causal model type of transformers to a tiny random checkpoint."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from support.checkpoints import TINY_VOCABULARY, randomise_buffers

WINDOW = 24
LAYERS = 4

_MOST_PARAMETERS = 30_000_000
_NAMES_BY_SIZE = {
    TINY_VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size"
    " encoder_hash_byte_group_vocab ngram_vocab_size_base",
    256: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions model_max_length",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_ff dim_ff d_inner mlp_dim"
    " intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width"
    " hidden_size_global out_hidden_size attention_hidden_size backbone_hidden_size ple_embed_dim"
    " input_embedding_size output_embedding_size",
    32: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"
    " shared_experts_intermediate_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank",
    WINDOW: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"
    " keep_window_size index_topk floor_scale",
    16: "head_dim global_head_dim swa_head_dim v_head_dim qk_head_dim d_head dim_head kv_channels index_head_dim"
    " linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_d_state"
    " mamba_chunk_size chunk_size ssm_state_size state_size attention_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts"
    " zero_expert_num mamba_n_heads mamba_num_heads",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_decoder_layers"
    " num_encoder_layers num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads swa_num_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k max_window_layers",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
# These are None by default in many types, and would then go untested or be derived from sizes that no longer hold.
_SET_IF_NONE = ("sliding_window", "num_key_value_heads", "head_dim", "n_routed_experts", "num_experts_per_tok")
_SWITCHES = {"use_sliding_window": True, "is_decoder": True}

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_HYBRID = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
# With few heads, ReLU leaves many scores at exactly zero, and torch orders such ties in no defined way.
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
# These types need more than smaller numbers, or have a feature that their defaults leave off.
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "distilbert": {"dim": 64, "hidden_dim": 96},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 32,
        "swa_kv_lora_rank": 32,
    },
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, -1, 4, 4], "adapter_in_dim": 64, "adapter_out_dim": 64},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "gemma3n_text": {"intermediate_size": 96, "num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"sliding_window": None},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_settings(config):
    """Returns the arguments that make a small config of the same kind, parts included."""
    settings = {}
    fields = {field.name: field for field in dataclasses.fields(config)}
    for name, field in fields.items():
        value = vars(config).get(config.attribute_map.get(name, name))
        if isinstance(value, PreTrainedConfig):
            settings[name] = tiny_settings(value) | {"model_type": value.model_type}
        elif name in _SWITCHES:
            settings[name] = _SWITCHES[name]
        elif name in _SIZES and (type(value) is int or (value is None and name in _SET_IF_NONE)):
            settings[name] = _SIZES[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = {"pad_token_id": 0, "bos_token_id": 1}.get(name, 2)
        elif name == "layer_types" and value and field.default is None:
            kinds = list(dict.fromkeys(value))
            settings[name] = [kinds[layer % len(kinds)] for layer in range(LAYERS)]
    if "kv_lora_rank" in settings:
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = LAYERS
    return settings | _EXCEPTIONS.get(config.model_type, {})


def tiny_config(model_type, **changes):
    """A change applies only if the type has that key."""
    kind = CONFIG_MAPPING[model_type]
    settings = tiny_settings(kind())
    return kind(**settings | {name: value for name, value in changes.items() if name in settings})


@torch.no_grad()
def scramble(model, seed=0):
    """Gives every parameter a value that matters. Norms, biases and gates start at 0 or 1, which would hide faults."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if not parameter.is_floating_point():
            continue
        if parameter.ndim > 1:
            parameter.normal_(std=0.15)
        else:
            parameter += 0.2 * torch.randn_like(parameter)
    randomise_buffers(model)
    return model.eval()


def write_shrunk(folder, model_type, dtype=torch.float32):
    config = tiny_config(model_type)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < _MOST_PARAMETERS, f"{model_type} still has {size} parameters"
    torch.manual_seed(0)
    scramble(AutoModelForCausalLM.from_config(config, dtype=torch.float32)).to(dtype).save_pretrained(folder)
    return folder
