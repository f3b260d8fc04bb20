"""Opens the towers of a decoder, and gives them the form in which the engine calls them."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from headrace.api.layer_configs import LoadConfig
from headrace.base.budget import Budget
from headrace.base.errors import StartupError, first_line
from headrace.media.items import EncodingJob, TowerSetup
from headrace.media.splicing import Splicer
from headrace.models.checkpoint.weights import Checkpoint
from headrace.models.loading import Model
from headrace.protocol.media import MEDIA_LIMITS
from headrace.protocol.model_info import MediaInfo, ModelInfo
from headrace.protocol.request import EngineRequest
from headrace_kernels.interface import Kernels

if TYPE_CHECKING:
    from headrace.media.encoder import MediaEncoder
    from headrace.media.remote import RemoteEncoder

logger = logging.getLogger(__name__)

_DECODER_PARTS = ("text_model.", "language_model.", "lm_head.")
_DECODER_PREFIXES = ("model.layers.", "model.embed_tokens.", "model.norm.", "mtp.")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def is_tower_weight(name: str) -> bool:
    """Whether a weight belongs to a tower or its projector."""
    return not (name.startswith(_DECODER_PREFIXES) or any(part in name for part in _DECODER_PARTS))


class DecoderTowers:
    """The `MultimodalEncoder` of a decoder."""

    def __init__(self, encoder: "MediaEncoder | RemoteEncoder", splicer: Splicer, setup: TowerSetup) -> None:
        self._encoder = encoder
        self._splicer = splicer
        self._setup = setup
        self._device_memory = Budget()

    def __call__(self, request: EngineRequest, model: ModelInfo) -> EngineRequest:
        places = self._splicer.find_places(request)
        num_other_tokens = len(request.prompt_token_ids) - sum(map(len, places))
        are_framed = [len(place) > 1 for place in places]
        files = list(request.media)
        items = self._encoder.encode(
            EncodingJob(
                files, are_framed, request.processor_options, request.cache_salt, num_other_tokens, model.max_prompt_len
            )
        )
        request = self._splicer.splice(request, places, items, model)
        embeddings = request.prompt_embeddings
        if embeddings is None or not self._setup.keeps_device_rows:
            return request
        # Requests may wait for long, so only so many of them keep their embeddings on the device.
        limit = self._setup.options.encoder_cache_bytes
        num_bytes = embeddings.rows.size * getattr(torch, self._setup.gpu_dtype).itemsize
        if not self._device_memory.take(embeddings.rows, num_bytes, limit):
            return request
        device_rows = cast("MediaEncoder", self._encoder).join_on_device(items)
        return replace(request, prompt_embeddings=replace(embeddings, device_rows=device_rows))


def _refusing(reason: str) -> MediaInfo:
    return MediaInfo(refusals=dict.fromkeys(MEDIA_LIMITS, reason))


def open_towers(
    model: Model, config: LoadConfig, kernels: Kernels, is_sharded: bool
) -> tuple[DecoderTowers | None, MediaInfo]:
    """A model whose towers cannot be used still serves text, and refuses media with the reason."""
    options = config.media_config
    if not options.max_images and not options.changed().keys() & {"max_videos", "max_audios"}:
        return None, _refusing("max_images is 0, which leaves all towers out")
    folder = config.tokenizer or model.folder
    is_on_hub = config.tokenizer is not None and not Path(config.tokenizer).is_dir()
    if folder is None or not (is_on_hub or any(Path(folder, name).exists() for name in _PROCESSOR_FILES)):
        return None, _refusing("the checkpoint has no processor")
    if model.tokenizer is None:
        return None, _refusing("the checkpoint has no tokenizer")
    setup = _describe_towers(model, str(folder), config, kernels, is_sharded)
    assert isinstance(model.weights, Checkpoint)
    try:
        tensors = {name: model.weights.stored(name).clone() for name in filter(is_tower_weight, model.weights)}
        encoder = _start_encoder(setup, tensors)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers reports a bad file with errors of many types.
        reason = f"the checkpoint's processor or towers do not load: {first_line(error)}"
        if options.tower_device is not None:
            raise StartupError(f"tower_device is {options.tower_device}, but {reason}") from None
        logger.warning("only text will be served, since %s", reason)
        return None, _refusing(reason)
    splicer = Splicer(encoder.info, model.tokenizer, setup.sees_whole_images, setup.takes_token_ids)
    return DecoderTowers(encoder, splicer, setup), encoder.info


def _start_encoder(setup: TowerSetup, tensors: dict[str, torch.Tensor]) -> "MediaEncoder | RemoteEncoder":
    """Both modules are slow to import, and only one is needed."""
    if setup.options.tower_device is None:
        from headrace.media.encoder import MediaEncoder

        return MediaEncoder(setup, tensors)
    from headrace.media.remote import RemoteEncoder

    return RemoteEncoder(setup, tensors)


def _describe_towers(model: Model, folder: str, config: LoadConfig, kernels: Kernels, is_sharded: bool) -> TowerSetup:
    spec = model.spec
    assert spec.towers is not None
    options = config.media_config
    device = options.tower_device or str(kernels.device)
    gpu_dtype = kernels.activation_dtype if kernels.device.type == "cuda" else model.dtype
    return TowerSetup(
        processor_folder=folder,
        model_config=json.dumps(model.raw_config),
        options=options,
        device=device,
        gpu_dtype=str(gpu_dtype).removeprefix("torch."),
        runs_batches=device != "cpu" and not config.deterministic,
        # Other ranks get their embeddings from the host anyway.
        keeps_device_rows=device != "cpu" and options.tower_device is None and not is_sharded,
        has_mrope=bool(spec.towers.mrope_axes),
        num_deepstack_layers=spec.towers.num_deepstack_layers,
        sees_whole_images=any(attention.sees_whole_images for attention in spec.attentions),
        takes_token_ids=spec.needs_token_ids,
    )
