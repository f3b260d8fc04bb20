"""Opens an EAGLE-3 head, in the layout of its authors and SpecForge, or in that of the speculators library."""

from dataclasses import replace
from pathlib import Path

from headrace.base.errors import StartupError
from headrace.base.option_types import Flag, Integer, ListOf
from headrace.models.checkpoint.draft_files import find_eagle3
from headrace.models.checkpoint.files import has_safetensors, read_json, weight_files
from headrace.models.checkpoint.sentence_files import Settings
from headrace.models.checkpoint.weights import Checkpoint, SafetensorsWeights, load_pickles
from headrace.models.families.configs import describe_decoder
from headrace.models.families.spec import DecoderSpec, WeightNames
from headrace.models.heads.spec import LayerHeadSpec

_LAYER_PREFIXES = ("midlayer.", "layers.0.")
_PARTS = ("fc.weight", "norm.weight", "lm_head.weight", "embed_tokens.weight", "d2t", "t2d")
_LAYER_PARTS = ("self_attn.", "mlp.", "hidden_norm.", "input_layernorm.", "post_attention_layernorm.")
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def open_eagle3(name: str, target: DecoderSpec, allow_pickle: bool) -> LayerHeadSpec:
    folder = find_eagle3(name, allow_pickle)
    raw_config = read_json(folder / "config.json")
    settings = Settings(f"the config.json of {name}", raw_config)
    decoder = _describe_layer(settings, folder)
    taps = _taps(settings, target)
    tap_size = settings.get("target_hidden_size", Integer(1), decoder.hidden_size)
    _check_fit(name, decoder, tap_size, taps, target)

    is_pickled = not has_safetensors(folder)
    paths = weight_files(folder, is_pickled)
    weights = load_pickles(paths) if is_pickled else SafetensorsWeights(paths)
    prefix = _layer_prefix(name, weights)
    has_embedding = _has(weights, "embed_tokens.weight")
    has_lm_head = _has(weights, "lm_head.weight")
    if decoder.hidden_size != target.hidden_size and not (has_embedding and has_lm_head):
        raise StartupError(
            f"{name} has a hidden_size of {decoder.hidden_size}, and so cannot share the embedding or the LM head of "
            f"a model with {target.hidden_size}"
        )
    attention, mlp = decoder.layers[0]
    decoder = replace(
        decoder,
        layers=((replace(attention, input_norm=None), mlp),),
        names=WeightNames(embedding=("embed_tokens",) if has_embedding else (), layer=prefix),
        towers=target.towers,
    )
    return LayerHeadSpec(
        is_eagle=True,
        decoder=decoder,
        open_weights=lambda: weights,
        taps=taps,
        projection="fc",
        embedding_norm=f"{prefix}input_layernorm",
        hidden_norm=f"{prefix}hidden_norm",
        tap_size=tap_size,
        norms_residual=settings.get("norm_before_residual", Flag(), "speculators_model_type" in raw_config),
        draft_vocab_size=settings.get("draft_vocab_size", Integer(1), decoder.vocab_size) if has_lm_head else None,
    )


def _has(weights: Checkpoint, name: str) -> bool:
    return name in weights or f"model.{name}" in weights


def _describe_layer(settings: Settings, folder: Path) -> DecoderSpec:
    own = settings.section("transformer_layer_config").values or settings.values
    if settings.values.get("quantization_config"):
        raise StartupError(f"{settings.name} has a quantization_config, which is not supported for a head")
    if own.get("num_hidden_layers", 1) != 1:
        raise StartupError(f"{settings.name} has {own['num_hidden_layers']} layers; a head may have only one")
    model_type = "qwen3" if own.get("model_type") == "qwen3" else "llama"
    fixed = {"model_type": model_type, "architectures": None, "num_hidden_layers": 1}
    return describe_decoder({**own, **fixed}, folder / "config.json")


def _taps(settings: Settings, target: DecoderSpec) -> tuple[int, ...]:
    """The speculators library names the layers whose inputs the head reads, and `eagle_config` those whose outputs."""
    layer_ids = ListOf(Integer(0), 16)
    if inputs := settings.get(_LAYER_IDS, layer_ids):
        return tuple(inputs)
    if outputs := settings.section("eagle_config").get(_LAYER_IDS, layer_ids):
        return tuple(layer + 1 for layer in outputs)
    return 2, target.num_layers // 2, max(target.num_layers - 3, 0)


def _check_fit(name: str, head: DecoderSpec, tap_size: int, taps: tuple[int, ...], target: DecoderSpec) -> None:
    differences = []
    if tap_size != target.hidden_size:
        differences.append(f"it reads a hidden_size of {tap_size}, and the model has {target.hidden_size}")
    if head.vocab_size != target.vocab_size:
        differences.append(f"it has a vocab_size of {head.vocab_size}, and the model has {target.vocab_size}")
    if max(taps) > target.num_layers:
        differences.append(f"it reads the state after {max(taps)} layers, and the model has {target.num_layers}")
    if differences:
        raise StartupError(f"the head {name} was made for another model: {'; '.join(differences)}")


def _layer_prefix(name: str, weights: Checkpoint) -> str:
    """A tensor that no part of the head reads would mean arithmetic that is left out, so it is refused."""
    names = [stored.removeprefix("model.") for stored in weights]
    has_midlayer = any(stored.startswith(_LAYER_PREFIXES[0]) for stored in names)
    prefix = _LAYER_PREFIXES[0] if has_midlayer else _LAYER_PREFIXES[1]
    in_layer = tuple(prefix + part for part in _LAYER_PARTS)
    if unknown := [stored for stored in names if stored not in _PARTS and not stored.startswith(in_layer)]:
        raise StartupError(f"the head {name} has the tensor {min(unknown)}, which is no part of EAGLE-3")
    return prefix
