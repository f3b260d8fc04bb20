"""Loads a model onto the device: its network, and its towers if it has any."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from headrace.api.layer_configs import LoadConfig
from headrace.media.whisper import WhisperTower
from headrace.models.checkpoint.quantized import QuantizedWeights
from headrace.models.checkpoint.support import wraps_language_model
from headrace.models.checkpoint.weight_source import WeightSource
from headrace.models.checkpoint.weights import Checkpoint, DigestedWeights, Weights
from headrace.models.layers.decoder import Decoder
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.network import Network
from headrace.models.layers.pooler import Pooler
from headrace.models.layers.shard import LinearSlice, Shard
from headrace.models.loading import Model
from headrace.protocol.media import MEDIA_LIMITS
from headrace.protocol.model_info import LoraSite, MediaInfo
from headrace.protocol.request import MultimodalEncoder
from headrace.runner.sizing import require_memory, usable_memory
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)

# Block hashes cover a tower's output, so its weights need no part in the identity of stored KV blocks. That of these
# types has them all the same, and would no longer find its blocks without them.
_TYPES_WITH_DIGESTED_TOWERS = ("idefics3", "llava", "smolvlm")


@dataclass(frozen=True)
class LoadedModel:
    """One rank's part of a model, with its weights on the device."""

    network: Network
    shard: Shard
    lora_sites: list[LoraSite]
    lora_cuts: list[LinearSlice | None]
    """For each LoRA site, the part of it that this rank holds, if any."""
    tower: MultimodalEncoder | None
    media: MediaInfo
    source: WeightSource
    quantization: str


def keeps_fp8(model: Model, config: LoadConfig, kernels: Kernels) -> bool:
    """Whether the checkpoint's FP8 weights stay as they are stored. They do unless another precision is asked for."""
    is_wanted = kernels.has_fp8 and (config.dtype, config.quantization) == ("auto", "none")
    return is_wanted and isinstance(model.weights, QuantizedWeights) and model.weights.has_fp8_codes


def load_network(model: Model, config: LoadConfig, kernels: Kernels, shard: Shard, with_digest: bool) -> LoadedModel:
    """Reads the weights and closes the checkpoint. `with_digest` also hashes them, for the identity of KV blocks."""
    weights = DigestedWeights(model.weights, with_digest)
    fp8_codes = None
    if isinstance(model.weights, QuantizedWeights) and keeps_fp8(model, config, kernels):
        fp8_codes = model.weights.fp8_codes
    resident_share = 1.0 if kernels.has_own_threads else config.gpu_weights_percent
    require_memory(
        "the weights",
        round(shard.num_parameters(model.spec, resident_share) * _bytes_per_weight(model, config, kernels)),
        usable_memory(kernels.device, config.gpu_memory_utilization),
        "choose a smaller model or dtype, or more ranks",
    )
    logger.info("loading %s parameters onto %s", f"{model.spec.num_parameters / 1e6:,.0f}M", kernels.device)

    loader = WeightLoader(weights, kernels, config.quantization, resident_share, fp8_codes, shard)
    network = _build_network(model, loader)
    tower, media = _build_tower(model, config, loader, weights) if shard.is_leader else (None, MediaInfo())
    model.weights.close()

    fixed_because = _why_weights_are_fixed(model, stays_in_fp8=fp8_codes is not None)
    digest = weights.digest() if with_digest else None
    source = WeightSource(model, weights.shapes, loader.tied_aliases, fixed_because, digest)
    # This string goes into the identity of stored KV blocks.
    quantization = "stored fp8" if fp8_codes else config.quantization
    return LoadedModel(network, shard, loader.sites, loader.linear_slices, tower, media, source, quantization)


def _bytes_per_weight(model: Model, config: LoadConfig, kernels: Kernels) -> float:
    if config.quantization != "none":
        return 0.6 if config.quantization == "int4" else 1
    plain = kernels.weight_dtype(model.dtype).itemsize
    if model.stored_format is None:
        return plain
    return min(model.fingerprint.num_bytes / model.spec.num_parameters, plain) if model.fingerprint else 0.5


def _why_weights_are_fixed(model: Model, stays_in_fp8: bool) -> str | None:
    """Returns the reason why the weights cannot be updated, or None if they can."""
    if stays_in_fp8:
        return "they stay in FP8"
    if not model.reopen:
        return "transformers' layers hold them"
    return None


def _build_network(model: Model, loader: WeightLoader) -> Network:
    if model.module is not None and not model.spec.causal:
        from headrace.models.transformers_backend.encoder import TransformersEncoder

        assert model.pooling is not None
        return TransformersEncoder(model.spec, model.module, loader, model.pooling.modes)
    if model.module is not None:
        from headrace.models.transformers_backend.model import TransformersModel
        from headrace.models.transformers_backend.own_cache import OwnCacheModel

        _register_weights(model.weights, loader.weights, lambda name: True)
        network_class = OwnCacheModel if model.spec.own_cache else TransformersModel
        return network_class(model.spec, model.module, loader)
    if model.spec.causal:
        return Decoder(model.spec, loader)
    assert model.pooling is not None
    return Pooler(model.spec, loader, model.pooling.modes)


def _build_tower(
    model: Model, config: LoadConfig, loader: WeightLoader, digested: DigestedWeights
) -> tuple[MultimodalEncoder | None, MediaInfo]:
    if model.spec.encoder and model.spec.encoder.mel_bins:
        return WhisperTower(model.spec.encoder, loader, model.folder, config.media_config), MediaInfo()
    if model.spec.towers is None:
        has_idle_towers = model.spec.own_cache is not None and wraps_language_model(model.raw_config)
        reason = "this model runs on transformers' own cache, and has multimodal RoPE or takes no chunks"
        return None, MediaInfo(refusals=dict.fromkeys(MEDIA_LIMITS, reason) if has_idle_towers else {})
    from headrace.media.opening import is_tower_weight, open_towers

    tower, media = open_towers(
        model, config, loader.kernels, is_sharded=loader.shard.tp_size * loader.shard.pp_size > 1
    )
    assert isinstance(model.weights, Checkpoint)
    if tower is not None and model.raw_config["model_type"] in _TYPES_WITH_DIGESTED_TOWERS:
        _register_weights(model.weights, digested, is_tower_weight)
    elif tower is not None:
        for name in filter(is_tower_weight, model.weights):
            digested.note(name, tuple(model.weights.stored(name).shape))
    return tower, media


def _register_weights(checkpoint: Weights, digested: Weights, is_wanted: Callable[[str], bool]) -> None:
    """Reads weights that a transformers module loads by itself, so that digests and updates cover them too."""
    assert isinstance(checkpoint, Checkpoint)
    for name in filter(is_wanted, checkpoint):
        tensor = checkpoint.stored(name)
        if tensor.is_floating_point() and tensor.ndim:
            digested.read(name, tuple(tensor.shape))
