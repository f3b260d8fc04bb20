"""Loads a model onto the device: its network, and its tower and adapters if it has them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from headrace.api.layer_configs import (
    LoadConfig,
)
from headrace.media.audio import AudioTower
from headrace.models.checkpoint.quantized import DequantizedWeights
from headrace.models.checkpoint.weight_source import WeightSource
from headrace.models.checkpoint.weights import Checkpoint, DigestedWeights, Weights
from headrace.models.layers.decoder import Decoder
from headrace.models.layers.loader import WeightLoader
from headrace.models.layers.network import Network
from headrace.models.layers.pooler import Pooler
from headrace.models.layers.shard import Cut, Shard
from headrace.models.loading import Model
from headrace.protocol.model_info import LoraSite, VisionInfo
from headrace.protocol.request import Tower
from headrace.runner.sizing import require_memory, usable_memory
from headrace_kernels.interface import Kernels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    network: Network
    shard: Shard
    sites: list[LoraSite]
    cuts: list[Cut | None]
    tower: Tower | None
    vision: VisionInfo | None
    source: WeightSource
    quantization: str


def keeps_fp8(model: Model, config: LoadConfig, kernels: Kernels) -> bool:
    """A checkpoint's FP8 stays as it is stored, unless another precision is asked for."""
    is_wanted = kernels.has_fp8 and (config.dtype, config.quantization) == ("auto", "none")
    return is_wanted and isinstance(model.weights, DequantizedWeights) and model.weights.has_fp8_codes


def load_network(model: Model, config: LoadConfig, kernels: Kernels, shard: Shard, hashes: bool) -> LoadedModel:
    spec, digested = model.spec, DigestedWeights(model.weights, hashes)
    weights = model.weights
    fp8_codes = (
        weights.fp8_codes if isinstance(weights, DequantizedWeights) and keeps_fp8(model, config, kernels) else None
    )
    resident = 1.0 if kernels.has_own_threads else config.gpu_weights_percent
    itemsize = 1 if fp8_codes or config.quantization != "none" else kernels.weight_dtype(model.dtype).itemsize
    needed = shard.num_parameters(spec, resident) * itemsize
    require_memory(
        "the weights",
        needed,
        usable_memory(kernels.device, config.gpu_memory_utilization),
        "choose a smaller model or dtype, or more ranks",
    )
    logger.info("loading %s parameters onto %s", f"{spec.num_parameters / 1e6:,.0f}M", kernels.device)

    load = WeightLoader(digested, kernels, config.quantization, resident, fp8_codes, shard)
    network, (tower, vision) = _network(model, load), _tower(model, config, load) if shard.is_leader else (None, None)
    model.weights.close()
    fixed_because = "they stay in FP8" if fp8_codes else None if model.reopen else "transformers' layers hold them"
    source = WeightSource(model, digested.shapes, load.twins, fixed_because, digested.digest() if hashes else None)
    return LoadedModel(
        network, shard, load.sites, load.cuts, tower, vision, source, "stored fp8" if fp8_codes else config.quantization
    )


def _network(model: Model, load: WeightLoader) -> Network:
    if model.module is not None:
        from headrace.models.transformers_backend.model import TransformersModel

        _read_all(model.weights, load.weights, lambda name: True)
        return TransformersModel(model.spec, model.module, load.kernels)
    if model.spec.causal:
        return Decoder(model.spec, load)
    assert model.pooling is not None
    return Pooler(model.spec, load, model.pooling.mode)


def _read_all(source: Weights, through: Weights, is_wanted: Callable[[str], bool]) -> None:
    """Of a module of transformers', so that digests and updates cover them."""
    assert isinstance(source, Checkpoint)
    for name in filter(is_wanted, source):
        if (tensor := source.stored(name)).is_floating_point() and tensor.ndim:
            through.read(name, tuple(tensor.shape))


def _tower(model: Model, config: LoadConfig, load: WeightLoader) -> tuple[Tower | None, VisionInfo | None]:
    if model.spec.encoder and model.spec.encoder.mel_bins:
        return AudioTower(model.spec.encoder, load), None
    if not (model.spec.sees_images and config.max_images):
        return None, None
    from headrace.media.images import ImageTower, is_of_the_tower  # imports transformers' modelling code, which is slow

    _read_all(model.weights, load.weights, is_of_the_tower)
    tower = ImageTower(model, config, load.kernels)
    return tower, VisionInfo(tower.token_id, config.max_images)
