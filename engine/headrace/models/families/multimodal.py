"""The families in which towers for images, video or audio stand before a decoder.

transformers runs the towers. Each function here describes the decoder, and what it takes from them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.models.families import llama, qwen
from headrace.models.families.decoders import FAMILIES
from headrace.models.families.modules import AttentionSpec, Block, ExpertLayout, QkNorm
from headrace.models.families.reading import is_causal
from headrace.models.families.spec import DecoderSpec, NotNativeError, Towers

_PREFIXES = ("model.text_model.", "language_model.model.", "model.language_model.", "model.")
_NUM_AXES = 3


def _qwen3_vl_attention(config: Any) -> AttentionSpec:
    return replace(llama.attention(config), qk_norm=QkNorm())


def _qwen3_vl_text(config: Any) -> DecoderSpec:
    layer = llama.layer(_qwen3_vl_attention(config), llama.mlp(config))
    return llama.decoder(config, [layer] * config.num_hidden_layers)


def _qwen3_vl_moe_text(config: Any) -> DecoderSpec:
    experts = qwen.experts(config)
    experts = replace(experts, layouts=(*experts.layouts[:1], ExpertLayout(may_be_transposed=True)))
    attention = _qwen3_vl_attention(config)
    return llama.decoder(config, [llama.layer(attention, one) for one in qwen.feed_forwards(config, experts)])


_LANGUAGE_MODELS = FAMILIES | {
    "qwen2_5_vl_text": qwen.describe_qwen2,
    "qwen2_vl_text": qwen.describe_qwen2,
    "qwen3_vl_moe_text": _qwen3_vl_moe_text,
    "qwen3_vl_text": _qwen3_vl_text,
}


def _plain(config: Any) -> DecoderSpec:
    """Describes a decoder that takes nothing from its towers but embeddings."""
    text_config = config.text_config
    family = text_config.model_type
    if family not in _LANGUAGE_MODELS:
        raise NotNativeError(f"the language model of type {family!r} is not supported under {config.model_type}")
    if not hasattr(text_config, "tie_word_embeddings"):
        text_config.wrapped.tie_word_embeddings = False  # Only the outer config of such a family has this key.
    spec = _LANGUAGE_MODELS[family](text_config)
    if not (spec.causal and is_causal(config)):
        raise NotNativeError(f"is_causal false is not supported under {config.model_type}")
    return replace(
        spec,
        names=replace(spec.names, prefixes=_PREFIXES),
        tied_embeddings=spec.tied_embeddings or config.tie_word_embeddings,
        towers=Towers(),
        # transformers puts a plain head on the language model's layers, without that family's scale or cap.
        logit_scale=1.0,
        logit_cap=0.0,
    )


def _all_seeing_whole_images(spec: DecoderSpec) -> DecoderSpec:
    def seeing_whole_images(block: Block) -> Block:
        if not isinstance(block.module, AttentionSpec):
            return block
        return replace(block, module=replace(block.module, sees_whole_images=True))

    return replace(spec, layers=tuple(tuple(map(seeing_whole_images, layer)) for layer in spec.layers))


def _gemma3(config: Any) -> DecoderSpec:
    return _all_seeing_whole_images(_plain(config))


def _gemma4(config: Any) -> DecoderSpec:
    return replace(_plain(config), logit_cap=config.text_config.final_logit_softcapping or 0.0)


def _gemma4_unified(config: Any) -> DecoderSpec:
    """In the other Gemma 4 models, only the layers with a window see whole images."""
    spec = _gemma4(config)
    if config.text_config.use_bidirectional_attention != "vision":
        return spec
    towers = Towers(max_image_tokens=min(filter(None, spec.sliding_windows), default=None))
    return replace(_all_seeing_whole_images(spec), towers=towers)


def _mrope_section(config: Any, default: list[int]) -> list[int]:
    section: list[int] = config.text_config.rope_parameters.get("mrope_section", default)
    if len(section) != _NUM_AXES:
        raise NotNativeError(f"mrope_section in rope_parameters must have {_NUM_AXES} entries")
    return section


def _qwen2_vl(config: Any) -> DecoderSpec:
    """Each axis of a position turns one run of the frequencies."""
    section = _mrope_section(config, [16, 24, 24])
    axes = tuple(axis for axis, size in enumerate(section) for _ in range(size))
    return replace(_plain(config), towers=Towers(axes))


def _interleaved_axes(section: list[int]) -> tuple[int, ...]:
    """The axes take turns until height and width have had their numbers of frequencies. Time has the rest."""
    turns = range(max(section))
    return tuple(axis if turn < section[axis] else 0 for turn in turns for axis in range(_NUM_AXES))


def _qwen3_vl(config: Any) -> DecoderSpec:
    axes = _interleaved_axes(_mrope_section(config, [24, 20, 20]))
    num_deepstack_layers = len(config.wrapped.vision_config.deepstack_visual_indexes)
    return replace(_plain(config), towers=Towers(axes, num_deepstack_layers))


def _qwen3_5(config: Any) -> DecoderSpec:
    return replace(_plain(config), towers=Towers(_interleaved_axes(_mrope_section(config, [11, 11, 10]))))


MULTIMODAL_FAMILIES: dict[str, Callable[[Any], DecoderSpec]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
    "idefics3": _plain,
    "kimi_k25": _plain,
    "lfm2_vl": _plain,
    "lfm3_vl": _plain,
    "llama4": _plain,
    "llava": _plain,
    "mistral3": _plain,
    "qwen2_5_vl": _qwen2_vl,
    "qwen2_vl": _qwen2_vl,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "qwen3_asr": _plain,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": _qwen3_vl,
    "qwen4": _qwen3_5,
    "qwen4_exp": _qwen3_5,
    "qwen4_moe": _qwen3_5,
    "smolvlm": _plain,
}
