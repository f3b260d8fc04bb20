"""Which checkpoints may be served, as far as a bare `config.json` tells. No torch, so it precedes any download."""

from collections.abc import Mapping
from typing import Any

from headrace.errors import StartupError
from headrace.models.encoder_families import ENCODER_DECODERS, ENCODERS
from headrace.models.families import FAMILIES, WITH_VISION

NATIVE = FAMILIES | WITH_VISION | ENCODER_DECODERS | ENCODERS
_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")

_ENDINGS = (
    dict.fromkeys(FAMILIES, (*_CAUSAL_ENDINGS, "Model"))
    | dict.fromkeys(WITH_VISION | ENCODER_DECODERS, ("ForConditionalGeneration", "WithLMHeadModel"))
    | dict.fromkeys(ENCODERS, ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification"))
)
# For each method of quantisation: its settings that decide the format, with the default first.
_FORMATS: dict[str, dict[str, tuple[object, ...]]] = {
    "awq": {"bits": (4,), "version": ("gemm",), "format": ("gemm",), "zero_point": (True,)},
    "gptq": {
        "bits": (4, 2, 8),
        **dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2")),
        "pack_dtype": ("int32",),
        "is_marlin_format": (False,),
        "dynamic": ({},),
    },
    "fp8": {"fmt": ("e4m3",), "scale_fmt": ("float",)},
    "compressed-tensors": {
        "format": ("", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
        **dict.fromkeys(("sparsity_config", "transform_config"), ({},)),
    },
}


def architectures_of(config: Mapping[str, Any]) -> list[str]:
    named = config.get("architectures") or []
    return [str(name) for name in (named if isinstance(named, list) else [named])]


def only_encodes(config: Mapping[str, Any]) -> bool:
    """An encoder, or a decoder that was saved without its head."""
    family, architectures = config.get("model_type"), architectures_of(config)
    has_head = not architectures or any(name.endswith(_CAUSAL_ENDINGS) for name in architectures)
    return family in ENCODERS or (family in FAMILIES and not has_head)


def unsupported(config: Mapping[str, Any], cause: str = "") -> StartupError:
    family = config.get("model_type")
    return StartupError(
        f"the architecture {', '.join(architectures_of(config)) or family} (model_type {family!r}) is not supported"
        f"{cause and f', since {cause}'}; Headrace serves causal language models with standard attention, "
        f"and these types: {', '.join(sorted(NATIVE))}"
    )


def check_supported(config: Mapping[str, Any]) -> None:
    family, architectures = config.get("model_type"), architectures_of(config)
    if not isinstance(family, str):
        raise unsupported(config)
    if architectures and not any(name.endswith(_ENDINGS.get(family, _CAUSAL_ENDINGS)) for name in architectures):
        raise unsupported(config)
    if quantisation := config.get("quantization_config"):
        _check_format(quantisation if isinstance(quantisation, dict) else {"quant_method": quantisation})


def _check_format(settings: Mapping[str, Any]) -> None:
    method = str(settings.get("quant_method", "unknown"))
    if method not in _FORMATS:
        raise StartupError(
            f"the checkpoint is quantised ({method}), which is not supported; these are: {', '.join(_FORMATS)}"
        )
    for name, known in _FORMATS[method].items():
        value = settings.get(name)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in known:
            raise StartupError(f"the checkpoint is quantised ({method}) with {name} {value!r}, which is not supported")
    groups = settings.get("config_groups") or {}
    for scheme in groups.values() if isinstance(groups, dict) else ():
        if (own := scheme.get("format") if isinstance(scheme, dict) else None) and own != settings.get("format"):
            _check_format({"quant_method": method, "format": own})
