"""Turns each of llama.cpp's architectures into a config of transformers, and its tensors' names into transformers'."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.base.errors import StartupError, first_line
from headrace.base.messages import show
from headrace.models.gguf.index import Restoring, Swap
from headrace.models.gguf.metadata import Keys

_OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LLAMA_NAMES = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_QWEN_EXPERTS = {f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")}
_QWEN_EXPERTS["ffn_gate_inp"] = "mlp.gate"
_NUMBERED = {"gate": "w1", "down": "w2", "up": "w3"}
_MERGED: dict[str, tuple[str, str, int | None]] = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps", None)}
_LESS_ONE = Restoring(function="less one")
_GEMMA_27B_LAYERS = 62


@dataclass
class Architecture:
    config: dict[str, Any]
    names: dict[str, str]
    """For the name of each module or tensor of a layer, this has transformers' name."""
    restorings: dict[str, Restoring] = field(default_factory=dict)
    outside_layers: dict[str, str] = field(default_factory=_OUTSIDE_LAYERS.copy)
    merged: dict[str, tuple[str, str, int | None]] = field(default_factory=_MERGED.copy)
    """For a module that holds the outputs of two, this has their names, and the first's outputs unless that is half."""
    num_draft_layers: int = 0
    """The layers for multi-token prediction follow the model's own, and are not read."""

    def parts_of(self, stored: str, num_outputs: int) -> dict[str, range]:
        """Returns the names of the tensors that a stored one holds, each with its outputs."""
        for module, (first, second, first_outputs) in self.merged.items():
            if f".{module}." in stored:
                middle = min(first_outputs or num_outputs // 2, num_outputs)
                outputs = {first: range(middle), second: range(middle, num_outputs)}
                return {stored.replace(module, part): rows for part, rows in outputs.items()}
        return {stored: range(num_outputs)}

    def transformers_name(self, stored: str) -> tuple[str, Restoring] | None:
        """Returns None for a tensor that is not read. An expert's name has braces for its number."""
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(.+?)(\.weight|\.bias)?", stored)
        assert match is not None
        layer, module, suffix = match.groups("")
        if layer and 0 <= int(layer) - self.config["num_hidden_layers"] < self.num_draft_layers:
            return None
        names = self.names if layer else self.outside_layers
        name = names.get(module + suffix) or (module in names and names[module] + suffix)
        if not name or (layer and int(layer) >= self.config["num_hidden_layers"]):
            raise StartupError(f"it has the tensor {stored}, which its architecture does not explain")
        return (f"model.layers.{layer}.{name}" if layer else name), self.restorings.get(module, Restoring())


def _common(keys: Keys, model_type: str, class_name: str) -> Architecture:
    hidden_size = keys("embedding_length")
    num_heads = keys("attention.head_count")
    config = {
        "model_type": model_type,
        "architectures": [f"{class_name}ForCausalLM"],
        "max_position_embeddings": keys("context_length"),
        "num_hidden_layers": keys("block_count"),
        "hidden_size": hidden_size,
        "intermediate_size": keys("feed_forward_length", 1),
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys("attention.head_count_kv", num_heads),
        "head_dim": keys("attention.key_length", hidden_size // num_heads),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys),
    }
    rotary_share = keys("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    if rotary_share != 1:
        config["rope_parameters"]["partial_rotary_factor"] = rotary_share
    return Architecture(config, dict(_LLAMA_NAMES))


def _rope(keys: Keys) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base", 10000.0)}
    factor = keys("rope.scaling.factor", 0.0)
    scaling = keys("rope.scaling.type", "linear")
    original_length = keys("rope.scaling.original_context_length", keys("context_length"))
    if scaling not in ("none", "linear", "yarn"):
        raise StartupError(f"the RoPE scaling {show(scaling)} is not supported")
    if scaling != "none" and factor:
        rope |= {"rope_type": scaling, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = original_length
        rope["beta_fast"] = keys("rope.scaling.yarn_beta_fast", 32.0)
        rope["beta_slow"] = keys("rope.scaling.yarn_beta_slow", 1.0)
    return rope


def _with_paired_rope(architecture: Architecture) -> Architecture:
    """llama.cpp puts the two outputs of a head that rotate together side by side."""
    swap = Swap(architecture.config["head_dim"] // 2, 2)
    architecture.restorings |= dict.fromkeys(("attn_q", "attn_k"), Restoring(outputs=swap))
    return architecture


def _with_norms_less_one(architecture: Architecture) -> Architecture:
    """transformers adds one to these norms' weights when it applies them, and llama.cpp when it converts them."""
    norms = [name for name in (*architecture.names, "output_norm") if name.endswith("_norm") and name != "ssm_norm"]
    architecture.restorings |= dict.fromkeys(norms, _LESS_ONE)
    return architecture


def _llama(keys: Keys) -> Architecture:
    """Mistral and Mixtral have this architecture too."""
    if not keys("expert_count", 0):
        return _with_paired_rope(_common(keys, "llama", "Llama"))
    mixtral = _common(keys, "mixtral", "Mixtral")
    mixtral.config |= {"num_local_experts": keys("expert_count"), "num_experts_per_tok": keys("expert_used_count")}
    mixtral.names |= {f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.{name}" for part, name in _NUMBERED.items()}
    mixtral.names["ffn_gate_inp"] = "block_sparse_moe.gate"
    return _with_paired_rope(mixtral)


def _granite(keys: Keys) -> Architecture:
    granite = _common(keys, "granite", "Granite")
    granite.config |= {
        "attention_multiplier": keys("attention.scale", granite.config["head_dim"] ** -0.5),
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "residual_multiplier": keys("residual_scale", 1.0),
        "logits_scaling": keys("logit_scale", 1.0),
    }
    return _with_paired_rope(granite)


def _with_qwen_experts(keys: Keys, architecture: Architecture) -> Architecture:
    architecture.config |= {
        "num_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
    }
    architecture.names |= _QWEN_EXPERTS
    return architecture


def _qwen3_moe(keys: Keys) -> Architecture:
    qwen = _with_qwen_experts(keys, _common(keys, "qwen3_moe", "Qwen3Moe"))
    qwen.config["norm_topk_prob"] = True
    return qwen


def _gemma3(keys: Keys) -> Architecture:
    gemma = _common(keys, "gemma3_text", "Gemma3")
    config = gemma.config
    window = keys("attention.sliding_window", 0)
    # The file lacks the scale of the queries, which follows the hidden size only in the largest model.
    is_largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    local_rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", 10000.0)}
    config |= {
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_largest
        else config["head_dim"],
        "sliding_window": window or config["max_position_embeddings"],
        "sliding_window_pattern": 6 if window else 1,
        "final_logit_softcapping": keys("final_logit_softcapping", None),
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local_rope},
    }
    gemma.names |= {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    return _with_norms_less_one(gemma)


def _lfm2(keys: Keys) -> Architecture:
    lfm = _common(keys, "lfm2", "Lfm2")
    config = lfm.config
    kv_heads = config["num_key_value_heads"]
    config |= {
        "num_key_value_heads": max(kv_heads),
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "norm_eps": config.pop("rms_norm_eps"),
        "conv_L_cache": keys("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }
    lfm.names |= {f"ffn_{part}": f"feed_forward.{name}" for part, name in _NUMBERED.items()}
    lfm.names |= {f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")}
    lfm.names |= {f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"}
    lfm.names |= {"attn_output": "self_attn.out_proj", "attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
    lfm.outside_layers["token_embd_norm"] = "model.embedding_norm"
    lfm.restorings["shortconv.conv"] = Restoring(added_axis=1)
    return lfm


def _qwen3_5(keys: Keys, model_type: str = "qwen3_5_text", class_name: str = "Qwen3_5") -> Architecture:
    qwen = _common(keys, model_type, class_name)
    qwen.num_draft_layers = keys("nextn_predict_layers", 0)
    num_layers = qwen.config["num_hidden_layers"] - qwen.num_draft_layers
    interval = keys("full_attention_interval", 4)
    is_recurrent = keys("attention.recurrent_layers", [(layer + 1) % interval for layer in range(num_layers)])
    num_key_heads = keys("ssm.group_count")
    num_value_heads = keys("ssm.time_step_rank")
    key_dim = keys("ssm.state_size")
    value_dim = keys("ssm.inner_size") // num_value_heads
    qwen.config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    qwen.config |= {
        "num_hidden_layers": num_layers,
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in is_recurrent[:num_layers]],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
    }

    def by_key_head(inner: int, start: int = 0) -> Swap:
        """llama.cpp has the first value head of every key head, then the second of every one, and so on."""
        return Swap(num_value_heads // num_key_heads, num_key_heads, inner, start)

    after_keys = by_key_head(value_dim, 2 * num_key_heads * key_dim)
    delta_net = {
        "attn_qkv": ("in_proj_qkv", Restoring(after_keys)),
        "attn_gate": ("in_proj_z", Restoring(by_key_head(value_dim))),
        "ssm_alpha": ("in_proj_a", Restoring(by_key_head(1))),
        "ssm_beta": ("in_proj_b", Restoring(by_key_head(1))),
        "ssm_conv1d": ("conv1d", Restoring(after_keys, added_axis=1)),
        "ssm_a": ("A_log", Restoring(by_key_head(1), function="log of negative")),
        "ssm_dt.bias": ("dt_bias", Restoring(by_key_head(1))),
        "ssm_norm": ("norm", Restoring()),
        "ssm_out": ("out_proj", Restoring(inputs=by_key_head(value_dim))),
    }
    for stored, (name, restoring) in delta_net.items():
        qwen.names[stored] = f"linear_attn.{name}"
        qwen.restorings[stored.removesuffix(".bias")] = restoring
    qwen.merged["ssm_beta_alpha"] = "ssm_beta", "ssm_alpha", None
    qwen.merged["attn_qkv_gate"] = "attn_qkv", "attn_gate", after_keys.start + num_value_heads * value_dim
    qwen.names["post_attention_norm"] = "post_attention_layernorm"
    return _with_norms_less_one(qwen)


def _qwen3_5_moe(keys: Keys) -> Architecture:
    qwen = _with_qwen_experts(keys, _qwen3_5(keys, "qwen3_5_moe_text", "Qwen3_5Moe"))
    qwen.config["shared_expert_intermediate_size"] = keys("expert_shared_feed_forward_length")
    del qwen.config["intermediate_size"]
    qwen.names |= {f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _NUMBERED}
    qwen.names["ffn_gate_inp_shexp"] = "mlp.shared_expert_gate"
    qwen.restorings["ffn_gate_inp_shexp"] = Restoring(added_axis=0)
    return qwen


_ARCHITECTURES: dict[str, Callable[[Keys], Architecture]] = {
    "gemma3": _gemma3,
    "granite": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "qwen2": lambda keys: _common(keys, "qwen2", "Qwen2"),
    "qwen3": lambda keys: _common(keys, "qwen3", "Qwen3"),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
}


def architecture_of(
    metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], rope_factors: list[float] | None
) -> Architecture:
    """`rope_factors` divide RoPE's frequencies, which is how a file holds Llama 3's scaling."""
    name = metadata.get("general.architecture")
    if name not in _ARCHITECTURES:
        raise StartupError(f"its architecture {show(name)} is not supported; these are: {', '.join(_ARCHITECTURES)}")
    if "token_embd.weight" not in shapes:
        raise StartupError("it has no tensor token_embd.weight, so it is no whole language model")
    keys = Keys(metadata, name)
    try:
        architecture = _ARCHITECTURES[name](keys)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"its metadata is inconsistent ({first_line(error)})") from None
    keys.check_all_are_applied()
    config = architecture.config
    config |= {"vocab_size": shapes["token_embd.weight"][0], "tie_word_embeddings": "output.weight" not in shapes}
    for key, pattern in (("attention_bias", "attn_"), ("mlp_bias", "ffn_"), ("conv_bias", "shortconv")):
        if name != "qwen2" and any(pattern in tensor and tensor.endswith(".bias") for tensor in shapes):
            config[key] = True
    if rope_factors:
        if config["rope_parameters"].get("rope_type") != "default":
            raise StartupError("it has both rope_freqs and a RoPE scaling, which is not supported")
        config["rope_parameters"] |= {
            "rope_type": "longrope",
            **dict.fromkeys(("short_factor", "long_factor"), rope_factors),
            **dict.fromkeys(("factor", "attention_factor"), 1.0),
            "original_max_position_embeddings": config["max_position_embeddings"],
        }
    return architecture
