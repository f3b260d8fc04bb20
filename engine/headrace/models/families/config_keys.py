"""Makes sure that no key of a model config is dropped.

A key is applied if the family's function reads it. It has no effect if it is listed here, or if transformers' own code
for the family never mentions it. Any other key must have its default, or Headrace's layers do not run the model.
"""

import dataclasses
import functools
import inspect
import re
from pathlib import Path
from typing import Any

import transformers

from headrace.base.messages import show
from headrace.models.families.spec import NotNativeError

# Each entry gives a reason, and the patterns of the keys that are accepted for it.
_ACCEPTED = {
    "They describe the file, or are applied before the config is built.": """
        architectures model_type transformers_version transformers_weights auto_map quantization_config dtype""",
    "They only matter in training.": """
        .*dropout.* .*_pdrop .*_layerdrop initializer_(range|factor|cutoff_factor) init_std
        router_aux_loss_coef router_jitter_noise
        apply_spec_augment mask_(time|feature)_.* problem_type time_step_(min|max|floor) rescale_prenorm_residual""",
    "They change how transformers computes or packs a result, but not its value.": """
        use_cache return_dict output_hidden_states output_router_logits chunk_size_feed_forward pretraining_tp
        reorder_and_upcast_attn embedding_size (mamba_)?chunk_size use_mamba_kernels mamba_ssm_cache_dtype
        residual_in_fp32 moe_shared_expert_overlap num_logits_to_keep deterministic_flash_attn reference_compile
        sparse_pred(iction|_ignore_index)""",
    "They belong to heads and inputs that are not served.": """
        id2label label2id summary_.* classifier_proj_size use_weighted_layer_sum median_filter_width
        add_cross_attention num_mtp_layers num_nextn_predict_layers mtp_layers_block_type mtp_layer_types
        classifier_(activation|pooling)""",
    "A head's bias is applied if the checkpoint has it.": "(classifier|decoder)_bias",
    "Every family that has a head to untie reads it.": "tie_word_embeddings",
    "The config class has folded them into keys that the family reads.": """
        use_sliding_window max_window_layers sliding_window_pattern feed_forward_proj rope_theta rope_local_base_freq
        partial_rotary_factor original_max_position_embeddings no_rope_layer_interval interleave_moe_layer_step
        full_attn_idxs full_attention_interval global_attn_every_n_layers expand number_of_conv_states""",
    "The generation config's reader applies them.": """
        (bos|eos|pad|cls|sep|decoder_start|forced_bos|forced_eos)_token_id (begin_)?suppress_tokens""",
    "transformers' own towers, projectors and processor apply them.": """
        vision_config vision_feature_(layer|select_strategy) image_seq_length mm_tokens_per_image scale_factor
        (image|video|audio|bo[ia]|eo[ia]|vision_start|vision_end)_token_(id|index) audio_config
        projector_(hidden_act|hidden_size|bias|use_layernorm) downsample_factor
        multimodal_projector_bias spatial_merge_size projection_(hidden_size|layer_norm_eps) timestamp_token_id""",
}
_ACCEPTED_KEY = re.compile("|".join(pattern for patterns in _ACCEPTED.values() for pattern in patterns.split()))

# These families read these keys from `per_layer_config`.
_KEYS_BY_LAYER = dict.fromkeys(("gemma4_text", "gemma4_unified_text"), frozenset({"head_dim", "num_key_value_heads"}))

# These two ways to read a config cover transformers' modeling code.
_CONFIG_READ = re.compile(r"""config\.(\w+)|(?:get|has)attr\(\s*[\w.]*config,\s*["'](\w+)""")
_SHARED_SOURCES = ("masking_utils.py", "utils/generic.py")
# The shared code reads these only in the functions for windows, which a family that mentions none of them never calls.
_WINDOW_KEYS = frozenset({"sliding_window", "layer_types", "attention_chunk_size"})


class RecordingConfig:
    """Stands in for a transformers config, and records which keys are read from it."""

    def __init__(self, config: Any) -> None:
        by_layer = _KEYS_BY_LAYER.get(config.model_type, frozenset())
        overrides = config.to_dict().get("per_layer_config") if getattr(config, "is_heterogeneous", False) else None
        if unread := {key for keys in (overrides or {}).values() for key in keys} - by_layer:
            raise NotNativeError(f"per_layer_config is not supported for {min(unread)}")
        self.wrapped = config
        self.read_keys = set(by_layer)
        self.sub_recordings: dict[str, RecordingConfig] = {}

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.wrapped, name)
        self.read_keys.add(self.wrapped.attribute_map.get(name, name))
        if isinstance(value, transformers.PreTrainedConfig):
            return self.sub_recordings.setdefault(name, RecordingConfig(value))
        return value


def check_keys(recording: RecordingConfig, prefix: str = "") -> list[str]:
    """Refuses a key that the family has not applied though it may matter. Returns those that transformers ignores."""
    config = recording.wrapped
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    ignored = []
    for key, value in sorted(vars(config).items()):
        if key.startswith("_") or key in recording.read_keys or _ACCEPTED_KEY.fullmatch(key):
            continue
        if key in defaults and value == defaults[key]:
            continue
        if key in defaults or key in _keys_read_by_transformers(config.__class__):
            raise NotNativeError(f"Headrace's layers cannot apply {prefix}{key} = {show(value)}")
        ignored.append(prefix + key)
    for name, sub_config in recording.sub_recordings.items():
        ignored += check_keys(sub_config, f"{prefix}{name}.")
    return ignored


@functools.cache
def _keys_read_by_transformers(config_class: Any) -> frozenset[str]:
    """Searches the installed sources, since the modeling code also reads keys that no config class declares."""
    package = Path(inspect.getfile(transformers.PreTrainedConfig)).parent
    keys = _keys_read_in([package / name for name in _SHARED_SOURCES]) - _WINDOW_KEYS
    if config_class.sub_configs:
        # What the code of a composite model reads is a key of one of its parts, and each part is checked on its own.
        return keys
    family = Path(inspect.getfile(config_class)).parent
    return keys | _keys_read_in(sorted(family.glob("modeling_*.py")))


def _keys_read_in(paths: list[Path]) -> frozenset[str]:
    matches = (match for path in paths for match in _CONFIG_READ.finditer(path.read_text("utf-8")))
    return frozenset(match[1] or match[2] for match in matches)
