"""Checks a checkpoint's `quantization_config` against the formats that `quantized.py` reads. It imports no torch.

Each table maps a key to the values that are supported, or to `_ANY`. A key that no table has is refused, unless it is
null or empty.
"""

from collections.abc import Mapping
from typing import Any

from headrace.base.errors import StartupError
from headrace.base.messages import show

_KeyTable = Mapping[str, tuple[object, ...] | None]

_ANY = None


def _any_value(names: str) -> _KeyTable:
    return dict.fromkeys(names.split(), _ANY)


# The stored tensors show which layers are quantized, and in which order and with which zero points.
_SHOWN_BY_TENSORS = _any_value("""
    modules_to_not_convert modules_to_convert modules_in_block_to_quantize block_name_to_quantize ignored_layers ignore
    to_quant_block_names quant_block_list lm_head targets sym symmetric desc_act actorder static_groups""")
# These record how the codes were found, by GPTQ, AWQ, AutoRound or llm-compressor.
_CALIBRATION = _any_value("""
    dataset tokenizer batch_size pad_token_id model_seqlen damp_percent damp_auto_increment true_sequential mse
    act_group_aware hyb_act cache_block_outputs module_name_preceding_first_block model_name_or_path
    model_file_base_name meta provider autoround_version iters lr minmax_lr nsamples n_samples seqlen train_bs amp
    gradient_accumulate_steps enable_minmax_tuning enable_quanted_input use_quant_input enable_norm_bias_tuning
    low_gpu_mem_usage scale_dtype observer observer_kwargs global_compression_ratio quantization_status""")
# These choose among other libraries' kernels for one and the same matrix.
_KERNEL_CHOICES = _any_value("""
    use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len modules_to_fuse
    dequantize run_compressed use_optimized_inference pack_impl""")
# Headrace keeps activations and the KV cache in the precision that its own options choose.
_ACTIVATIONS = _any_value("activation_scheme input_activations output_activations kv_cache_scheme")
_COMMON: _KeyTable = {"quant_method": _ANY, **_SHOWN_BY_TENSORS, **_CALIBRATION, **_KERNEL_CHOICES, **_ACTIVATIONS}

_GROUPED: _KeyTable = {
    "group_size": _ANY,
    "pack_dtype": ("int32",),
    "data_type": ("int",),
    "is_marlin_format": (False,),
}
_AWQ_BACKENDS = (
    *("autoawq", "auto", "auto_trainable", "gemm", "gemm_triton", "marlin", "machete"),
    *("exllama_v1", "exllama_v2", "torch_awq", "torch_fused_awq"),
)
_COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
_METHODS: dict[str, _KeyTable] = {
    "awq": {
        **_GROUPED,
        **dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
        "bits": (4,),
        "zero_point": (True,),
        "backend": _AWQ_BACKENDS,
    },
    "gptq": {
        **_GROUPED,
        **dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2")),
        "bits": (2, 4, 8),
        "backend": _ANY,
    },
    "fp8": {"fmt": ("e4m3",), "scale_fmt": ("float", "ue8m0"), "expert_dtype": ("fp8",), "weight_block_size": _ANY},
    "mxfp4": {},
    "modelopt": {
        "quant_algo": ("nvfp4", "fp8"),
        "group_size": (16,),
        **_any_value("producer config_groups exclude_modules kv_cache_quant_algo"),
    },
    "compressed-tensors": {"format": _COMPRESSED_FORMATS, **_any_value("version config_groups sparsity_config")},
}

# A dense format stores the zeros of a sparse matrix like any other value, whatever their structure.
_SPARSITY: _KeyTable = {
    "format": ("dense",),
    **_any_value("sparsity_structure global_sparsity registry_requires_subclass"),
}
_GROUP: _KeyTable = {"format": _COMPRESSED_FORMATS, "weights": _ANY}
_WEIGHTS: _KeyTable = {
    "type": ("int", "float"),
    "strategy": ("tensor", "channel", "group", "block", "tensor_group"),
    "dynamic": (False,),
    **_any_value("num_bits group_size block_structure zp_dtype"),
}


def quantization_of(config: Mapping[str, Any]) -> Any:
    """transformers also looks for the settings in the config of a composite model's text part."""
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, Mapping) else None
    return config.get("quantization_config") or nested


def check_quantization(settings: Any) -> None:
    method = str(settings.get("quant_method", "unknown") if isinstance(settings, Mapping) else settings)
    if method not in _METHODS:
        raise StartupError(
            f"the checkpoint is quantized ({method}), which is not supported; these are: {', '.join(_METHODS)}"
        )
    _check(method, "", settings, _METHODS[method])
    _check(method, "sparsity_config.", settings.get("sparsity_config") or {}, _SPARSITY)
    groups = settings.get("config_groups") or {}
    if not isinstance(groups, Mapping):
        raise _refusal(method, "config_groups", groups)
    for name, group in groups.items():
        _check(method, f"config_groups.{name}.", group, _GROUP)
        _check(method, f"config_groups.{name}.weights.", group.get("weights") or {}, _WEIGHTS)


def _check(method: str, prefix: str, settings: Any, table: _KeyTable) -> None:
    if not isinstance(settings, Mapping):
        raise _refusal(method, prefix.rstrip(".") or "quantization_config", settings)
    known = {**_COMMON, **table}
    for key, value in settings.items():
        supported = known.get(key, ())
        if supported is _ANY or value in (None, "", [], {}):
            continue
        if (value.lower() if isinstance(value, str) else value) not in supported:
            raise _refusal(method, prefix + key, value)


def _refusal(method: str, key: str, value: object) -> StartupError:
    return StartupError(f"the checkpoint is quantized ({method}) with {key} {show(value)}, which is not supported")
